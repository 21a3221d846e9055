#!/usr/bin/env python3
"""Writes tokenizers/: a tiny tokenizer.json of each kind, with the answers that `tokenizers` gives."""

import json
import random
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

FOLDER = Path(__file__).parent / "tokenizers"
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEXTS = [
    "",
    "the cat isn't there, and they'll say WE'LL",
    "aaaaaaa aaaa  zebra   ",
    "if (x) {\r\n\treturn  1234567;\r\n}\r\n\r\n",
    "½² ٣٤ x86",
    "café cafe\u0301 你好。🙂",
    # NUL, and a byte that SmolLM2 lacks.
    "a\x00a !\x04! \ufeffa",
    # U+180E is a space to PCRE2 alone.
    "a  \u180e! \u00a0a \x85a \x1c!",
    # A letter of Unicode 15, and digits of 16 and of 17.
    "a\U00031350's  \U00010d40's  \U00011de0's",
    "<s>a</s><s><s>! <s <s>x </s",
    "a \u3000<left> b <right>\u00a0\n c<right> <left>a<s>x",
]


def trained() -> Tokenizer:
    """It learns from whole texts, so its merges cross the ends of words, and a wrong end gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = [letter for letter in ByteLevel.alphabet() if letter != chr(0x100 + 4)]
    trainer = trainers.BpeTrainer(
        initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], max_token_length=4
    )
    texts = [text.replace("\x04", "") for text in TEXTS[:-2]]
    # Pairs of characters make a merge across every end.
    tokenizer.train_from_iterator(
        texts + [text[i : i + 2] for text in texts for i in range(len(text))], trainer
    )
    return tokenizer


def smollm2() -> dict[str, Any]:
    tokenizer = trained()
    tokenizer.pre_tokenizer = Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)])
    file = json.loads(tokenizer.to_str())
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    return file


def granite() -> dict[str, Any]:
    tokenizer = trained()
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_special_tokens(["<left>", "<right>"])
    return json.loads(tokenizer.to_str())


def llama3() -> dict[str, Any]:
    tokenizer = trained()
    byte_level = ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = Sequence([Split(Regex(LLAMA3_WORDS), "isolated"), byte_level])
    template = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    file = json.loads(tokenizer.to_str())
    file["model"]["ignore_merges"] = True
    # No merge leads to it.
    file["model"]["vocab"]["Ġzebra"] = len(file["model"]["vocab"])
    return file


def other_settings() -> dict[str, Any]:
    tokenizer = trained()
    no_commas = Split(Regex("[^,]+"), "removed", invert=True)
    tokenizer.pre_tokenizer = Sequence(
        [no_commas, Digits(individual_digits=False), ByteLevel(add_prefix_space=True)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.add_special_tokens(
        [AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True), "<s>x"]
    )
    # The first is normalized, so <s> is found before it.
    tokenizer.add_tokens(["a<s", "你好", "café"])
    return json.loads(tokenizer.to_str())


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    rng = random.Random(0)
    answers = []
    for make in (smollm2, granite, llama3, other_settings):
        file = json.dumps(make(), ensure_ascii=False, separators=(",", ":"))
        (FOLDER / f"{make.__name__}.json").write_text(file + "\n", encoding="utf-8")
        tokenizer = Tokenizer.from_str(file)
        cases = [{"text": text, "ids": tokenizer.encode(text).ids} for text in TEXTS]
        cases.append({"ids": rng.choices(range(tokenizer.get_vocab_size() + 8), k=60)})
        for case in cases:
            decoded = tokenizer.decode(case["ids"], skip_special_tokens=False)
            answers.append(
                json.dumps({"kind": make.__name__, **case, "decoded": decoded}, separators=(",", ":"))
            )
    (FOLDER / "answers.json").write_text('{"cases": [\n' + ",\n".join(answers) + "\n]}\n")


if __name__ == "__main__":
    main()
