"""Usage: compare_neighbours.py FOLDER NEIGHBOURS. Compares the program's lists with PyTorch's, in f64."""

import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

WORDS = ["king", "Paris", "the", "seven", "7", "running", "return", "New York", "backreel", "naïve", "日本"]
K = 50
EMBEDDINGS = ("model.embed_tokens.weight", "wte.weight", "transformer.wte.weight")


def main() -> None:
    folder, program = Path(sys.argv[1]), sys.argv[2]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    shards = map(load_file, folder.glob("*.safetensors"))
    table = next(shard[name] for shard in shards for name in EMBEDDINGS if name in shard)
    table = table[: tokenizer.get_vocab_size()].double()
    directions = torch.nn.functional.normalize(table)

    output = subprocess.check_output([program, folder, "-k", str(K), *WORDS]).decode().split("\n")
    for place, word in enumerate(WORDS):
        spellings = [tokenizer.encode(text, add_special_tokens=False).ids for text in (" " + word, word)]
        tokens = min(spellings, key=len)
        cosines = directions @ torch.nn.functional.normalize(table[tokens].mean(0), dim=0)
        cosines[tokens] = -torch.inf
        expected = cosines.sort(descending=True, stable=True)
        rows = [line.split()[:2] for line in output[place * (K + 1) + 1 :][:K]]
        if [int(token) for _, token in rows] != expected.indices[:K].tolist():
            sys.exit(f"the neighbours of '{word}' are not PyTorch's")
        if (torch.tensor([float(cosine) for cosine, _ in rows]) - expected.values[:K]).abs().max() > 6e-5:
            sys.exit(f"the cosines of '{word}' are not PyTorch's")
    print(f"neighbours: {K} for each of {len(WORDS)} words, all PyTorch's and in its order")


if __name__ == "__main__":
    main()
