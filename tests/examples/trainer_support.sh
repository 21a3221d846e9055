# shellcheck shell=bash
# What the trainer's scripts share. They are given the program, and run in a folder of their own.
set -euo pipefail
trainer=$(realpath "$1")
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
