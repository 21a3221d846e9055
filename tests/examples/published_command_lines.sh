#!/usr/bin/env bash
# Usage: published_command_lines.sh GENERATE FINETUNE
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
generate=$(realpath "$1") finetune=$(realpath "$2")
# shellcheck source=tests/examples/finetune_support.sh
source "$here/finetune_support.sh"
cp -r "$here"/published/{llama,granite} .
prompt=(--prompt "The quick brown fox")

# expect_refusal and results_of run $trainer.
trainer=$generate
for model in llama granite; do
  results_of $model "${prompt[@]}" --tokens 20 --dtype f32 >/dev/null
  cmp out "$here/published/cases/${model}_continuation.txt" || fail "$model's text is not transformers'"
  grep -q '^decoding: 19 tokens .* tokens/s$' err || fail "no speed was reported"
done
printf '\xef\xbb\xbfThe quick brown fox' >prompt.txt
results_of granite --prompt-file prompt.txt --tokens 20 --dtype f32 >/dev/null
cmp out "$here/published/cases/granite_continuation.txt" || fail "a prompt from a file gave another text"

sample() { results_of llama "${prompt[@]}" --tokens 30 "$@" | cksum; }
[[ $(sample --top-p 0.9) == $(sample --top-p 0.9 --temperature 1 --seed 0) ]] || fail "a seed gave two texts"
[[ $(sample --top-p 0.9) != $(sample --top-p 0.9 --seed 1) ]] || fail "two seeds gave one text"
[[ $(sample) == $(sample --temperature 5 --top-p 1e-9) ]] || fail "the smallest top p is not greedy"

cp -r llama short
sed -i 's/"max_position_embeddings": 4096/"max_position_embeddings": 8/' short/config.json
results_of short --prompt a >/dev/null
grep -q "stopped at the model's length of 8" err || fail "it did not stop at the model's length"
expect_refusal "tokens, but the model takes at most 8" short --prompt "1 2 3 4 5 6 7 8 9"
results_of llama --prompt --title= --tokens 1 >/dev/null
expect_refusal "--prompt= has no value" short --prompt= --tokens
expect_refusal "the prompt has at least" short --prompt "$(seq 1000)"
echo "{\"eos_token_id\": [$(seq -s , 0 402)]}" >short/generation_config.json
results_of short --prompt a >/dev/null
[[ ! -s out ]] || fail "it went on after the end of the text"

cp -r llama long
sed -i 's/"max_position_embeddings": 4096/"max_position_embeddings": 2000000000/; s/"head_dim": 8/"head_dim": 800/' long/config.json
expect_refusal "too little memory: this needs about" long --prompt a --tokens 2000000000 --device cpu
cp -r llama broken
rm broken/model-00002-*
expect_refusal model-00002-of broken "${prompt[@]}"
cp -r granite pickled
mv pickled/{model.safetensors,pytorch_model.bin}
expect_refusal "'pickled' has neither model.safetensors nor" pickled "${prompt[@]}"
expect_refusal "'nowhere' is not a folder" nowhere "${prompt[@]}"
expect_refusal "the prompt is empty" llama --prompt ""
expect_refusal "UTF-8" llama --prompt $'caf\xe9'
expect_refusal "--prompt or --prompt-file" llama
for bad in "--tokens 0" "--temperature -1" "--temperature nan" "--top-p 0" "--top-p 1.5" "--dtype i8" "--seed -1"; do
  expect_refusal "${bad% *}" llama "${prompt[@]}" "${bad% *}" "${bad#* }"
done
expect_refusal tpu llama "${prompt[@]}" --device tpu
! "$generate" llama "${prompt[@]}" >/dev/full 2>err || fail "a failed write went unnoticed"

trainer=$finetune
for line in $(seq 150); do echo "The quick brown fox $line jumps over the lazy dog."; done >text.txt
{ printf '\xef\xbb\xbf' && sed 's/$/\r/' text.txt; } >windows.txt
echo '{{ messages }}' >granite/chat_template.jinja
sizes=(--steps 1000 --batch 2 --length 16 --lr 0.003)

