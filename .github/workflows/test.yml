# The README's two commands, on each system.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  readme:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: python3, scripts: bin }
          - { os: macos-latest, python: python3, scripts: bin }
          - { os: windows-latest, python: python, scripts: Scripts }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    env:
      PYTHON: ${{ matrix.python }}
      BIN: .venv/${{ matrix.scripts }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install, and train LeNet
        run: |
          "$PYTHON" -m venv .venv && "$BIN/pip" install -q ".[cc]" && "$BIN/convgen" train models/lenet.net
      - name: Install what the tests need, and run them
        run: |
          "$PYTHON" -m venv .venv && "$BIN/pip" install -q -e ".[test]" && "$BIN/pytest" -n auto --dist worksteal
