#!/usr/bin/env bash
# How the environment sets the CPU's threads and vector level, as the benchmark program reports them.
set -euo pipefail
bench=$1
unset OMP_NUM_THREADS BACKREEL_CPU_VECTOR_LEVEL

# Runs the program under the command that follows the text which its output must hold.
expect() {
  local output
  output=$("${@:2}" "$bench" gmm --shape 1x1x1x1 --device cpu --rounds 1 --seconds 0.001 --cpu-turn 0.001 2>&1) || true
  grep -qE -- "$1" <<<"$output" && return
  echo "FAILED: ${*:2} did not give: $1"
  echo "$output"
  exit 1
}

one_processor=(taskset --cpu-list "$(taskset --cpu-list --pid $$ | sed -E 's/.*: ([0-9]+).*/\1/')")
expect ', 5 threads' env OMP_NUM_THREADS=5
expect ', 1 thread' "${one_processor[@]}"
expect ', 3 threads' env OMP_NUM_THREADS=3 "${one_processor[@]}"
expect ', portable, ' env BACKREEL_CPU_VECTOR_LEVEL=portable
expect 'must be portable, avx2 or avx512, but is "sse"' env BACKREEL_CPU_VECTOR_LEVEL=sse
