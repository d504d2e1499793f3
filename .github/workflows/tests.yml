name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  quick:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: scripts/test --quick
      - run: .venv/bin/ruff check && .venv/bin/ruff format --check && .venv/bin/mypy

  tests:
    strategy:
      fail-fast: false
      matrix:
        tier: ["engine", "(network or heavy) and not engine"]
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The tests unpack Debian's packages and start container engines, as root. An engine's
    # overlay storage cannot lie on the container's own overlay, hence the volume.
    container:
      image: python:3.11-bookworm
      options: --privileged
      volumes: ["/mnt/scratch:/tmp"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: |
          chmod 1777 /tmp
          git config --global --add safe.directory "$PWD"
      - env:
          TIER: ${{ matrix.tier }}
        run: scripts/test -m "$TIER and not extended"

  drift:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: ./imgbuild lock --all --check
      - run: ./imgbuild bake --check
      - run: ./imgbuild catalog --into docs/images.md --check
