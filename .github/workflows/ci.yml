name: CI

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
  check:
    runs-on: ubuntu-24.04
    container:
      image: debian:12
      # The ranks of the distributed tests talk through shared memory.
      options: --shm-size 1g
    timeout-minutes: 45
    steps:
      - name: Install git, nvcc, cuBLAS and NCCL
        run: |
          apt-get -qq update
          apt-get -qq install --yes --no-install-recommends ca-certificates curl git python3-pip
          curl --fail --silent --show-error --output /tmp/keyring.deb \
            https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg --install /tmp/keyring.deb
          apt-get -qq update
          apt-get -qq install --yes --no-install-recommends cuda-nvcc-13-0 cuda-cudart-dev-13-0 cuda-nvtx-13-0 \
            libcublas-dev-13-0
          pip install --quiet --no-deps --target /opt/nccl nvidia-nccl-cu13==2.28.3
          echo /usr/local/cuda-13.0/bin >>"$GITHUB_PATH"
          echo NCCL_ROOT=/opt/nccl/nvidia/nccl >>"$GITHUB_ENV"
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
      - run: .ci/run
