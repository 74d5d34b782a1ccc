name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch: # How the upgrade workflow has its pull request checked.

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.ref != 'refs/heads/main' }}

env:
  CMAKE_ARGS: -DGGML_NATIVE=OFF # The cached llama.cpp is shared by runners with different CPUs.

jobs:
  check:
    name: ${{ matrix.command }} on Python ${{ matrix.python }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", command: .ci/run }
          - { python: "3.11", command: make test-floors }
          - { python: "3.12", command: make test }
          - { python: "3.13", command: make test }
          - { python: "3.14", command: make test }
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cache/llama_actors
            ~/.cache/huggingface
          # A cache is never written again, so the key has all that decides how llama.cpp is compiled.
          key: >-
            llama-${{ runner.os }}-${{ hashFiles('vendor/llama.cpp/pin', 'vendor/llama.cpp/lean.cmake',
            'Makefile', '.github/workflows/ci.yml') }}
      - name: Allow the network namespace that Ray's tests run in
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: PATH="$RUNNER_TEMP/bin:$PATH" sh -c "$COMMAND"
        env:
          COMMAND: ${{ matrix.command }}
