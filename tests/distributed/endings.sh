#!/usr/bin/env bash
# However one rank fails, the job must end within 30 s, and not with 0. Usage: endings.sh MPIRUN END_BADLY
set -euo pipefail
mpirun=$1 program=$2

fail() {
  echo "FAILED: $*"
  echo "$output"
  exit 1
}

# Takes the number of ranks, the program's arguments, and a part of the output.
expect_failure() {
  local status
  # On a busy machine Open MPI 4's launcher can deadlock in its own exit, after it has ended a failed job.
  for _ in 1 2 3 4; do
    status=0
    output=$(timeout 30 "$mpirun" -n "$1" "$program" "$2" "$3" 2>&1) || status=$?
    [[ $status == 124 && $output == *"job has been aborted"* ]] || break
  done
  [[ $status != 0 && $status != 124 ]] || fail "a rank that $2 and $3 gave status $status"
  [[ $output == *"${4:-}"* ]] || fail "a rank that $2 and $3 did not lead to: $4"
}

for ending in returns_0 finalizes; do
  output=$(timeout 30 "$mpirun" -n 2 "$program" works $ending 2>&1) || fail "a sound job that $ending failed"
  expect_failure 3 throws $ending "rank 2 has ended without making this call"
  expect_failure 2 throws_in_backward $ending "failed half-way"
done
expect_failure 2 makes_another_call returns_0 "at the end of an exchange, and rank 1 at barrier()"
expect_failure 2 throws returns_3
expect_failure 2 throws terminates
expect_failure 3 is_killed returns_0

output=$("$program" works returns_0 2>&1) || fail "a world of one failed"
# As under an srun without PMI.
! output=$(SLURM_STEP_NUM_TASKS=4 "$program" works returns_0 2>&1) || fail "four ranks each trained alone"
[[ $output == *"4 ranks were started, but MPI does not connect them"* ]] || fail "the cause was not given"
