#!/usr/bin/env bash
# Stops and resumes the trainer as a user would, on the best device. Usage: trainer_checkpoints.sh TRAINER
samples=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../core/files/samples")
# shellcheck source=tests/examples/trainer_support.sh
source "$(dirname "${BASH_SOURCE[0]}")/trainer_support.sh"

for _ in {1..40}; do printf 'the cat sat on the mat; '; done >text
rest_of() { sed -n '/^held-out/,$p' "$1"; }

# This file is never written again. Its model is so small that a step takes no time.
cp "$samples/trainer_v1.safetensors" start
results_of --checkpoint start --prompt "the c" --sample-bytes 200 >generated
grep -q 'at on the' generated || fail "version 1 does not generate what it learned"
[[ $(head -c 5 generated) == "the c" ]] || fail "the sample does not start with the prompt"
results_of --checkpoint start --prompt "the c" --sample-bytes 200 --seed 1 >other
! cmp -s generated other || fail "two seeds gave one sample"
cmp -s start "$samples/trainer_v1.safetensors" || fail "generating changed the checkpoint"

# Nor is this one.
cp "$samples/trainer_v2.safetensors" second_format
results_of --text text --checkpoint second_format --steps 202 --change steps >resumed
grep -q '^resuming after step 201$' resumed || fail "version 2 does not resume"

# Nor are these, which name their mixer. To stay small they have no optimizer.
for mixer in rwkv7 attention; do
  cp "$samples/trainer_${mixer}_v2.safetensors" mixed
  results_of --checkpoint mixed --prompt "the c" --sample-bytes 200 >generated
  grep -q 'on the' generated || fail "$mixer does not generate what it learned"
  expect_refusal "was started with --mixer $mixer" --text text --checkpoint mixed --mixer shift
  results_of --text text --checkpoint $mixer --mixer $mixer --steps 1 --batch 2 --sample-bytes 1 >/dev/null
  results_of --text text --checkpoint $mixer --steps 2 --change steps --sample-bytes 1 >resumed
  grep -q "^tiny model with $mixer," resumed || fail "a resumed run did not keep $mixer"
done
expect_refusal "was started with --mixer shift" --text text --checkpoint second_format --mixer rwkv7

steps=3000
cp start whole
results_of --text text --checkpoint whole --steps $steps --change steps --loss-csv whole.csv >uninterrupted
grep -q '^resuming after step 200$' uninterrupted || fail "version 1 does not resume"

# Sends the signal once the run has saved by itself. Flushing each step keeps it from finishing first.
stop_with() {
  local status=0
  cp stopped before
  "$trainer" --text text --checkpoint stopped --steps $steps --change steps --save-every 0 >out 2>err &
  while cmp -s stopped before && kill -0 $! 2>/dev/null; do sleep 0.01; done
  kill -s "$1" $!
  wait $! 2>/dev/null || status=$?
  [[ $status == $((128 + $(kill -l "$1"))) ]] || fail "$1 gave status $status"
}

cp start stopped
for signal in KILL INT KILL TERM; do
  stop_with $signal
  [[ $signal == KILL ]] || grep -q '^stopped after step' out || fail "$signal did not stop it in order"
done
last_step=$(sed -n 's/^stopped after step \([0-9]*\).*/\1/p' out)
results_of --text text --checkpoint stopped --no-capture --loss-csv resumed.csv >resumed
grep -q "^resuming after step $last_step\$" resumed || fail "it did not resume where it stopped"
cmp -s whole stopped || fail "a resumed run ended with other bits"
cmp -s whole.csv resumed.csv || fail "a resumed run has another curve"
[[ $(rest_of uninterrupted) == "$(rest_of resumed)" ]] || fail "a resumed run has another sample"
results_of --text text --checkpoint stopped >finished
[[ $(rest_of finished) == "$(rest_of resumed)" ]] || fail "a finished run did not stay finished"

# A new run, in the device's own dtype, which only the signal makes save.
"$trainer" --text text --checkpoint new --steps 1000000 --seed 5 --save-every 9999 >log 2>err &
until grep -q '^step 1/' log || ! kill -0 $! 2>/dev/null; do sleep 0.01; done
ln -s new link_to_new
second=0
"$trainer" --text text --checkpoint link_to_new --steps 1 >out 2>refusal || second=$?
kill -s TERM $!
wait $! 2>/dev/null || true
[[ $second == 1 && $(<refusal) == *"in use by another run"* ]] || fail "a second trainer was let in"
results_of --checkpoint new --prompt x --sample-bytes 1 --device cpu >/dev/null
expect_refusal "was started with --seed 5" --text text --checkpoint new --seed 6
expect_refusal "was started with --size tiny" --text text --checkpoint new --size small

expect_refusal "was started with --steps $steps. Resume it that way, name another checkpoint, or add --change steps" \
  --checkpoint whole --text text --steps $((steps + 1)) --change batch
expect_refusal "add --change batch" --checkpoint whole --text text --batch 99 --change steps,text
expect_refusal "seed not in" --checkpoint whole --text text --change seed
expect_refusal "was started with a --text of 960 bytes" --checkpoint whole
tr c b <text >other_text
expect_refusal "was started with a --text of 960 bytes" --checkpoint whole --text other_text
expect_refusal "is at step $steps, beyond --steps 5" --checkpoint whole --text text --steps 5 --change steps
cmp -s whole stopped || fail "a refused run changed the checkpoint"
expect_refusal "is not a checkpoint" --checkpoint "$samples/every_dtype.safetensors" --prompt x
expect_refusal "in another format" --checkpoint other_text
head -c -1 whole >truncated
expect_refusal "truncated" --checkpoint truncated --text text
sed 's|"backreel/version":"1"|"backreel/version":"3"|' start >newer
expect_refusal "format version '3'" --checkpoint newer --text text
sed 's|"steps":"3000"|"steps":"3001"|' whole >flipped
expect_refusal "it is damaged: its header" --checkpoint flipped --text text
expect_refusal "No such file" --checkpoint missing --prompt x
expect_refusal "--prompt requires --checkpoint" --prompt x
expect_refusal "one byte at least" --checkpoint whole --prompt ""
expect_refusal "excludes" --checkpoint whole --prompt x --loss-csv curve

# A limit on the size of files stands in for a full disk.
! (trap '' XFSZ && ulimit -f 8 && "$trainer" --text text --checkpoint stopped --steps $((steps + 2)) --change steps \
  --save-every 0) >out 2>err || fail "a failed save was no error"
[[ $(grep -c 'going on without a save.*File too large' err) == 2 ]] || fail "a failed save ended the run"
cmp -s whole stopped || fail "a failed save changed the checkpoint"
! compgen -G '.backreel-*' || fail "a lock was left behind"
