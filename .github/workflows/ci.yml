name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # For MySQL and Valkey, which Debian does not package.
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/micromamba
          init-shell: none
      # The tests boot Debian's kernels and gate Debian's servers, in cgroups of their own.
      - run: >
          docker run --rm --init --privileged --pid=host --cgroupns=host
          --volume "$RUNNER_TEMP/micromamba:/usr/local/bin/micromamba:ro"
          --volume "$PWD:/dbweir" rust:1.95-bookworm
          sh -c 'rustup component add rustfmt clippy && /dbweir/.ci/run'

  licences:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: EmbarkStudios/cargo-deny-action@v2
        with:
          command: check licenses bans sources
