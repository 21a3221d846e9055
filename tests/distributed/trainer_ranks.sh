#!/usr/bin/env bash
# Runs the trainer under mpirun, on the CPU. Usage: trainer_ranks.sh TRAINER MPIRUN
samples=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../core/files/samples")
prose=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../../docs/internals/exact-nearest.md")
mpirun=$2
# shellcheck source=tests/examples/trainer_support.sh
source "$(dirname "${BASH_SOURCE[0]}")/../examples/trainer_support.sh"

on_ranks() { timeout 120 "$mpirun" -n "$1" "$trainer" --device cpu --sample-bytes 10 "${@:2}" >out 2>err; }
held_out() { sed -n 's/^held-out loss //p' out; }
expect_close() { awk "BEGIN { exit !($1 - $2 < $3 && $2 - $1 < $3) }" || fail "$4: $1 against $2"; }

# The arguments after the first are for mpirun, and must get one line that holds the first.
expect_one_complaint() {
  local status=0
  timeout 30 "$mpirun" "${@:2}" >out 2>err || status=$?
  [[ $status == 1 ]] || fail "${*:2} gave status $status"
  [[ $(grep -c '^train_language_model: ' err) == 1 && ! -s out ]] || fail "${*:2} did not complain once"
  grep -qF -- "$1" err || fail "${*:2} did not say: $1"
}

results_of --text "$prose" --device cpu --steps 60 --sample-bytes 10 >/dev/null
alone=$(held_out)
on_ranks 2 --text "$prose" --steps 60 || fail "two ranks failed"
expect_close "$(held_out)" "$alone" 0.01 "two ranks end at another loss"
[[ $(grep -c '^tiny model' out) == 1 && $(grep -c '^step 60/' out) == 1 ]] || fail "more than one rank printed"

# This checkpoint's model is so small that a step takes no time.
for _ in {1..40}; do printf 'the cat sat on the mat; '; done >text
cp "$samples/trainer_v1.safetensors" whole
cp whole shared
changes=(--steps 230 --batch 5 --change "steps,batch")
results_of --text text --device cpu --checkpoint whole "${changes[@]}" --loss-csv whole.csv >/dev/null
on_ranks 3 --text text --checkpoint shared "${changes[@]}" --loss-csv shared.csv || fail "three ranks failed"
grep -q '^3 ranks split a batch of 5$' out || fail "--batch was not taken"
worst=$(paste -d, whole.csv shared.csv | awk -F, 'NR > 1 { d = $2 - $4; if (d * d > w) w = d * d } END { print sqrt(w) }')
expect_close "$worst" 0 0.001 "uneven shares gave other losses"

# Signals one rank once the job has saved, and expects the job to end within 30 s.
interrupt() {
  local ranks=$1 signal=$2 victim=$3 status=0
  cp shared before
  # shellcheck disable=SC2016
  timeout 60 "$mpirun" -n "$ranks" bash -c 'echo $$ >"pid.$OMPI_COMM_WORLD_RANK"; exec "$@"' - "$trainer" \
    --device cpu --text text --checkpoint shared --steps 10000000 --change steps --save-every 0 >out 2>err &
  while cmp -s shared before && kill -0 $! 2>/dev/null; do sleep 0.01; done
  kill -s "$signal" "$(<"pid.$victim")"
  SECONDS=0
  wait $! || status=$?
  ((status != 0 && SECONDS < 30)) || fail "$signal to rank $victim gave status $status after $SECONDS s"
}

interrupt 3 KILL 0
interrupt 2 KILL 1
grep -q '^resuming after step' out || fail "a killed job left no whole checkpoint"
interrupt 3 TERM 2
grep -q '^3 ranks split a batch of 5$' out || fail "the checkpoint forgot its batch"
step=$(sed -n 's/^stopped after step \([0-9]*\).*/\1/p' out)
[[ $step ]] || fail "TERM to one rank did not stop all in order"
results_of --device cpu --text text --checkpoint shared --steps $((step + 1)) --change steps >resumed
grep -q "^resuming after step $step\$" resumed || fail "one process did not resume where three stopped"

on_ranks 2 --checkpoint shared --prompt "the c" || fail "generating failed"
[[ $(grep -c '^the c' out) == 1 ]] || fail "more than one rank generated"

cpu=("$trainer" --device cpu)
expect_one_complaint "there are 3 ranks and the batch has 2" -n 3 "${cpu[@]}" --batch 2
expect_one_complaint "--batch: must be a whole number from 1" -n 2 "${cpu[@]}" --batch 0
expect_one_complaint "cannot write 'missing/curve'" -n 2 "${cpu[@]}" --loss-csv missing/curve
# As on two machines whose files differ.
expect_one_complaint "rank 1: cannot read 'missing'" -n 1 "${cpu[@]}" --text text : -n 1 "${cpu[@]}" --text missing
expect_one_complaint "rank 1 has another text" -n 1 "${cpu[@]}" --text text : -n 1 "${cpu[@]}" --text "$prose"
expect_one_complaint "rank 1 has another 'mixer'" -n 1 "${cpu[@]}" : -n 1 "${cpu[@]}" --mixer rwkv7
cpu+=(--text text --steps 10000000 --change steps --checkpoint)
expect_one_complaint "rank 1 does not find the checkpoint" -n 1 "${cpu[@]}" shared : -n 1 "${cpu[@]}" elsewhere
expect_one_complaint "rank 1 does not find the checkpoint" -n 1 "${cpu[@]}" shared : -n 1 "${cpu[@]}" whole

gpus=$(nvidia-smi --list-gpus 2>/dev/null | wc -l) || true
if [[ ${BACKREEL_WITH_NCCL:-} == ON && $gpus -gt 0 ]]; then
  CUDA_VISIBLE_DEVICES=0 expect_one_complaint "their machine has 2 ranks and 1 GPU" -n 2 "$trainer"
fi
