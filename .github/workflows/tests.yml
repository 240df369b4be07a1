name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    container: python:${{ matrix.python }}-bookworm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  # Unlike `make arm`, a real processor can show a fault of memory ordering between threads.
  linux-arm:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make .venv/testing/ready
      - run: .venv/testing/bin/gpudsl doctor --require llvm
      - run: .venv/testing/bin/pytest -q gpudsl/testing/conformance tests/fuzz --gpudsl=cpu,llvm

  apple-silicon:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make .venv/dev/ready .venv/wheels/ready
      # The runner's GPU is older than apple7, so `xcrun metal` alone sees the SIMD-group paths.
      - run: make apple7
      - run: .venv/dev/bin/gpudsl doctor --require metal,llvm
      # A Mac lacks NVRTC and the other vendors' tools, so their tests skip. Metal's cannot.
      - run: env -u CI make test
      - run: env -u CI make conformance OPTIONS=--gpudsl=metal
      - run: .venv/dev/bin/pytest -q -m sweep gpudsl/testing/conformance/test_sessions.py --gpudsl=cpu,llvm
