#!/usr/bin/env bash
# Plants each fault of faults.txt in turn, in a copy of the sources, and fails unless the quick tests catch them all.
# Usage: plant_faults.sh WORK_DIR cpu|cuda [NAME...]   those faults that show on the device, or those named
#        plant_faults.sh                               only checks that each still fits the sources
set -euo pipefail
here=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
root=$(realpath "$here/../..")

fail() {
  echo "plant_faults: $*" >&2
  exit 1
}

field() { sed -n "s/^$1: //p" "$here/faults.txt"; }
mapfile -t names < <(field name)
mapfile -t files < <(field file)
mapfile -t rights < <(field right)
mapfile -t wrongs < <(field wrong)

for i in "${!names[@]}"; do
  [[ $(grep -cF -- "${rights[i]}" "$root/${files[i]}") == 1 ]] ||
    fail "${names[i]} no longer fits: ${files[i]} must have '${rights[i]}' once. Update faults.txt"
done
(($# > 0)) || exit 0

work=$1 device=$2 chosen=("${@:3}")
backend=(-DBACKREEL_CUDA=OFF)
[[ $device != cuda ]] || backend=(-DBACKREEL_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native)
mkdir -p "$work/source"
tar -C "$root" -c CMakeLists.txt README.md LICENSE autograd bench cmake core cuda distributed docs examples ops tests tools |
  tar -C "$work/source" -x
cmake -S "$work/source" -B "$work/build" -G Ninja --log-level=WARNING "${backend[@]}" -DBACKREEL_MPI=OFF \
  -DBACKREEL_BUILD_EXAMPLES=OFF -DBACKREEL_BUILD_TOOLS=OFF >/dev/null

build() {
  cmake --build "$work/build" --target backreel_tests --parallel "$(nproc)" >"$work/log" || fail "$(<"$work/log")"
}

tests_pass() {
  timeout 600 "$work/build/tests/backreel_tests" "--test-case=*[$device]" '--test-case-exclude=*[slow]*' --abort-after=1 \
    >"$work/log" 2>&1
}

# A file that is put back must look new, or a stopped run would leave its fault in the build.
restore() { cp "$root/$1" "$work/source/$1"; }

[[ ! -e $work/planted ]] || restore "$(<"$work/planted")"
build
tests_pass || fail "the tests fail with no fault planted: $(<"$work/log")"

planted=0 missed=()
for i in "${!names[@]}"; do
  [[ ${files[i]} == cuda/* ]] && shows_on=cuda || shows_on=cpu
  [[ $shows_on == "$device" && (${#chosen[@]} == 0 || " ${chosen[*]} " == *" ${names[i]} "*) ]] || continue
  echo "${files[i]}" >"$work/planted"
  text=$(<"$root/${files[i]}")
  printf '%s\n' "${text/"${rights[i]}"/"${wrongs[i]}"}" >"$work/source/${files[i]}"
  build
  if tests_pass; then
    missed+=("${names[i]}")
    echo "MISSED ${names[i]}"
  else
    echo "caught ${names[i]}, by $(sed -n 's/^TEST CASE: *//p' "$work/log" | tail -1)"
  fi
  restore "${files[i]}"
  planted=$((planted + 1))
done
((planted > 0)) || fail "no fault on $device has such a name"
((${#missed[@]} == 0)) || fail "no test caught: ${missed[*]}"
echo "All $planted faults on $device were caught."
