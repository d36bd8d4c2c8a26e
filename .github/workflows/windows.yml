# What Wine cannot show: the tests and the kernel-level sources on a real Windows kernel.
name: Windows

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2022, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - run: rustup update stable --no-self-update && rustup default stable
      - run: cargo test --locked
      - name: The driver, in its test host
        run: cargo xtask driver && cargo test --locked --lib source::driver -- --include-ignored
      - name: Doctor, which must find ETW usable on the elevated runner
        if: ${{ !cancelled() }}
        run: |
          cargo run --locked --release -- doctor --format json | tee doctor.json
          jq --exit-status '.auto == "etw"' doctor.json
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: doctor-${{ matrix.os }}
          path: doctor.json
