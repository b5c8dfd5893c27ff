name: Test

on:
  push:
    branches: [main]
  pull_request:
  # For new advisories.
  schedule:
    - cron: "17 4 * * 1"
  workflow_call:

permissions:
  contents: read

jobs:
  suite:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: .github/in-debian '.ci/run; target/test-conda/bin/cargo-deny --locked check advisories'

  kvm:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Download Firecracker
        env:
          VERSION: v1.16.1
        run: |
          mkdir target
          curl -fsSL "https://github.com/firecracker-microvm/firecracker/releases/download/$VERSION/firecracker-$VERSION-x86_64.tgz" |
            tar -xzO "release-$VERSION-x86_64/firecracker-$VERSION-x86_64" >target/firecracker
      - run: |
          .github/in-debian '
            install target/firecracker /usr/local/bin
            chmod 666 /dev/kvm
            scripts/install-needs
            scripts/conformance.py firecracker microvm-kvm'

  arm64:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      # The microVM is for x86-64 alone, but its kernel is among the packages that are fetched.
      - run: |
          .github/in-debian '
            dpkg --add-architecture amd64
            scripts/test --lib --test run --test network --test kept --test policy --test release
            scripts/test-installs'

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - run: deploy/kind-test
