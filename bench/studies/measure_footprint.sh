#!/usr/bin/env bash
# Measures what a build of the library costs a small program: compile time, size and start-up time.
set -euo pipefail
export LC_ALL=C

fail() {
  echo "measure_footprint: $*" >&2
  exit 2
}

usage="usage: measure_footprint.sh BUILD_DIR"
(($# == 1)) || fail "$usage"
[[ $1 != -h && $1 != --help ]] || { echo "$usage" && exit; }
build_dir=$1
[[ -f $build_dir/CMakeCache.txt ]] || fail "'$build_dir' is not a CMake build folder"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cached() { sed -n "s/^$1:[A-Z]*=//p" "$build_dir/CMakeCache.txt"; }
cmake=$(cached CMAKE_COMMAND)

quietly() {
  "$@" >"$work/log" 2>&1 || fail "this failed: $*"$'\n'"$(<"$work/log")"
}

# Usage: median_seconds RUNS COMMAND...
median_seconds() {
  local runs=$1 start run
  shift
  for ((run = 0; run < runs; run++)); do
    start=${EPOCHREALTIME/./}
    quietly "$@"
    echo $((${EPOCHREALTIME/./} - start))
  done >"$work/times"
  sort -n "$work/times" | awk -v middle=$((runs / 2 + 1)) 'NR == middle { printf "%.4f", $1 / 1e6 }'
}

megabytes() { wc -c <"$1" | awk '{ printf "%.2f", $1 / 1e6 }'; }

cat >"$work/program.cpp" <<'END'
#include <backreel/backreel.h>

namespace br = backreel;

int main() {
  const br::Tensor x = br::ones({16}, {.requires_grad = true});
  const br::Tensor loss = br::sum(x * x);
  loss.backward();
  return br::sum(x.grad()).item<float>() == 32 ? 0 : 1;
}
END

# The installed package brings its own link flags, as it does for a user.
cat >"$work/CMakeLists.txt" <<'END'
cmake_minimum_required(VERSION 3.22)
project(footprint LANGUAGES CXX)
find_package(backreel REQUIRED)
add_executable(program program.cpp)
target_link_libraries(program PRIVATE backreel::backreel)
END

quietly "$cmake" --build "$build_dir" --target backreel_installed
quietly "$cmake" --install "$build_dir" --prefix "$work/installed"
quietly "$cmake" -S "$work" -B "$work/build" -G "$(cached CMAKE_GENERATOR)" -DCMAKE_PREFIX_PATH="$work/installed" \
  -DCMAKE_CXX_COMPILER="$(cached CMAKE_CXX_COMPILER)" -DCMAKE_CXX_FLAGS=-O2 -DCMAKE_BUILD_TYPE=

library=$build_dir/libbackreel.a
[[ -e $library ]] || library=$build_dir/libbackreel.so

# A compiler cache would answer all builds but the first.
compile=$(CCACHE_DISABLE=1 median_seconds 5 "$cmake" --build "$work/build" --clean-first)
start_up=$(median_seconds 21 "$work/build/program")
printf '%-46s %8s %s\n' \
  "compile and link a ten-line program at -O2" "$compile" "s, median of 5" \
  "library size, without NVIDIA's libraries" "$(megabytes "$library")" "MB" \
  "start, one CPU backward, exit" "$start_up" "s, median of 21"
