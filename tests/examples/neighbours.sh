#!/usr/bin/env bash
# Usage: neighbours.sh NEIGHBOURS
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck source=tests/examples/trainer_support.sh
source "$here/trainer_support.sh"
cp -r "$here"/published/{llama,granite} .

# published/compare_neighbours.py compares such lists with PyTorch's. Llama's tokenizer would add a BOS.
diff - <(results_of llama the fox -k 3 && results_of granite fox -k 2) <<'END' || fail "the neighbours have changed"
"the"
   0.7785     117  "\xb7"
   0.6282     266  "t "
   0.6231     192  "\x02"
the mean of "f" "o" "x"
   0.7218     183  "\xf9"
   0.6316     360  "x8"
   0.5793     222  "\x7f"
the mean of "f" "o" "x"
   0.6190     360  "x8"
   0.6027     220  "\x1f"
END

# All other tokens, and none of the rows that pad the embedding to 403.
results_of llama the -k 2000000000 >/dev/null
[[ $(wc -l <out) == 400 ]] || fail "it did not list each other token once"
iconv -f UTF-8 -t UTF-8 out >/dev/null || fail "it printed part of a character"
! grep -q '[[:cntrl:]]' out || fail "it printed a control character"

# Names in the header keep their length.
variant() { cp -r granite "$1" && LC_ALL=C sed -i "1s/$2/$3/" "$1/model.safetensors"; }
variant gpt2 '"model.embed_tokens.weight"' '"transformer.wte.weight"   '
[[ $(results_of gpt2 fox) == "$(results_of granite fox)" ]] || fail "GPT-2's name gave other neighbours"
variant other embed_tokens other_tokens
expect_refusal "have no embedding named model.embed_tokens.weight" other fox
variant flat '\[403,16\]' '[6448]  '
expect_refusal "[6448], which is no matrix" flat fox
variant short '\[403,16\]' '[16,403]'
expect_refusal "but the embedding has 16 rows" short fox

expect_refusal 'the word "" has no token' llama fox ""
expect_refusal UTF-8 llama $'caf\xe9'
expect_refusal WORD llama
expect_refusal -k llama fox -k 0
expect_refusal "'nowhere' is not a folder" nowhere fox
mv granite/{model.safetensors,pytorch_model.bin}
expect_refusal "'granite' has neither model.safetensors nor" granite fox
rm llama/tokenizer.json
expect_refusal tokenizer.json llama fox
