name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [.github/workflows/wheels.yml, CMakeLists.txt, Makefile, pyproject.toml, vendor/**]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel>=3,<4"
      - name: Build and test the wheels that pyproject.toml configures
        run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error
