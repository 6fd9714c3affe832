name: Nightly

# A private name that torch drops makes the package warn, and the tests treat that as an error.
on:
  schedule:
    - cron: "17 9 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.12"
      - run: pip install --pre torch --index-url https://download.pytorch.org/whl/nightly/cpu
      - run: pip install -r requirements-test.txt triton kernels transformers
      - run: make test PYTHON=python WORKERS=4 ARGS="--exhaustive --random-order"

  # Axolotl pins its own transformers, peft and TRL.
  axolotl:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: pip install --no-cache-dir axolotl pytest tomlkit
      - run: python -m pytest tests/compat/test_axolotl.py
