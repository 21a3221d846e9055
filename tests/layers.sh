#!/usr/bin/env bash
# Private includes must be written from the root, and point down the layers. Usage: layers.sh ROOT
set -euo pipefail
cd "$1"

# What kernels and their params may see of core: no tensors, and no tape.
kernel_core='core/kernels/*|core/util/*'
# The families that other ops are built from.
basic_ops='ops/common/*|ops/elementwise/*|ops/gemm/*|ops/indexing/*|ops/reduce/*'

# Sets `allowed` to the patterns that a file may include. The first match counts.
layer_of() {
  local family=${1#*/}
  family=${family%%/*}
  case $1 in
    core/kernels/* | core/util/*) allowed=$kernel_core ;;
    core/files/*) allowed='core/*' ;;
    core/*) allowed='core/!(files)/*' ;;
    autograd/*) allowed='core/*|autograd/*' ;;
    ops/reference/*) allowed='core/@(cpu|util)/*|core/tensor/checks.h|ops/reference/*' ;;
    ops/*_params.h) allowed="$kernel_core|ops/@(common|gemm|$family)/*" ;;
    ops/*/cpu/*) allowed="$kernel_core|core/cpu/*|ops/@(common|$family)/*" ;;
    ops/common/*) allowed='core/*|ops/common/*' ;;
    ops/*) allowed="core/*|autograd/*|$basic_ops|ops/$family/*" ;;
    cuda/runtime/*) allowed='core/*|cuda/runtime/*' ;;
    cuda/primitives/*) allowed="$kernel_core|ops/common/*|cuda/@(runtime|primitives)/*" ;;
    cuda/*) allowed="$kernel_core|ops/@(common|gemm|$family)/*|cuda/@(runtime|primitives|gemm|$family)/*" ;;
    distributed/*) allowed='core/*|autograd/*|ops/optim/*|cuda/runtime/*|distributed/*' ;;
    tools/*) allowed='core/*|autograd/check/*|tools/*' ;;
    python/*) allowed='core/*|tools/check/flags.h|python/*' ;;
    bench/harness/*) allowed='bench/harness/*' ;;
    bench/*) allowed='bench/*|examples/*|tools/*' ;;
    tests/*) allowed='*' ;;
  esac
}

status=0 count=0
while IFS=: read -r file line text; do
  header=${text#*\"}
  header=${header%%\"*}
  layer_of "$file"
  if [[ $file == */include/* ]]; then
    problem="a public header includes only <backreel/...> and the system's headers"
  elif [[ $header == *..* || ! (-f $header || -f $header.in) ]]; then
    problem="write the path from the root"
  elif [[ $header != @($allowed) ]]; then
    problem="this layer may include only $allowed"
  else
    count=$((count + 1))
    continue
  fi
  echo "$file:$line: \"$header\": $problem" >&2
  status=1
done < <(grep -rnE '^ *# *include *"' --include='*.'{h,cpp,cu,cuh,in} core autograd ops cuda distributed tools python bench tests)
echo "$count includes point down the layers."
((count > 0)) && exit "$status"
