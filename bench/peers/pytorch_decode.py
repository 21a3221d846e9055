"""Compiled decoding of one sequence for the model of pytorch_published.py, by gpt-fast's method."""

from functools import partial

import torch
from torch import Tensor

from pytorch_published import Config, Model, Weights, dense_mlp, linear, norm, project, swiglu


def dot(a: Tensor, b: Tensor) -> Tensor:
    """As a reduction, which Inductor fuses with the indexing of an expert. A GEMM would need a copy."""
    return (a.float() * b.float()).sum(-1)


def attend_to_cache(q: Tensor, keys: Tensor, values: Tensor, position: Tensor, scale: float) -> Tensor:
    """keys is [groups, capacity, head width], and values has its last two axes the other way round."""
    groups, capacity, width = keys.shape
    scores = dot(q.view(groups, -1, 1, width), keys.unsqueeze(1)) * scale
    is_seen = torch.arange(capacity, device=q.device) <= position
    chances = torch.where(is_seen, scores, -torch.inf).softmax(-1)
    return dot(chances.unsqueeze(2), values.unsqueeze(1)).view(1, -1).to(q.dtype)


def chosen_experts(x: Tensor, weights: Weights, choices: int) -> Tensor:
    # Inductor generates a short sort itself, where topk would call a slower kernel.
    scores, order = dot(weights["router"], x).sort(descending=True)
    chosen = order[:choices]
    hidden = swiglu(dot(weights["experts_gate_up"][chosen], x)) * scores[:choices].softmax(0).unsqueeze(1)
    return dot(weights["experts_down"][chosen], hidden.unsqueeze(1))


def add_up(x: Tensor, pending: Tensor, config: Config) -> Tensor:
    return (x + config.residual_multiplier * pending.sum(0)).to(x.dtype)


def layer(
    x: Tensor,
    pending: Tensor,
    weights: Weights,
    cache: tuple[Tensor, Tensor],
    position: Tensor,
    rope: Tensor,
    config: Config,
) -> tuple[Tensor, Tensor]:
    """It leaves its experts' outputs pending, so that their sum is fused with the next layer's norm."""
    x = add_up(x, pending, config)
    q, k, v = project(x, weights, rope[:, position], config)
    keys, values = cache
    keys[:, position] = k.transpose(0, 1)
    values[:, :, position] = v.permute(1, 2, 0)
    attended = attend_to_cache(q, keys, values, position, config.attention_scale)
    x = x + config.residual_multiplier * linear(attended, weights, "out")
    normed = norm(x, weights["mlp_gain"], config)
    if "router" in weights:
        return x, chosen_experts(normed, weights, config.choices)
    return x, dense_mlp(normed, weights).float()


def logits_of(x: Tensor, pending: Tensor, gain: Tensor, head: Tensor, config: Config) -> Tensor:
    return dot(head[: config.classes], norm(add_up(x, pending, config), gain, config)) / config.logits_scaling


class Decoder:
    """Goes round the `tokens` that follow a prompt, whose keys and values are [groups, length, head width].

    The position stays on the device, so that one graph serves every token.
    """

    def __init__(self, model: Model, tokens: Tensor, prompt: list[tuple[Tensor, Tensor]]) -> None:
        self._model, self._tokens, self._start = model, tokens, prompt[0][0].size(1)
        room = (0, 0, 0, tokens.size(0) - self._start)
        pad = partial(torch.nn.functional.pad, pad=room)
        self._caches = [(pad(keys).contiguous(), pad(values).mT.contiguous()) for keys, values in prompt]
        self._position = torch.tensor([self._start], device=tokens.device)
        self._nothing = torch.zeros(model.config.choices, model.head.size(1), device=tokens.device)
        self._layer = model.compiled(layer)
        self._first = model.compiled(self._embed)
        self._last = model.compiled(self._choose)

    def decode(self) -> tuple[Tensor, Tensor]:
        """The greedy choice, and the logits."""
        model = self._model
        with torch.no_grad():
            x, pending = self._first(), self._nothing
            for weights, cache in zip(model.layers, self._caches, strict=True):
                x, pending = self._layer(x, pending, weights, cache, self._position, model.rope, model.config)
            return self._last(x, pending)

    def _embed(self) -> Tensor:
        return self._model.embed(self._tokens[self._position])

    def _choose(self, x: Tensor, pending: Tensor) -> tuple[Tensor, Tensor]:
        model, following = self._model, self._position + 1
        self._position.copy_(torch.where(following < self._tokens.size(0), following, self._start))
        logits = logits_of(x, pending, model.ends["gain"], model.head, model.config)
        return logits.argmax(), logits
