#!/usr/bin/env python3
"""Compares the example with transformers on a published model, in f32: logits, greedy tokens, the losses of
fine-tuning, and the folder that `finetune` saves. One copy of the model is in memory at a time."""

import argparse
import gc
import subprocess
import sys
import tempfile
from pathlib import Path

import answers
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

TOLERANCE = 1e-3
TEXT = Path(__file__).parents[3] / "LICENSE"  # A text that does not change.
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village by the sea,",
    "1, 1, 2, 3, 5, 8, 13,",
    "Le café était fermé, alors",
    "机器学习是",
    "Q: Why is the sky blue? 🙂\r\nA:",
    "<|im_start|>user\nName three rivers.<|im_end|>\n<|im_start|>assistant\n",
    "A",
    TEXT.read_text()[:-200],
]


def require(holds: bool, claim: str) -> None:
    print(("ok: " if holds else "FAILED: ") + claim, flush=True)
    if not holds:
        sys.exit(1)


class Comparison:
    def __init__(self, arguments: argparse.Namespace, work: Path) -> None:
        self.arguments, self.work = arguments, work
        self.model: Path = arguments.model
        self.tokenizer = AutoTokenizer.from_pretrained(self.model)

    def run(self, program: Path, *flags: object) -> bytes:
        gc.collect()
        command = [program.resolve(), *map(str, flags)]
        return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout

    def compare(self, what: str, folder: Path, questions: answers.Tensors, expected: answers.Tensors) -> None:
        save_file(questions, self.work / "questions")
        self.run(self.arguments.write_answers, folder, self.work / "questions", self.work / "answers")
        actual = load_file(self.work / "answers")
        for kind in sorted({name.split("/")[0] for name in expected}):
            errors = [
                (actual[name] - expected[name]).abs().max() for name in expected if name.startswith(kind)
            ]
            error = torch.stack(errors).max().item()
            require(error <= TOLERANCE, f"{what}: {kind} differ by at most {error:.2g}")

    def questions_for(self, prompts: list[str], tokens: int) -> answers.Tensors:
        questions = {
            f"prompt/{i}": torch.tensor(self.tokenizer.encode(text)) for i, text in enumerate(prompts)
        }
        return questions | {"tokens": torch.tensor(tokens), "stride": torch.tensor(1)}

    def generation(self) -> None:
        questions = self.questions_for(PROMPTS, 50)
        expected = answers.generation_answers(answers.load(self.model), questions)
        self.compare("50 tokens on ten prompts", self.model, questions, expected)
        for index in (1, 7):
            tokens = [*expected[f"greedy/{index}"].tolist(), self.tokenizer.eos_token_id]
            text = self.tokenizer.decode(tokens[: tokens.index(self.tokenizer.eos_token_id)])
            flags = ["--prompt", PROMPTS[index], "--tokens", 50, "--dtype", "f32"]
            printed = self.run(self.arguments.generate, self.model, *flags)
            require(printed == text.encode(), f"generate prints transformers' text for prompt {index}")

    def training(self) -> None:
        rank = self.arguments.lora
        tokens = torch.tensor(self.tokenizer.encode(TEXT.read_text()))
        starts = torch.randint(len(tokens) - 24, (20, 2, 1))
        lr = torch.tensor(5e-4 if rank else 5e-5, dtype=torch.float64)
        questions = {"windows": tokens[starts + torch.arange(25)], "lr": lr}
        model = answers.load(self.model)
        questions |= answers.random_adapters(model, rank) if rank else {}
        # Not the logits afterwards: rounding decides a few of a router's near ties, and later steps differ.
        expected = {"losses": answers.training_answers(model, questions)["losses"]}
        del model
        self.compare("twenty steps", self.model, questions, expected)

    def saving(self) -> None:
        out = self.work / "tuned"
        flags = ["--text", TEXT, "--out", out, "--steps", 3, "--batch", 1, "--length", 64]
        print(self.run(self.arguments.finetune, self.model, *flags, "--lora", self.arguments.lora).decode())
        tokenizer = AutoTokenizer.from_pretrained(out)
        require(tokenizer.chat_template == self.tokenizer.chat_template, "the chat template is kept")
        require(tokenizer.encode(PROMPTS[-1]) == self.tokenizer.encode(PROMPTS[-1]), "the tokenizer is kept")
        questions = self.questions_for(PROMPTS[:2], 5)
        tuned = answers.generation_answers(answers.load(out, "auto"), questions)
        self.compare("the saved folder", out, questions, tuned)
        before = answers.generation_answers(answers.load(self.model), questions)
        change = (tuned["logits/0"][0] - before["logits/0"][0]).abs().max().item()
        require(change > 10 * TOLERANCE, f"fine-tuning moved the logits by {change:.2g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="its folder")
    for program in ("write_answers", "generate", "finetune"):
        parser.add_argument(program, type=Path, help="the program of that name")
    parser.add_argument("--lora", type=int, default=0, help="the rank to fine-tune with")
    parts = ["generation", "training", "saving"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    # Beside the programs, since the system's temporary folder may be held in memory.
    with tempfile.TemporaryDirectory(dir=arguments.write_answers.parent) as work:
        for part in arguments.only:
            getattr(Comparison(arguments, Path(work)), part)()


if __name__ == "__main__":
    main()
