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
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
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
          - {id: ggml, device: "ggml:CPU", package: .}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: pip install '${{ matrix.package }}'
      - if: matrix.id == 'ggml'
        run: make ggml && echo "GGMLOPS_LIBGGML=$PWD/build/ggml/bin" >> "$GITHUB_ENV"
      # Status 1 is a fault, which the merge judges against the baseline.
      - run: ggmlops check -d '${{ matrix.device }}' --jobs "$(nproc)" --out '${{ matrix.id }}.json' || test $? = 1
      - uses: actions/upload-artifact@v4
        with: {name: "result-${{ matrix.id }}", path: "${{ matrix.id }}.json", if-no-files-found: error}

  # Set the repository's variable GPU_RUNNERS to true. A stranger's pull request never reaches these machines.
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
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m venv .venv && .venv/bin/pip install '${{ matrix.package }}'
      - run: .venv/bin/ggmlops check -d '${{ matrix.device }}' --jobs 8 --out '${{ matrix.id }}.json' || test $? = 1
      - uses: actions/upload-artifact@v4
        with: {name: "result-${{ matrix.id }}", path: "${{ matrix.id }}.json", if-no-files-found: error}

  merge:
    needs: [cpu, gpu]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.11"}
      - run: pip install .
      - uses: actions/download-artifact@v4
        with: {pattern: "result-*", merge-multiple: true, path: results}
      - run: ggmlops matrix results/*.json --baseline .ci/baseline.json --format html > matrix.html || test $? = 1
      - uses: actions/upload-artifact@v4
        with: {name: matrix, path: matrix.html}
      - run: ggmlops matrix results/*.json --baseline .ci/baseline.json --format md >> "$GITHUB_STEP_SUMMARY"
