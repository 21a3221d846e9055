#!/usr/bin/env python3
"""Compares the example's tokenizer with `tokenizers`: on 1 MB of mixed text, and on every code point."""

import argparse
import random
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

# fmt: off
FRAGMENTS = [
    "The quick brown fox isn't here, and they'll say we've DON'T or I'M. ", "it\u2019s 'quoted' ",
    "def f(x):\n    return x ** 2  # square\n", "for (int i = 0; i < n; ++i) {\r\n\tsum += a[i];\r\n}\r\n",
    '{"key": [1.5e-3, null]}', "https://example.org/a_b?c=%20#d ", "</div>", "<|", "|>",
    "3.14159 ", "1,000,000 ", "2024-02-29", "x86_64", "½ ² Ⅷ ٣٤٥ १२३ \uff11\uff12",
    "café naïve Ångström Straße ", "cafe\u0301 ", "Tiếng Việt ", "привет ", "λόγος ", "مرحبًا ", "नमस्ते ",
    "你好世界。", "机器学习", "日本語のテキスト", "한국어 ", "\U00020bb7\U00031350",
    "🙂", "👍🏽", "👩\u200d👩\u200d👧", "🇫🇷", "❤\ufe0f", "\U0001fae8",
    " ", "  ", "        ", "\t", "\n", "\n\n", "\r\n", "\r", " \n ", "\u00a0", "\u3000", "\u2028", "\x85",
    "\u180e", "\u200b", "\ufeff", "\ufffd", "\x00", "\x04", "\x1c", "\x7f",
]
# fmt: on
CHARACTERS = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]


def mixed_text(tokenizer: Tokenizer, size: int, seed: int) -> str:
    """At least `size` bytes: fragments and parts of them, numbers, and the tokenizer's own tokens."""
    rng = random.Random(seed)
    added = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
    makers = [
        lambda: rng.choice(FRAGMENTS),
        lambda: rng.choice(FRAGMENTS)[rng.randrange(4) : rng.randrange(12)],
        lambda: tokenizer.decode([rng.randrange(tokenizer.get_vocab_size())]),
        lambda: str(rng.randrange(10 ** rng.randrange(1, 12))),
        lambda: rng.choice(added or FRAGMENTS)[: rng.choice([None, None, -1])],
        lambda: rng.choice(CHARACTERS),
    ]
    pieces = []
    while size > 0:
        pieces.append(rng.choices(makers, weights=[10, 4, 10, 2, 1, 1])[0]())
        size -= len(pieces[-1].encode())
    return "".join(pieces)


def every_character() -> str:
    """Planes 4 to 13 are empty, and 15 and 16 private. What follows a character shows where a word ends."""
    used = (c for c in CHARACTERS if ord(c) < 0x40000 or 0xE0000 <= ord(c) < 0xE1000)
    return "".join(f"{c}'s  {c}\n" for c in used)


def require_equal(what: str, got: Sequence[object], expected: Sequence[object]) -> None:
    if got == expected:
        print(f"{what}: all {len(expected)} agree")
        return
    shorter = min(len(got), len(expected))
    at = next((i for i in range(shorter) if got[i] != expected[i]), shorter)
    near = slice(max(at - 5, 0), at + 5)
    sys.exit(f"{what}: they differ at {at}, with {got[near]!r} in place of {expected[near]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("print_tokens", type=Path, help="the program of that name")
    arguments = parser.parse_args()
    file = arguments.model / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(file))

    def run(mode: str, text: str) -> bytes:
        command = [arguments.print_tokens.resolve(), file, mode]
        return subprocess.run(command, input=text.encode(), stdout=subprocess.PIPE, check=True).stdout

    def compare_ids(name: str, text: str) -> list[int]:
        ids: list[int] = tokenizer.encode_batch_fast([text])[0].ids
        require_equal(f"ids of {name}", [int(line) for line in run("encode", text).split()], ids)
        return ids

    def compare_bytes(name: str, ids: list[int]) -> None:
        text = tokenizer.decode(ids, skip_special_tokens=False)
        require_equal(f"bytes of {name}", run("decode", " ".join(map(str, ids))), text.encode())

    ids = compare_ids("mixed text", mixed_text(tokenizer, 2**20, seed=0))
    compare_bytes("mixed text", ids)
    # Shuffled, they are often not UTF-8. The last few have no token.
    ids += range(tokenizer.get_vocab_size() + 8)
    random.Random(0).shuffle(ids)
    compare_bytes("shuffled ids", ids)
    compare_ids("every character", every_character())


if __name__ == "__main__":
    main()
