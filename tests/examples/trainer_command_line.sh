#!/usr/bin/env bash
# Runs the trainer as a user would. Usage: trainer_command_line.sh TRAINER
set -euo pipefail
trainer=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() {
  echo "FAILED: $*"
  cat out err
  exit 1
}

# The arguments after the first must get one line that holds the first, and a failing status.
expect_refusal() {
  local complaint=$1 status=0
  shift
  "$trainer" "$@" >out 2>err || status=$?
  [[ $status == 1 ]] || fail "$* gave status $status"
  [[ $(wc -l <err) == 1 && ! -s out ]] || fail "$* did not answer in one line"
  grep -qF -- "$complaint" err || fail "$* did not say: $complaint"
}

# What a run prints, without its timings.
results_of() {
  "$trainer" "$@" >out 2>err || fail "$* failed"
  sed -E 's/[0-9]+ tokens.*//' out
}

: >empty.txt
echo "too short" >short.txt
for byte in {0..255}; do printf '%b' "\\0$(printf %03o "$byte")"; done >bytes.bin
cat bytes.bin bytes.bin bytes.bin >text.bin

expect_refusal "cannot read 'missing.txt': No such file" --text missing.txt
expect_refusal "cannot read 'two\\x0alines'" --text $'two\nlines'
expect_refusal "cannot read '.': Is a directory" --text .
expect_refusal "'empty.txt' is empty" --text empty.txt
expect_refusal "needs 650 bytes, but it has 10" --text short.txt
expect_refusal "--frobnicate" --frobnicate
expect_refusal "huge" --size huge
expect_refusal "--steps: must be a whole number from 1" --steps 0
expect_refusal "--seed: must be a whole number from 0" --seed -1
expect_refusal "cpu, cuda, cuda:N or auto" --device tpu
CUDA_VISIBLE_DEVICES="" expect_refusal "there is no GPU" --device cuda

results_of --help >help
grep -q -- --text help || fail "the help does not list --text"

results_of --steps 3 >default
grep -q '^tiny model' default || fail "the default size is not tiny"
grep -qE '^held-out loss [0-9]+\.[0-9]{3}$' default || fail "there is no held-out loss"

results_of --text text.bin --steps 3 --seed 1 >first
results_of --text text.bin --steps 3 --seed 1 >again
results_of --text text.bin --steps 3 --seed 2 >other
cmp -s first again || fail "one seed gave two results"
! cmp -s first other || fail "two seeds gave one result"
OMP_NUM_THREADS=1 results_of --steps 3 --device cpu >one_thread
OMP_NUM_THREADS=3 results_of --steps 3 --device cpu >three_threads
cmp -s one_thread three_threads || fail "the result depends on the number of threads"
iconv -f UTF-8 -t UTF-8 first >/dev/null || fail "the output is not UTF-8"
! LC_ALL=C grep -aq '[[:cntrl:]]' first || fail "the output has control bytes"
