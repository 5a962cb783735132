name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      # The torch that pip installs has CUDA's libraries, and the tests download models.
      - name: Make room on the disk
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # Without root, .ci/run installs none of these, and leaves out the checks that need them.
      - name: Install the programs that tests use
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends g++-aarch64-linux-gnu qemu-user libreoffice-calc
      - run: .ci/run