for run in "llama --dtype bf16" "granite --lora 2"; do
  read -ra flags <<<"$run"
  flags+=(--text text.txt "${sizes[@]}")
  rm -rf whole stopped
  results_of "${flags[@]}" --out whole >/dev/null
  awk '/^held-out/ { last = $3; if (!count++) first = $3 } END { exit !(count == 6 && last < first - 1) }' out ||
    fail "the held-out loss did not fall"
  grep -q '^step 1000/1000  loss' out || fail "it showed no progress"
  grep -q 'dtype": "float32"' whole/config.json || fail "the config has another dtype than the weights"
  "$generate" whole "${prompt[@]}" >out 2>err || fail "generate cannot run the result"

  interrupt KILL "${flags[@]}"
  interrupt TERM "${flags[@]}" --recompute
  grep -q "the same command resumes" out || fail "it did not say how to resume"
  interrupt KILL "${flags[@]}"
  expect_refusal "holds a run with --seed 0" "${flags[@]}" --out stopped --seed 1
  expect_refusal "another text" "${flags[@]/text.txt/$here/trainer_support.sh}" --out stopped
  expect_refusal "another model" whole "${flags[@]:1}" --out stopped
  # As after a kill while it saved the model.
  cp whole/config.json stopped
  results_of "${flags[@]/text.txt/windows.txt}" --out stopped >/dev/null
  grep -q "^resuming after step" out || fail "it did not resume"
  diff -r whole stopped || fail "a resumed run ended with other files"
  rm stopped/tokenizer.json
  results_of "${flags[@]}" --out stopped | grep -q "already finished" || fail "a finished run started again"
  diff -r whole stopped || fail "a finished run left its model incomplete"
done
cmp {granite,whole}/chat_template.jinja || fail "the chat template was not kept"
[[ ! -e whole/finetune.checkpoint ]] || fail "the checkpoint outlived the run"

"$finetune" llama --text text.txt --out busy --steps 2000000000 --save-every 0 --length 8 >/dev/null &
trap 'kill $! 2>/dev/null; rm -rf "$work"' EXIT
until [[ -e busy/finetune.checkpoint ]]; do kill -0 $! || fail "it ended without a checkpoint"; done
expect_refusal "in use by another run" llama --text text.txt --out busy
kill $!
wait $! || true
trap 'rm -rf "$work"' EXIT

mkdir notes && echo mine >notes/vocab.json
ln -s llama link
files() { find llama granite whole notes -type f -exec cksum {} + | sort; }
before=$(files)
expect_refusal "the model's own folder" llama --text text.txt --out link/
expect_refusal "is of another model" llama --text text.txt --out granite
expect_refusal "is of another model" granite --text text.txt --out llama
expect_refusal "notes/vocab.json' is of another model" llama --text text.txt --out notes
expect_refusal "holds a run with" llama --text text.txt --out whole
[[ $(files) == "$before" ]] || fail "a refused run changed a file"
mkdir adapter && echo '{}' >adapter/adapter_config.json
expect_refusal "adapter_config.json' is of another model" llama --text text.txt --out adapter
expect_refusal "cannot make the folder" llama --text text.txt --out text.txt

printf 'one two' >tiny.txt
printf 'caf\xe9' >latin1.txt
printf '\xff\xfeo\0n\0e\0' >utf16.txt
expect_refusal "'tiny.txt' is too short" llama --text tiny.txt --out new
expect_refusal "'latin1.txt'" llama --text latin1.txt --out new
expect_refusal "UTF-16" llama --text utf16.txt --out new
expect_refusal "cannot read 'none.txt'" llama --text none.txt --out new
expect_refusal "the model takes at most 4096" llama --text text.txt --out new --length 5000
expect_refusal "too little memory: this needs about" llama --text text.txt --out new --batch 2000000000 --device cpu
expect_refusal model-00002-of broken --text text.txt --out new
for bad in "--steps 0" "--lr 0" "--lr inf" "--lora -1" "--dtype f16" "--batch 1.5"; do
  expect_refusal "${bad% *}" llama --text text.txt --out new "${bad% *}" "${bad#* }"
done
[[ ! -e new ]] || fail "a refused run made its folder"

# The defaults fit themselves to a short text, which may lie in the folder.
mkdir new && head -n 3 text.txt >new/text.txt
expect_refusal "--length must be less" llama --text new/text.txt --out new --length 4000
results_of llama --text new/text.txt --out new >/dev/null
[[ -s new/text.txt && -s new/model.safetensors ]] || fail "the short text gave no model"
