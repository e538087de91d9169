"""pytest knows this option when the folder is named: pytest tests/portability --all-builds"""


def pytest_addoption(parser):
    parser.addoption("--all-builds", action="store_true", help="tries every Cortex-M core, compiler and -O level")
