#!/usr/bin/env bash
# Builds and runs the README's snippet outside the checkout, with the lines that docs/guide/building.md gives for one way.
# Usage: use_from_outside.sh WAY CMAKE SOURCE_DIR BUILD_DIR [CMAKE_OPTION...]
# The ways are the functions named by_WAY. CXX names the compiler.
set -euo pipefail
way=$1 cmake=$2 source_dir=$3 build_dir=$4 options=("${@:5}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() {
  echo "FAILED: $*"
  exit 1
}

needs() {
  command -v "$1" >/dev/null && return
  echo "Skipped: there is no $1."
  exit 77
}

# Usage: block FILE LANGUAGE TEXT. Prints the first block of code in that language which holds the text.
block() {
  awk -v fence="\`\`\`$2" -v text="$3" '
    /^```/ { if (inside && index(body, text)) { printf "%s", body; found = 1; exit } inside = ($0 == fence); body = ""; next }
    inside { body = body $0 "\n" }
    END { exit !found }' "$source_dir/$1"
}

# Usage: build_with TEXT [CMAKE_OPTION...]. The project enables only CXX, and sets no language standard.
build_with() {
  {
    printf '%s\n' 'cmake_minimum_required(VERSION 3.22)' 'project(user LANGUAGES CXX)' 'add_executable(mine mine.cpp)'
    block docs/guide/building.md cmake "$1"
  } >CMakeLists.txt
  "$cmake" -S . -B build "${@:2}" "${options[@]}"
  "$cmake" --build build --parallel "$(nproc)"
}

run_snippet() {
  "$1" | grep '^learned on' || fail "the snippet did not learn"
  ! ldd "$1" | grep -E 'mpi|nccl' || fail "the main library brings MPI or NCCL"
}

# The one call that needs libzip.
write_npz_reader() {
  printf '%s\n' '#include <backreel/files.h>' \
    'int main(int, char** argv) { return backreel::load_npz(argv[1]).size() != 4; }' >mine.cpp
}

install_and_move() {
  "$cmake" --install "$build_dir" --prefix "$work/installed" >/dev/null
  mv installed moved
}

# All that a parent project needs, whether it is committed or not.
copy_sources() {
  mkdir "$1"
  cp -r "$source_dir"/{CMakeLists.txt,autograd,cmake,core,cuda,distributed,ops} "$1"
}

by_find_package() {
  install_and_move
  build_with 'find_package(backreel 0.1 REQUIRED)' -DCMAKE_PREFIX_PATH="$work/moved"
  run_snippet build/mine
  ! grep '^MPI_' build/CMakeCache.txt || fail "the main library has looked for MPI"

  cp "$source_dir/examples/gradient_table.cpp" mine.cpp
  build_with backreel::reference
  build/mine
  write_npz_reader
  "$cmake" --build build
  build/mine "$source_dir/tests/core/files/samples/stored.npz"
  if [[ -e moved/include/backreel/distributed.h ]]; then
    cp "$source_dir/examples/data_parallel.cpp" mine.cpp
    build_with backreel::distributed
    build/mine
  fi

  if grep -rq 'backreel_WITH_CUDA ON' moved --include backreel-config.cmake; then
    cp "$source_dir/examples/own_kernel.cu" .
    echo 'int main() {}' >mine.cpp
    build_with 'enable_language(CUDA)'
    build/own_kernel
  fi

  echo 'find_package(backreel 99 REQUIRED)' >>CMakeLists.txt
  ! "$cmake" build >log 2>&1 || fail "a later version was found"
  grep -q 'requested version "99"' log || fail "$(<log)"
}

by_pkg_config() {
  needs pkg-config
  install_and_move
  local libraries
  libraries=$(dirname "$(find "$work/moved" -name pkgconfig)")
  export PKG_CONFIG_PATH=$libraries/pkgconfig LD_LIBRARY_PATH=$libraries:${LD_LIBRARY_PATH:-}
  pkg-config --atleast-version 0.1 backreel || fail "the version is not there"
  bash -e <(block docs/guide/building.md sh 'pkg-config --cflags' | sed "s|^c++|${CXX:-c++}|")
  run_snippet ./mine

  # shellcheck disable=SC2046 # Each flag is a word.
  "${CXX:-c++}" -std=c++20 "$source_dir/examples/gradient_table.cpp" -o table $(pkg-config --cflags --libs backreel-reference)
  ./table
  write_npz_reader
  # shellcheck disable=SC2046
  "${CXX:-c++}" -std=c++20 mine.cpp -o mine $(pkg-config --cflags --libs backreel)
  ./mine "$source_dir/tests/core/files/samples/stored.npz"
  if [[ -e moved/include/backreel/distributed.h ]]; then
    export OMPI_CXX=${CXX:-c++} MPICH_CXX=${CXX:-c++}
    # shellcheck disable=SC2046
    mpicxx -std=c++20 "$source_dir/examples/data_parallel.cpp" -o ranks $(pkg-config --cflags --libs backreel-distributed)
    ./ranks
  fi
}

by_archive() {
  "$(dirname "$cmake")/cpack" --config "$build_dir/CPackConfig.cmake" -B packed
  mkdir unpacked
  tar -xf packed/backreel-*.tar.gz -C unpacked --strip-components 1
  rm -r packed
  ! grep -rlF -e "$source_dir" -e "$build_dir" --include='*.cmake' --include='*.pc' unpacked ||
    fail "the archive refers to the checkout"
  ! ldd unpacked/bin/* | grep -F "$build_dir" || fail "a program loads a library from the build"
  unpacked/bin/train_language_model --steps 2 --sample-bytes 8 | grep 'held-out' || fail "the trainer did not run"
  unpacked/bin/backreel-check --help >/dev/null
  build_with 'find_package(backreel 0.1 REQUIRED)' -DCMAKE_PREFIX_PATH="$work/unpacked"
  run_snippet build/mine
}

by_fetch_content() {
  needs git
  copy_sources repository
  git -C repository init --quiet --initial-branch main
  git -C repository add .
  git -C repository -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false \
    commit --quiet --no-verify --message sources
  build_with FetchContent_Declare -DBACKREEL_URL="file://$work/repository"
  run_snippet build/mine
}

by_add_subdirectory() {
  copy_sources backreel
  build_with 'add_subdirectory(backreel)'
  run_snippet build/mine
}

block README.md cpp 'int main' >mine.cpp
"by_$way"
