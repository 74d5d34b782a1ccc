# Keeps one pull request that moves the pin to the newest release. tools/upgrade/pull_request.py decides.
# Values reach a shell only as environment variables, and the report only as a file.
name: Upgrade llama.cpp

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions: {}

concurrency:
  group: upgrade

jobs:
  plan:
    if: github.ref_name == github.event.repository.default_branch || github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
      pull-requests: write # To close ours once the pin is up to date.
    outputs:
      release: ${{ steps.plan.outputs.release }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install "pip>=25.1"
      - id: plan
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          release=$(python -m tools.upgrade.pull_request plan)
          echo "release=$release" >> "$GITHUB_OUTPUT"

  # This job runs a release that nobody here has read yet, so it may write nothing.
  trial:
    needs: plan
    if: needs.plan.outputs.release != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Try the release
        env:
          RELEASE_TO_TRY: ${{ needs.plan.outputs.release }}
        run: |
          # A failed build or test is for the report to tell. Only a missing report fails the job.
          make upgrade TO="$RELEASE_TO_TRY" ARGS=--apply || test -f build/upgrade/report.md
          cp vendor/llama.cpp/api.json build/upgrade/
          cat build/upgrade/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        with:
          name: trial
          path: |
            build/upgrade/report.md
            build/upgrade/api.json
            build/upgrade/*.log

  publish:
    needs: [plan, trial]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      actions: write # To start CI on the branch.
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v7
        with:
          name: trial
          path: ${{ runner.temp }}/trial
      - name: Open or update the pull request
        env:
          GH_TOKEN: ${{ github.token }}
          RELEASE_TO_TRY: ${{ needs.plan.outputs.release }}
        run: >-
          python -m tools.upgrade.pull_request publish
          "$RELEASE_TO_TRY" "$RUNNER_TEMP/trial/report.md" "$RUNNER_TEMP/trial/api.json"
