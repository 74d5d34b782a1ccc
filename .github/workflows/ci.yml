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
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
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
      - run: PATH="$RUNNER_TEMP/bin:$PATH" .ci/run
