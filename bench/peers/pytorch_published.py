"""Llama and Granite written out for torch.compile, with the weights of a model from transformers."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from pytorch_layers import attend
from pytorch_loss import padded
from pytorch_model import TakeRows, gmm, sort_by_expert

Weights = dict[str, Tensor]
Result = TypeVar("Result")


class Config(NamedTuple):
    classes: int
    heads: int
    groups: int
    choices: int
    eps: float
    pad_token: int | None
    attention_scale: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_scaling: float


def weights_of_layer(layer: torch.nn.Module) -> Weights:
    """Projections of one input are stacked, so that one GEMM serves them all."""
    stored = layer.state_dict()
    sources = {
        "attention_gain": ["input_layernorm.weight"],
        "mlp_gain": ["post_attention_layernorm.weight"],
        "router": ["block_sparse_moe.router.weight"],
        "experts_gate_up": ["block_sparse_moe.experts.gate_up_proj"],
        "experts_down": ["block_sparse_moe.experts.down_proj"],
    }
    for name, projections in {
        "qkv": ["self_attn.q", "self_attn.k", "self_attn.v"],
        "out": ["self_attn.o"],
        "gate_up": ["mlp.gate", "mlp.up"],
        "down": ["mlp.down"],
    }.items():
        sources[name] = [f"{projection}_proj.weight" for projection in projections]
        sources[f"{name}_bias"] = [f"{projection}_proj.bias" for projection in projections]
    weights = {
        name: torch.cat([stored.pop(part) for part in parts])
        for name, parts in sources.items()
        if parts[0] in stored
    }
    if stored:
        raise ValueError(f"this release of transformers has unknown weights: {', '.join(stored)}")
    return weights


class Model:
    """A copy of `source`, for sequences of up to `length` tokens."""

    def __init__(self, source: transformers.PreTrainedModel, length: int) -> None:
        given, body = source.config, source.model
        self.config = Config(
            classes=given.vocab_size,
            heads=given.num_attention_heads,
            groups=given.num_key_value_heads,
            choices=getattr(given, "num_experts_per_tok", 1),
            eps=given.rms_norm_eps,
            pad_token=body.embed_tokens.padding_idx,
            attention_scale=body.layers[0].self_attn.scaling,
            embedding_multiplier=getattr(given, "embedding_multiplier", 1.0),
            residual_multiplier=getattr(given, "residual_multiplier", 1.0),
            logits_scaling=getattr(given, "logits_scaling", 1.0),
        )
        self.layers = [weights_of_layer(layer) for layer in body.layers]
        self.ends = {"embedding": padded(body.embed_tokens.weight), "gain": body.norm.weight.detach().clone()}
        if not given.tie_word_embeddings:
            self.ends["head"] = padded(source.lm_head.weight)
        self.head = self.ends.get("head", self.ends["embedding"])
        positions = torch.arange(length, device=self.head.device).unsqueeze(0)
        cos, sin = body.rotary_emb(self.ends["gain"].float(), positions)
        half = cos.size(-1) // 2
        # [2, length, 1, head width], with the sign that each feature gives to its partner.
        self.rope = torch.stack([cos[0], torch.cat([-sin[0, :, :half], sin[0, :, half:]], 1)]).unsqueeze(2)

    def embed(self, tokens: Tensor) -> Tensor:
        rows = functional.embedding(tokens, self.ends["embedding"], self.config.pad_token)
        return rows * self.config.embedding_multiplier

    def compiled(self, function: Callable[..., Result]) -> Callable[..., Result]:
        options = {
            # This also turns each product with one row into a reduction, which can be fused.
            "coordinate_descent_tuning": True,
            "assert_indirect_indexing": False,
            # So that a sum over a token's experts needs no kernel of its own.
            "unroll_reductions_threshold": max(8, self.config.choices + 1),
        }
        result: Callable[..., Result] = torch.compile(
            function, fullgraph=True, dynamic=False, options=options
        )
        return result


def norm(x: Tensor, gain: Tensor, config: Config) -> Tensor:
    return functional.rms_norm(x, (x.size(-1),), gain, config.eps)


def linear(x: Tensor, weights: Weights, name: str) -> Tensor:
    return functional.linear(x, weights[name], weights.get(f"{name}_bias"))


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate) * up


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    partners = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return (x * rope[0] + partners * rope[1]).to(x.dtype)


def project(x: Tensor, weights: Weights, rope: Tensor, config: Config) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, each with its heads and their features as the last two axes."""
    qkv = linear(norm(x, weights["attention_gain"], config), weights, "qkv")
    q, k, v = qkv.unflatten(-1, (-1, rope.size(-1))).split([config.heads, config.groups, config.groups], -2)
    return rotate(q, rope), rotate(k, rope), v.contiguous()


def experts(x: Tensor, weights: Weights, choices: int) -> Tensor:
    scores, chosen = linear(x, weights, "router").topk(choices, sorted=False)
    slot_of_row, row_of_slot, ends = sort_by_expert(chosen, weights["router"].size(0))
    rows = TakeRows.apply(x, slot_of_row // choices, row_of_slot)
    # Weighing the hidden rows, not the outputs, spares backward from keeping those.
    shares = TakeRows.apply(scores.softmax(-1).view(-1, 1), slot_of_row, row_of_slot)
    hidden = swiglu(gmm(rows, weights["experts_gate_up"].mT, ends)) * shares
    outputs = TakeRows.apply(gmm(hidden, weights["experts_down"].mT, ends), row_of_slot, slot_of_row)
    return outputs.view(x.size(0), choices, -1).sum(1)


def dense_mlp(x: Tensor, weights: Weights) -> Tensor:
    return linear(swiglu(linear(x, weights, "gate_up")), weights, "down")


def layer(x: Tensor, weights: Weights, rope: Tensor, config: Config) -> Tensor:
    """On whole sequences, [batch, length, width]."""
    attended = attend(*project(x, weights, rope, config), causal=True, scale=config.attention_scale)
    x = x + config.residual_multiplier * linear(attended.flatten(2), weights, "out")
    tokens = norm(x, weights["mlp_gain"], config).flatten(0, 1)
    y = experts(tokens, weights, config.choices) if "router" in weights else dense_mlp(tokens, weights)
    return x + config.residual_multiplier * y.view_as(x)
