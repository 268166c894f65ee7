# SPDX-License-Identifier: BSD-2-Clause OR GPL-2.0-only
name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      # The tests take Debian's packages, and make user and network namespaces.
      image: rust:1-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - run: rustup component add clippy rustfmt
      - run: .ci/run

  # An emulator on x86-64 does not reorder memory as an Arm processor does.
  unit-tests-on-arm:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: cargo test --locked
