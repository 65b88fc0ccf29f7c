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
    timeout-minutes: 45
    # .ci/run expects root on Debian, and its sandboxes need namespaces and overlay mounts.
    container:
      image: python:3.11-bookworm
      options: --privileged --init --volume /tmp
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
