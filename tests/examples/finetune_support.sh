# shellcheck shell=bash
# What finetune's scripts share.
# shellcheck source=tests/examples/trainer_support.sh
source "$(dirname "${BASH_SOURCE[0]}")/trainer_support.sh"
export OMP_NUM_THREADS=1

# Starts a run that saves after each step, and signals it once it has saved anew.
interrupt() {
  local signal=$1 before status=0
  shift
  before=$(stat -c %i.%y stopped/finetune.checkpoint 2>/dev/null || true)
  "$trainer" "$@" --out stopped --save-every 0 >out 2>err &
  until [[ $(stat -c %i.%y stopped/finetune.checkpoint 2>/dev/null || true) != "$before" ]]; do
    kill -0 $! || fail "it ended without a checkpoint"
  done
  kill "-$signal" $!
  wait $! 2>/dev/null || status=$?
  [[ $status == $((128 + $(kill -l "$signal"))) ]] || fail "$signal gave status $status"
  # As the manual says, a kill just before a rename leaves one.
  if [[ $signal == KILL ]]; then rm -f stopped/.backreel-*.partial; fi
}
