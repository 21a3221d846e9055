#!/usr/bin/env bash
# Builds and runs a user's project against backreel.
# Usage: use_from_outside.sh find_package|fetch_content CMAKE SOURCE_DIR BUILD_DIR [CMAKE_OPTION...]
set -euo pipefail
way=$1 cmake=$2 source_dir=$3 build_dir=$4
shift 4
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [[ $way == find_package ]]; then
  "$cmake" --install "$build_dir" --prefix "$work/installed"
  mv "$work/installed" "$work/moved"
  location=-DCMAKE_PREFIX_PATH=$work/moved
else
  command -v git >/dev/null || { echo "Skipped: there is no git."; exit 77; }
  # A repository of today's sources, committed or not.
  git init --quiet --initial-branch main "$work/repository"
  cp -r "$source_dir"/{CMakeLists.txt,LICENSE,autograd,cmake,core,cuda,distributed,ops} "$work/repository"
  git -C "$work/repository" add .
  git -C "$work/repository" -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false \
    commit --quiet --no-verify --message sources
  location=-DBACKREEL_URL=file://$work/repository
fi

"$cmake" -S "$source_dir/tests/package" -B "$work/build" "$location" "$@"
"$cmake" --build "$work/build" --parallel "$(nproc)"
"$work/build/train"
"$work/build/compare"
if [[ -e $work/build/together ]]; then "$work/build/together"; fi
! ldd "$work/build/train" | grep -E 'mpi|nccl' || { echo "FAILED: the main library brings MPI or NCCL"; exit 1; }
