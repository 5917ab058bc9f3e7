name: Regression tests

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        env:
          MAMBA_SKIP_CUDA_BUILD: "TRUE"
        # Triton 3.6's interpreter does not run on numpy 2.4.
        run: python -m pip install --no-cache-dir . "triton==3.6.*" "numpy<2.4" pytest pyyaml setuptools wheel
      - name: Test
        env:
          TRITON_INTERPRET: "1"
        # What is ignored needs a GPU, and does not say so in its name.
        run: >-
          python -m pytest tests -ra -k "not gpu" --ignore-glob="tests/*/*"
          --ignore=tests/test_determinism.py --ignore=tests/test_generation.py
