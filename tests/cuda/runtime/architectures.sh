#!/usr/bin/env bash
# Which code CMake asks nvcc for, given a list of architectures. Usage: architectures.sh CMAKE ROOT NVCC [CMAKE FLAGS]
set -euo pipefail
cmake=$1 root=$2 nvcc=$3 flags=("${@:4}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

expect() {
  "$cmake" -S "$root" -B "$work" "${flags[@]}" -DBACKREEL_{BUILD_TESTS,BUILD_EXAMPLES,BUILD_TOOLS,MPI}=OFF -DBACKREEL_CUDA=ON \
    -DCMAKE_CUDA_COMPILER="$nvcc" -DCMAKE_EXPORT_COMPILE_COMMANDS=ON "-DCMAKE_CUDA_ARCHITECTURES=$1" >/dev/null
  local got
  got=$(grep -oE 'code=[][a-z0-9_,]+' "$work/compile_commands.json" | grep -oE '(compute|sm)_[0-9]+a?' | sort -uV | paste -sd ' ')
  [[ $got == "$2" ]] && return
  echo "For '$1' it builds '$got', not '$2'." >&2
  exit 1
}

blackwell=''
[[ $("$nvcc" --list-gpu-code) != *sm_120* ]] || blackwell=' sm_100 sm_120'
expect '' "compute_80 sm_80 sm_90 sm_90a$blackwell"
expect 90-real 'sm_90 sm_90a'
expect '75;89-real' sm_89
expect '89-real;990-real' 'compute_80 sm_80 sm_89 sm_90a'
