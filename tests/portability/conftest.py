"""pytest knows this option when the folder is named: pytest tests/portability --all-builds"""


def pytest_addoption(parser):
    text = "tries every Cortex-M core, compiler and -O level, and every shipped model for macOS"
    parser.addoption("--all-builds", action="store_true", help=text)
