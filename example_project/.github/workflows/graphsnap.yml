name: graphsnap

on:
  push:
    branches: [main]
  pull_request:
    # Giving or taking the label runs the gate again, and so does another target branch, which
    # is an edit. Other edits are not filtered out: a skipped job would count as a passed one.
    types: [opened, synchronize, reopened, edited, labeled, unlabeled]
  merge_group:

permissions:
  contents: read

jobs:
  graphs:
    runs-on: ubuntu-latest
    env:
      BASE: ${{ github.event.merge_group.base_sha || format('origin/{0}', github.base_ref) }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The merge base must be in the clone.
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install
        run: pip install -r requirements.txt

      - name: Check that the snapshots are the models' graphs, and reach all their code
        run: >-
          pytest --graphsnap-report=graph-reports/tests.html
          --graphsnap-cov=models --graphsnap-cov-fail-under=100

      - name: Publish what the pull request changes
        if: ${{ !cancelled() && github.event_name != 'push' }}
        # Exit 1 only says that a graph changed. An error, exit 2, still fails the step.
        run: |
          graphsnap diff --base "$BASE" --format markdown >> "$GITHUB_STEP_SUMMARY" || test $? -eq 1
          graphsnap diff --base "$BASE" --output graph-reports/changes.html || test $? -eq 1

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: graph-reports
          path: graph-reports/

      # A merge queue has no labels. A pull request passes this step before it can join one.
      - name: Block changes that break checkpoints
        if: >-
          github.event_name == 'pull_request' &&
          !contains(github.event.pull_request.labels.*.name, 'checkpoint-break-approved')
        run: graphsnap diff --base "$BASE" --fail-on checkpoint
