#!/usr/bin/env bash
# Usage: busy_gpu.sh LOAD_GPU TESTS
# Attention gives the same bits while another process preempts its blocks.
set -euo pipefail
exec 3< <(exec "$1")
load=$!
read -r -u 3 _ || wait "$load"
trap 'kill "$load"' EXIT
"$2" '--test-case=attention: the same bits in twenty runs*' | tee /dev/stderr | grep -E 'test cases: +1 [|] +1 passed'
kill -0 "$load"
