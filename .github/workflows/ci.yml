name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          # A test proves again the rules whose standing differs from the previous commit's.
          fetch-depth: 2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # PyTorch's CPU build, which is a tenth of the size.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  lower-bounds:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install -c .ci/lower-bounds.txt -e ".[test]"
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - run: pytest -n auto -q -rs

  windows:
    runs-on: windows-latest
    timeout-minutes: 45
    defaults:
      run:
        # PowerShell does not pass bytes through a pipe unchanged in every version.
        shell: bash
    env:
      # Python does not look on the PATH for the DLLs that MinGW's libraries would need.
      CXX: g++ -static
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[test]"
      - run: graphopt rewrite fixtures/encoder.onnx --require-verify
      - run: graphopt rewrite - --quiet <fixtures/encoder.onnx | graphopt verify fixtures/encoder.onnx -
      - run: pytest -n auto -q -rs
