name: Metal

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  kernels:
    # The arm64 runners have a Metal device.
    runs-on: macos-15
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[metal]" pytest pytest-xdist
      # Exits 3 without a device, so the tests below cannot pass by skipping.
      - run: graphopt verify --backend metal
      - run: pytest tests/kernels/test_devices.py -k metal -rs
