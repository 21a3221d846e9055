#!/usr/bin/env bash
# Usage: old_nvcc.sh CMAKE SOURCE_DIR. A toolkit that is too old is named, at the log level that ./dev uses.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/cuda/bin"
printf '#!/bin/sh\necho "Cuda compilation tools, release 12.2, V12.2.140"\n' >"$work/cuda/bin/nvcc"
chmod +x "$work/cuda/bin/nvcc"
cat >"$work/CMakeLists.txt" <<END
cmake_minimum_required(VERSION 3.22)
project(old_nvcc NONE)
include("$2/cmake/Cuda.cmake")
END

cmake=$1
unset CUDACXX # Newer CMakes would take that compiler's toolkit.
# CMake wraps a message's lines.
configure() {
  "$cmake" -S "$work" -B "$work/$1" --log-level=WARNING -DBACKREEL_CUDA="$1" -DCUDAToolkit_ROOT="$work/cuda" "${@:2}" 2>&1 |
    tr -s ' \n' ' '
}

said=$(configure AUTO "${@:3}") || { echo "$said" && exit 1; }
echo "$said"
[[ $said == *"CPU-only"*"needs CUDA 12.5 or later"*"is of 12.2.140"* && $said != *CPU-only*CPU-only* ]]

said=$(configure ON "${@:3}") && exit 1
echo "$said"
[[ $said == *12.2.140*12.5* ]]
