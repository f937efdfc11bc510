# Builds the sdist and the wheels, and smoke-tests each as a user would install it. Nothing is
# published: the files are kept as the run's artifacts.
name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install build && python -m build --sdist
      - run: pip install dist/*.tar.gz
      - run: python "$GITHUB_WORKSPACE/tests/install/smoke.py"
        working-directory: ${{ runner.temp }}
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  # pyproject.toml says which Pythons cibuildwheel builds for, and runs the smoke test on each.
  unix:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-14]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install cibuildwheel && cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl

  # The runner has MinGW-w64's g++ on its path.
  windows:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    runs-on: windows-2022
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install build && python -m build --wheel
      - run: pip install dist/*.whl
      - run: python "$GITHUB_WORKSPACE/tests/install/smoke.py"
        working-directory: ${{ runner.temp }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-windows-${{ matrix.python }}
          path: dist/*.whl
