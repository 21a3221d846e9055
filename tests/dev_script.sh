#!/usr/bin/env bash
# ./dev must configure for the GPUs that are present, and fetch a model only when it must. Stand-ins play nvidia-smi,
# CMake, pip and Hugging Face's client. Usage: dev_script.sh DEV
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$1" "$work/dev"
install -D -t "$work/examples/published_model" "$(dirname "$1")/examples/published_model/fetch.py"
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

# The arguments must give this status and stdout, and a stderr that holds this text.
expect_run() {
  local status=0 got
  got=$(GPUS='' ./dev "${@:4}" 2>said) || status=$?
  [[ $status == "$1" && $got == "$2" && $(<said) == *"$3"* ]] && return
  echo "./dev ${*:4} ended with $status and '$got', not $1 and '$2', or did not say '$3': $(<said)" >&2
  exit 1
}
require() { "$@" || { echo "This does not hold: $*" >&2 && exit 1; }; }

python=$(python3 -c 'import sys; print(sys.executable)' 2>/dev/null || true)
for name in generate finetune neighbours; do program build/default/examples/$name <<<"printf '[%s]' $name \"\$@\""; done
program bin/python3 <<'END'
[[ $2 == venv ]] || exit 0
mkdir -p "$4/bin"
cp stand-ins/* "$4/bin"
END
program stand-ins/pip <<'END'
echo "${*: -1}" | tee -a installed
exit "${PIP_STATUS:-0}"
END
program stand-ins/python <<<"PYTHONPATH=client exec '$python' -S \"\$@\""
mkdir -p client 'my models/a' local/model
cat >client/huggingface_hub.py <<'END'
from fnmatch import fnmatch
from pathlib import Path

class errors:
    class RepositoryNotFoundError(Exception): pass
    class GatedRepoError(RepositoryNotFoundError): pass

FILES = "config.json tokenizer.json merges.txt chat_template.jinja pytorch_model.bin model.py onnx/config.json "
MODELS = {"owner/good": FILES + "model.safetensors consolidated.safetensors", "owner/pickle": FILES}
FAILURES = {"owner/gated": errors.GatedRepoError(), "owner/far": OSError("no route")}

def snapshot_download(name, allow_patterns, ignore_patterns):
    if name not in MODELS:
        raise FAILURES.get(name, errors.RepositoryNotFoundError())
    Path("cache", name).mkdir(parents=True, exist_ok=True)
    for file in MODELS[name].split():
        if any(fnmatch(file, p) for p in allow_patterns) and not any(fnmatch(file, p) for p in ignore_patterns):
            Path("cache", name, file).touch()
    return f"cache/{name}"
END

expect_run 0 '[generate][my models/a][--prompt][a b][]' '' generate 'my models/a' --prompt 'a b' ''
expect_run 0 '[finetune][local/model][--text][t]' '' finetune local/model --text t
expect_run 0 '[neighbours][local/model][king]' '' neighbours local/model king
expect_run 0 '[generate][local/model][--prompt][-h]' '' generate local/model --prompt -h
expect_run 0 '[generate][--help]' '' generate --help
expect_run 0 '[finetune][--help]' '' finetune owner/good --text t -h
expect_run 2 '' 'needs a model first' generate
expect_run 2 '' 'needs a model first' generate --prompt a owner/good
expect_run 2 '' "'dev' is a file" generate dev
for path in ./owner/good ../good /owner/good owner/good/ a/b/c good; do
  expect_run 2 '' "there is no folder '$path'" generate "$path"
done
require test ! -e build/hub-client

# A build folder from before PCRE2 was installed.
if [[ -f /usr/include/pcre2.h ]]; then
  echo PCRE2_INCLUDE_DIR:PATH=PCRE2_INCLUDE_DIR-NOTFOUND >build/default/CMakeCache.txt
  expect_run 0 '[generate][--help]' '' generate --help
fi

[[ -n $python ]] || exit 0
PIP_STATUS=1 expect_run 2 '' 'could not install huggingface_hub==' generate owner/good
expect_run 0 '[generate][cache/owner/good][--prompt][a]' 'installing huggingface_hub==' generate owner/good --prompt a
require test "$(cd cache/owner/good && echo *)" = 'chat_template.jinja config.json merges.txt model.safetensors tokenizer.json'
expect_run 1 '' "no folder 'local/modle', and Hugging Face shows no model" finetune local/modle
expect_run 1 '' "'owner/gated' is gated" generate owner/gated
expect_run 1 '' 'failed: no route' generate owner/far
expect_run 1 '' 'no weights in safetensors files' generate owner/pickle
require test "$(wc -l <installed)" = 2
