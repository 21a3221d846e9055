#!/usr/bin/env python3
"""Checks that the benchmark's own PyTorch model computes what transformers does. It needs both."""

import copy
import sys
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench" / "peers"))

import pytorch_finetune
import pytorch_loss
from pytorch_decode import Decoder
from pytorch_published import Model
from pytorch_transformers import FOLLOWING_TOKENS, GRANITE, SMOLLM, Generation

LENGTH, RATE = 12, 0.01
SIZES = {
    "vocab_size": 37,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
SETTINGS = [
    GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    SMOLLM | {"attention_bias": True, "mlp_bias": True, "head_dim": 16, "tie_word_embeddings": False},
]


def new_source(settings: dict[str, object]) -> transformers.PreTrainedModel:
    config = transformers.AutoConfig.for_model(**SIZES, **settings)
    source = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for weight in source.parameters():
        if weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
    return source


def weights_of(model: Model) -> list[torch.Tensor]:
    return [weight for weights in [*model.layers, model.ends] for weight in weights.values()]


def check_training(source: transformers.PreTrainedModel, *, has_masters: bool) -> None:
    model = Model(source, LENGTH)
    trainer = pytorch_finetune.Trainer(model, RATE, has_masters=has_masters)
    groups = [
        {"params": [weight], "weight_decay": 0.1 * (weight.dim() > 1)} for weight in source.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE, eps=pytorch_finetune.EPS)
    for _ in range(3):
        windows = torch.randint(source.config.vocab_size, (3, LENGTH + 1))
        tokens, targets = windows[:, :-1], windows[:, 1:].flatten()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(source(tokens).logits.flatten(0, 1), targets)
        loss.backward()
        torch.testing.assert_close(trainer.backward(tokens, targets), loss, atol=1e-4, rtol=0)

        # A model whose weights are the gradients has them in the same layout.
        holder = copy.deepcopy(source)
        for weight, original in zip(holder.parameters(), source.parameters(), strict=True):
            weight.data = original.grad
        grads = [weight.grad for weight in weights_of(model)]
        torch.testing.assert_close(grads, weights_of(Model(holder, LENGTH)), atol=1e-4, rtol=1e-3)

        trainer.update()
        torch.nn.utils.clip_grad_norm_(source.parameters(), 1)
        optimizer.step()
        torch.testing.assert_close(
            weights_of(model), weights_of(Model(source, LENGTH)), atol=RATE / 500, rtol=0
        )


def check_decoding(source: transformers.PreTrainedModel) -> None:
    tokens = torch.randint(source.config.vocab_size, (1, LENGTH + FOLLOWING_TOKENS))
    decoder = Decoder(Model(source, tokens.size(1)), tokens[0], Generation(source, tokens).prompt_cache())
    expected = source(tokens).logits[0, LENGTH:]
    for logits in [*expected, *expected[:2]]:
        torch.testing.assert_close(decoder.decode(), (logits.argmax(), logits), atol=1e-4, rtol=1e-4)


def main() -> None:
    torch.manual_seed(0)
    pytorch_loss.CHUNK = 18
    # With a tiny one, AdamW would magnify the rounding of small gradients, and hide the clipping.
    pytorch_finetune.EPS = 1e-2
    # The grouped GEMM compiles only in bf16, whose roundings would hide mistakes.
    torch.compiler.set_stance("force_eager")
    for settings in SETTINGS:
        source = new_source(settings)
        check_decoding(source)
        for has_masters in (True, False):
            check_training(source, has_masters=has_masters)
        print(settings["model_type"], "has the logits, losses, gradients and updates of transformers")


if __name__ == "__main__":
    main()
