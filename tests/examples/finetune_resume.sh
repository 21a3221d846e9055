#!/usr/bin/env bash
# Usage: finetune_resume.sh FINETUNE
# A killed run in bf16 resumes to the same bytes. It runs on the GPU if there is one, with sizes that take
# the Hopper kernels of attention and moe through several tiles.
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck source=tests/examples/finetune_support.sh
source "$here/finetune_support.sh"

# The sample Granite, with heads of width 64.
mkdir wide
cp "$here"/published/granite/tokenizer.json wide
sed -E 's/("hidden_size":) 16/\1 256/; s/("intermediate_size":) 8/\1 64/; s/("num_hidden_layers":) 2/\1 1/' \
  "$here"/published/granite/config.json >wide/config.json

# Takes a name and a shape. Each letter stands for a byte, and any two of those make a small bf16.
header=''
add_weight() {
  local start bytes=$((2 * ${2//,/*}))
  start=$(wc -c <data)
  header+=",\"model.$1.weight\":{\"dtype\":\"BF16\",\"shape\":[$2],\"data_offsets\":[$start,$((start + bytes))]}"
  awk -v seed="$start" -v count="$bytes" -v letters="$([[ $1 == *norm ]] && echo g || echo abcdef)" \
    'BEGIN { srand(seed); while (count--) printf "%s", substr(letters, 1 + int(rand() * length(letters)), 1) }' |
    LC_ALL=C tr abcdefg '\073\074\075\273\274\275\077' >>data
}
touch data
add_weight embed_tokens 403,256
for name in norm layers.0.{input,post_attention}_layernorm; do add_weight "$name" 256; done
for name in q o; do add_weight layers.0.self_attn.${name}_proj 256,256; done
for name in k v; do add_weight layers.0.self_attn.${name}_proj 128,256; done
add_weight layers.0.block_sparse_moe.router.layer 5,256
add_weight layers.0.block_sparse_moe.input_linear 5,128,256
add_weight layers.0.block_sparse_moe.output_linear 5,256,64
{ printf '\0\20\0\0\0\0\0\0%-4096s' "{${header#,}}" && cat data; } >wide/model.safetensors

for line in $(seq 300); do echo "The quick brown fox $line jumps over the lazy dog."; done >text.txt
flags=(wide --text text.txt --dtype bf16 --length 700 --lr 0.001)
# A GPU needs more steps, or its run could end before the kill.
if [[ $(results_of "${flags[@]}" --batch 1 --steps 1 --out first) == *" on cuda"* ]]; then
  flags+=(--batch 4 --steps 300)
else
  flags+=(--batch 1 --steps 20)
fi

results_of "${flags[@]}" --out whole >/dev/null
awk '/^held-out/ { last = $3; if (!count++) first = $3 } END { exit !(last < first - 1) }' out ||
  fail "the held-out loss did not fall"
interrupt KILL "${flags[@]}"
interrupt KILL "${flags[@]}"
results_of "${flags[@]}" --out stopped >/dev/null
[[ $(cat out) == *"resuming after step"*$'\nstep '* ]] || fail "it did not resume in the middle"
diff -r whole stopped || fail "a resumed run ended with other files"
