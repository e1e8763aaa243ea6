name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - run: .ci/run

  cpu:
    name: check ${{ matrix.device }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - {id: cpu-numba, device: cpu-numba, package: .}
          - {id: opencl, device: "opencl", package: ".[opencl]"}
          - {id: sycl-dpctl, device: "sycl-dpctl", package: ".[sycl]"}
          - {id: interpreter, device: "cuda-torch:interpreter", package: ".[cuda]"}
          - {id: webgpu, device: "webgpu", package: ".[webgpu]"}
          - {id: ggml, device: "ggml:CPU", package: .}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - run: pip install '${{ matrix.package }}'
      - if: matrix.id == 'webgpu'
        run: sudo apt-get update && sudo apt-get install --yes libvulkan1 mesa-vulkan-drivers
      - if: matrix.id == 'ggml'
        run: make ggml && echo "GGMLOPS_LIBGGML=$PWD/build/ggml/bin" >> "$GITHUB_ENV"
      # Status 1 is a fault, which the merge judges against the baseline.
      - run: ggmlops check -d '${{ matrix.device }}' --jobs "$(nproc)" --out '${{ matrix.id }}.json' || test $? = 1
      - uses: actions/upload-artifact@v7
        with: {name: "result-${{ matrix.id }}", path: "${{ matrix.id }}.json", if-no-files-found: error}

  platforms:
    name: cpu-numba on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-latest, windows-latest, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - run: python -m pip install ".[cuda,opencl,sycl,webgpu,examples]" pytest
      - run: ggmlops devices
      - run: python -m pytest -m "slow or not slow" tests/backends/test_platforms.py
      - run: ggmlops check -d cpu-numba --jobs 3

  # Set the repository's variable GPU_RUNNERS to true. The `if` protects nothing, since a pull request can
  # change this file. What does is the runner group's "Workflow access": allow only this file at refs/heads/main.
  # Where that setting is not offered, require approval of workflows from all external contributors, and read
  # what a pull request changes before you approve it.
  gpu:
    name: check ${{ matrix.device }} on a GPU
    if: vars.GPU_RUNNERS == 'true' && github.event_name == 'push'
    runs-on: [self-hosted, linux, x64]
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {id: gpu-cuda, device: "cuda-torch", package: ".[cuda]"}
          - {id: gpu-opencl, device: "opencl:gpu", package: ".[opencl]"}
          - {id: gpu-webgpu, device: "webgpu:gpu", package: ".[webgpu]"}
    steps:
      - uses: actions/checkout@v6
      - run: python3 -m venv .venv && .venv/bin/pip install '${{ matrix.package }}'
      - run: .venv/bin/ggmlops check -d '${{ matrix.device }}' --jobs 8 --out '${{ matrix.id }}.json' || test $? = 1
      - uses: actions/upload-artifact@v7
        with: {name: "result-${{ matrix.id }}", path: "${{ matrix.id }}.json", if-no-files-found: error}

  merge:
    needs: [cpu, gpu]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - run: pip install .
      - uses: actions/download-artifact@v8
        with: {pattern: "result-*", merge-multiple: true, path: results}
      - run: ggmlops matrix results/*.json --baseline .ci/baseline.json --format html > matrix.html || test $? = 1
      - uses: actions/upload-artifact@v7
        with: {name: matrix, path: matrix.html}
      - run: ggmlops matrix results/*.json --baseline .ci/baseline.json --format md >> "$GITHUB_STEP_SUMMARY"
