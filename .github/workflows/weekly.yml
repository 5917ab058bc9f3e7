# docs/fork/weekly.md describes this job and its settings. It must never start on a pull request: it may use a GPU runner.
name: Weekly rebase

on:
  schedule:
    - cron: "23 4 * * 1"
  workflow_dispatch:

permissions: {}

concurrency:
  group: weekly

jobs:
  plan:
    name: Pin and rebase
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    environment: weekly # so that a missing FORK_TOKEN is named now, and not after the checks
    permissions:
      contents: read
    outputs:
      checks: ${{ steps.plan.outputs.checks }}
      gpu-checks: ${{ steps.plan.outputs.gpu-checks }}
      digest: ${{ steps.plan.outputs.digest }}
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      - id: plan
        run: ci/weekly plan --slow-tests --audit examples/nemotron-3-ultra.json
        env:
          GH_TOKEN: ${{ github.token }}
          FORK_TOKEN: ${{ secrets.FORK_TOKEN }}
          WEEKLY_FORK: ${{ vars.WEEKLY_FORK }}
          WEEKLY_GPU: ${{ vars.WEEKLY_GPU_RUNNER != '' }}
      # The checks get this repository as a file, so that they need no permission to check it out.
      - run: git archive --output build/weekly/plan/source.tar HEAD
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: plan
          path: build/weekly/plan
          include-hidden-files: true # A patch may add a file such as .github/workflows/tests.yaml.

  cpu:
    name: ${{ matrix.check }}
    needs: plan
    if: needs.plan.outputs.checks != '[]'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    permissions: {}
    strategy:
      fail-fast: false
      matrix:
        check: ${{ fromJSON(needs.plan.outputs.checks) }}
    steps:
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: plan
          path: build/weekly/plan
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      - run: tar -xf build/weekly/plan/source.tar && ci/weekly check "$CHECK"
        env:
          CHECK: ${{ matrix.check }}
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        if: ${{ !cancelled() }}
        with:
          name: check-${{ matrix.check }}
          path: build/weekly/checks
          overwrite: true

  gpu:
    name: ${{ matrix.check }}
    needs: plan
    if: needs.plan.outputs.gpu-checks != '[]'
    runs-on: ${{ vars.WEEKLY_GPU_RUNNER }}
    timeout-minutes: 120
    permissions: {}
    strategy:
      fail-fast: false
      max-parallel: 1
      matrix:
        check: ${{ fromJSON(needs.plan.outputs.gpu-checks) }}
    steps:
      # A self-hosted runner keeps its workspace between jobs.
      - run: find . -mindepth 1 -maxdepth 1 ! -name .venv -exec rm -rf {} +
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          name: plan
          path: build/weekly/plan
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      - run: tar -xf build/weekly/plan/source.tar && ci/weekly check "$CHECK"
        env:
          CHECK: ${{ matrix.check }}
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        if: ${{ !cancelled() }}
        with:
          name: check-${{ matrix.check }}
          path: build/weekly/checks
          overwrite: true

  publish:
    name: Publish or report
    needs: [plan, cpu, gpu]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    environment: weekly
    permissions:
      contents: write # the pull request's branch
      pull-requests: write # the pull request
      issues: write # the tracking issue
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      # What is missing makes the week red, and the issue must still be written.
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        continue-on-error: true
        with:
          name: plan
          path: build/weekly/plan
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        continue-on-error: true
        with:
          pattern: check-*
          merge-multiple: true
          path: build/weekly/checks
      - run: ci/weekly publish
        env:
          GH_TOKEN: ${{ github.token }}
          FORK_TOKEN: ${{ secrets.FORK_TOKEN }}
          WEEKLY_FORK: ${{ vars.WEEKLY_FORK }}
          WEEKLY_BRANCH: ${{ vars.WEEKLY_BRANCH }}
          WEEKLY_DIGEST: ${{ needs.plan.outputs.digest || 'none' }}
          WEEKLY_RUN_URL: ${{ github.server_url }}/${{ github.repository }}/actions/runs/${{ github.run_id }}
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        if: ${{ !cancelled() }}
        with:
          name: report
          path: build/weekly/report.md
