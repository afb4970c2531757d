name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default. .ci/gpu_versions needs 3.12.
          python-version: |
            3.12
            ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2 # for the S3 server and shellcheck
        with:
          init-shell: none
      - run: .ci/run
        env:
          REQUIRE_TPU_COMPILER: "1"
