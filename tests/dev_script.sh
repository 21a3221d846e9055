#!/usr/bin/env bash
# ./dev must configure for the GPUs that are present. Stand-ins play nvidia-smi and CMake. Usage: dev_script.sh DEV
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$1" "$work/dev"
cd "$work"
unset CUDAARCHS BACKREEL_PRESET
export PATH=$work/bin:$PATH

program() {
  mkdir -p "$(dirname "$1")"
  printf '#!/usr/bin/env bash\n%s\n' "$(cat)" >"$1"
  chmod +x "$1"
}
for name in bin/{apt-get,sudo,ninja} build/default/examples/train_language_model; do program "$name" </dev/null; done
program bin/nvidia-smi <<'END'
[[ -n $GPUS ]] || { echo "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver." && exit 9; }
tr ' ' '\n' <<<"$GPUS"
END
program bin/cmake <<'END'
[[ $1 == -S ]] || exit 0
echo "${*:6}" >configured
touch build/default/build.ninja
printf '%s\n' "${@:6}" | sed 's/^-D//; s/=/:STRING=/' >build/default/CMakeCache.txt
END

# What a run with these GPUs must hand to CMake, and whether it must say that it builds no CUDA code.
expect() {
  local said got
  echo nothing >configured
  said=$(GPUS=$1 ./dev run 2>&1 | grep -c 'building no CUDA code.*CUDAARCHS=90 ./dev run' || true)
  got=$(<configured)
  [[ $got == "$2" && $said == "$3" ]] && return
  echo "With GPUs '$1', CMake got '$got', not '$2', or dev spoke $said times, not $3." >&2
  exit 1
}
start_afresh() { rm build/default/{build.ninja,CMakeCache.txt}; }
with=-DBACKREEL_CUDA=AUTO\ -DCMAKE_CUDA_ARCHITECTURES

expect '' -DBACKREEL_CUDA=OFF 1
expect '' nothing 0
CUDAARCHS=90 expect '' "$with=90" 0
expect '' nothing 0
expect '9.0 9.0' "$with=90-real" 0
expect '9.0' nothing 0
expect '12.0 7.5 8.6' "$with=86-real;120-real" 0
CUDAARCHS='80;90' expect '12.0' "$with=80;90" 0
start_afresh
expect '7.5' -DBACKREEL_CUDA=OFF 1
