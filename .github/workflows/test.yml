name: test
on: [push, pull_request]
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run
        env:
          # torch's CPU build, which is several GB smaller
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
