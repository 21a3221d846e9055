#!/usr/bin/env python3
"""Compares transformers' Granite with and without backreel.torch.moe: its logits, then a step's time."""

import argparse
import statistics
import time
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import backreel.torch as bt

# Those of Granite 3.1 1B-A400M.
CONFIG: dict[str, Any] = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": True,
    "attention_multiplier": 1 / 64,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
}
KINDS = ("eager", "grouped_mm", "backreel")
TURNS = 5


def experts_forward(experts: torch.nn.Module, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return bt.moe(
        x, chosen, weights, experts.get_parameter("gate_up_proj"), experts.get_parameter("down_proj")
    )


def compare_logits(model: transformers.PreTrainedModel, tokens: Tensor) -> None:
    def logits(kind: str) -> Tensor:
        model.set_experts_implementation(kind)
        with torch.no_grad():
            found: Tensor = model(tokens, use_cache=False).logits
        return found.float()

    expected = logits("eager")
    for dtype in (torch.float32, torch.bfloat16):
        torch.nn.Module.to(model, dtype)
        for kind in KINDS[dtype == torch.float32 :]:
            actual = logits(kind)
            ratio, most = (actual - expected).norm() / expected.norm(), (actual - expected).abs().max()
            agree = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
            print(f"{dtype!s:16}{kind:12} error ratio {ratio:.1e}, most {most:.1e}, same token {agree:.1%}")


def time_steps(model: transformers.PreTrainedModel, tokens: Tensor) -> None:
    # The weights hardly move, so every step has the same routing.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-12, fused=True)
    seconds: dict[str, list[float]] = {kind: [] for kind in KINDS}
    peaks = {}
    for kind in KINDS * (TURNS + 1):
        model.set_experts_implementation(kind)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds[kind].append(time.perf_counter() - start)
        peaks[kind] = torch.cuda.max_memory_allocated() / 2**30
    for kind in KINDS:
        print(f"{kind:12}{1e3 * statistics.median(seconds[kind][1:]):8.1f} ms a step{peaks[kind]:8.1f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", help="a folder or a Hugging Face name; by default, random weights"
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda", help="the CPU only compares logits"
    )
    arguments = parser.parse_args()
    ALL_EXPERTS_FUNCTIONS.register("backreel", experts_forward)
    torch.manual_seed(0)
    with torch.device(arguments.device):
        if arguments.model:
            model = transformers.GraniteMoeForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        else:
            model = transformers.GraniteMoeForCausalLM(transformers.GraniteMoeConfig(**CONFIG))
        tokens = torch.randint(model.config.vocab_size, (8, 2048))
    compare_logits(model, tokens[:1, :256])
    if arguments.device == "cuda":
        time_steps(model, tokens)


if __name__ == "__main__":
    main()
