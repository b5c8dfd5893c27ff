name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  package:
    strategy:
      matrix:
        include:
          - runner: ubuntu-24.04
            kinds: deb tar wheel glibc
          - runner: ubuntu-24.04-arm
            kinds: deb tar
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Check that the tag is the version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Build
        env:
          KINDS: ${{ matrix.kinds }}
          MAINTAINER: ${{ vars.MAINTAINER }}
        run: .github/in-debian "apt-get install -y libc6-dev python3-pip; scripts/package $KINDS"
      - name: Install it where AppArmor restricts user namespaces
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=1
          sudo apt-get install -y ./target/dist/*.deb
          packaging/smoke
          bulkhead doctor | grep -E 'apparmor.*enforced'
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: ${{ matrix.runner }}
          path: target/dist
          if-no-files-found: error

  draft:
    needs: [test, package]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          merge-multiple: true
      - env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
        run: |
          sums=$(sha256sum -- *)
          echo "$sums" >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*
