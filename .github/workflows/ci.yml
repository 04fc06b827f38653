name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  matrix:
    name: ${{ matrix.job }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        job: [numpy, torch, paddle, both, engines, ascend, vendor, lint]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Let the tests create namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: pip install nox && nox -s ${{ matrix.job }}

  # A self-hosted runner must never run a stranger's pull request. Set the repository variable
  # ACCELERATORS to the labels that you have, such as ["gpu", "npu"].
  accelerator:
    name: ${{ matrix.job }}
    if: github.event_name != 'pull_request' && vars.ACCELERATORS != ''
    runs-on: [self-hosted, linux, "${{ matrix.job }}"]
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        job: ${{ fromJSON(vars.ACCELERATORS || '["gpu", "npu"]') }}
    steps:
      - uses: actions/checkout@v4
      - run: python3 -m pip install nox && python3 -m nox -s ${{ matrix.job }}

  wheels:
    if: startsWith(github.ref, 'refs/tags/') || github.event_name == 'workflow_dispatch'
    runs-on: ${{ matrix.runner }}
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
