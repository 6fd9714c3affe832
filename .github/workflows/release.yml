name: Release

# HF_TOKEN belongs to the environment `hub`. Two steps get it, as a variable and never in a command.
on:
  push:
    tags: ["v*"]

permissions:
  contents: read

concurrency:
  group: release

jobs:
  checks:
    uses: ./.github/workflows/checks.yml

  version:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - &checkout
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: The tag must be the wheel's version
        run: |
          if ! grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml; then
            echo "::error::The tag $GITHUB_REF_NAME is not the version in pyproject.toml."
            exit 1
          fi

  # A runner has room for one backend's torch.
  build:
    needs: version
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      matrix:
        backend: [cpu, cuda, rocm, xpu]
    steps:
      - *checkout
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      - uses: cachix/install-nix-action@630ae543ea3a38a9a4166f03376c02c50f408342 # v31.11.0
      - uses: cachix/cachix-action@1eb2ef646ac0255473d23a5907ad7b04ce94065c # v17
        with:
          name: huggingface
      - name: Build with kernel-builder
        run: |
          nix build --print-build-logs --no-update-lock-file ".#backendBundle.${{ matrix.backend }}"
          mkdir build
          cp --recursive --dereference --no-preserve=mode result/torch-* build
      - uses: actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a # v7.0.1
        with:
          name: variant-${{ matrix.backend }}
          path: build
          if-no-files-found: error

  gpu:
    needs: [checks, build]
    runs-on: ubuntu-latest
    timeout-minutes: 90
    environment: hub
    steps:
      - *checkout
      - &python
        uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - &variants
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: variant-*
          path: build
          merge-multiple: true
      - run: pip install huggingface_hub==2.8.0
      - name: Test the variants on HF Jobs
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: scripts/test_on_hf_jobs.sh

  publish:
    needs: gpu
    runs-on: ubuntu-latest
    timeout-minutes: 30
    environment: hub
    steps:
      - *checkout
      - *python
      - *variants
      - run: make .venv/installed
      - name: Upload
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: make publish ARGS="--variants build"
