#!/usr/bin/env bash
# Runs the trainer as a user would. Usage: trainer_command_line.sh TRAINER
# shellcheck source=tests/examples/trainer_support.sh
source "$(dirname "${BASH_SOURCE[0]}")/trainer_support.sh"

: >empty.txt
echo "too short" >short.txt
for byte in {0..255}; do printf '%b' "\\0$(printf %03o "$byte")"; done >bytes.bin
cat bytes.bin bytes.bin bytes.bin >text.bin

expect_refusal "cannot read 'missing.txt': No such file" --text missing.txt
expect_refusal "cannot read 'two\\x0alines'" --text $'two\nlines'
expect_refusal "cannot read '.': Is a directory" --text .
expect_refusal "'empty.txt' is empty" --text empty.txt
expect_refusal "'/dev/zero' has not ended after 1 GiB" --text /dev/zero
truncate --size 8T huge.txt
expect_refusal "'huge.txt' does not fit in memory" --text huge.txt
expect_refusal "needs 650 bytes, but it has 10" --text short.txt
expect_refusal "--frobnicate" --frobnicate
expect_refusal "huge" --size huge
expect_refusal "lstm not in {attention,rwkv7,shift}" --mixer lstm
expect_refusal "--steps: must be a whole number from 1" --steps 0
expect_refusal "--seed: must be a whole number from 0" --seed -1
expect_refusal "cpu, cuda, cuda:N or auto" --device tpu
CUDA_VISIBLE_DEVICES="" expect_refusal "there is no GPU" --device cuda

echo "an earlier curve" >kept.csv
cp text.bin text.copy
ln text.bin hard_link
ln -s new.csv link_to_new
ln -s missing/curve link_to_nowhere
for flag in --loss-csv --loss-svg --profile --checkpoint; do
  expect_refusal "cannot write 'missing/curve': No such file" $flag missing/curve
  expect_refusal "$flag and --text name the same file, './text.bin'" --text text.bin $flag ./text.bin
done
expect_refusal "cannot write '': No such file" --loss-csv ""
expect_refusal "cannot write '.': Is a directory" --loss-csv .
expect_refusal "cannot write 'missing/': No such file" --loss-csv missing/
expect_refusal "cannot write 'text.bin/curve': Not a directory" --loss-csv text.bin/curve
expect_refusal "cannot write 'link_to_nowhere': No such file" --loss-csv link_to_nowhere
expect_refusal "name the same file" --text text.bin --loss-csv hard_link
expect_refusal "--loss-svg and --loss-csv name the same file" --loss-csv new.csv --loss-svg "$work/new.csv"
expect_refusal "--loss-csv and --profile name the same file" --loss-csv new.csv --profile link_to_new
expect_refusal "cannot write" --loss-csv kept.csv --loss-svg missing/curve
expect_refusal "too short" --loss-csv kept.csv --loss-svg new.svg --text short.txt
[[ $(<kept.csv) == "an earlier curve" && ! -e new.csv && ! -e new.svg ]] || fail "a refused run wrote a file"
cmp -s text.bin text.copy || fail "a refused run changed the text"

results_of --help >help
for flag in --text --mixer --no-capture --recompute --profile --loss-csv --loss-svg --checkpoint --change --prompt; do
  grep -q -- $flag help || fail "the help does not list $flag"
done

results_of --steps 3 >default
grep -q '^tiny model' default || fail "the default size is not tiny"
grep -qE '^held-out loss [0-9]+\.[0-9]{3}$' default || fail "there is no held-out loss"

results_of --text text.bin --steps 3 --seed 1 >first
results_of --text text.bin --steps 3 --seed 1 >again
results_of --text text.bin --steps 3 --seed 2 >other
cmp -s first again || fail "one seed gave two results"
! cmp -s first other || fail "two seeds gave one result"
results_of --text text.bin --steps 3 --seed 1 --no-capture --recompute --loss-csv kept.csv --loss-svg new.svg >with_flags
cmp -s first with_flags || fail "the way that a step runs changed the result"
[[ $(cut -d, -f1 kept.csv | xargs) == "step 1 2 3" ]] || fail "the table does not list the steps"
losses=$(LC_ALL=C awk -F, 'NR > 1 { printf "%.3f\n", $2 }' kept.csv)
[[ $losses == "$(awk '/^step / { print $4 }' first)" ]] || fail "the table's losses are not those printed"
grep -q '<polyline' new.svg || fail "the chart has no curve"
results_of --text text.bin --steps 3 --seed 1 --mixer shift >named
cmp -s first named || fail "the default mixer is not shift"
results_of --text text.bin --steps 3 --profile steps.json >profiled
grep -qE '^AdamW +3 ' profiled || fail "the profile does not count three optimizer steps"
grep -qF '"name":"moe backward"' steps.json || fail "the trace has no backward"
BACKREEL_PROFILE=whole.json results_of --text text.bin --steps 3 --seed 1 --no-capture >profiled
cmp -s first profiled || fail "profiling changed the result"
grep -qE '^moe backward +12 ' err || fail "the variable gave no table"
grep -qF '"name":"moe backward"' whole.json || fail "the variable gave no trace"
BACKREEL_PROFILE=missing/trace results_of --text text.bin --steps 1 >/dev/null
grep -qF "BACKREEL_PROFILE: cannot write 'missing/trace': No such file" err || fail "a lost trace went unreported"
if [[ -w /dev/full ]]; then
  ! "$trainer" --text text.bin --steps 1 --loss-csv /dev/full >out 2>err || fail "a failed write was no error"
  grep -qF "cannot write '/dev/full': No space left" err || fail "a failed write did not give its cause"
fi
OMP_NUM_THREADS=1 results_of --steps 3 --device cpu >one_thread
OMP_NUM_THREADS=3 results_of --steps 3 --device cpu >three_threads
cmp -s one_thread three_threads || fail "the result depends on the number of threads"
iconv -f UTF-8 -t UTF-8 first >/dev/null || fail "the output is not UTF-8"
! LC_ALL=C grep -aq '[[:cntrl:]]' first || fail "the output has control bytes"
