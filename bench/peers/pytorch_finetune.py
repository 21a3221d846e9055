"""A compiled fine-tuning step for the model of pytorch_published.py."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytorch_loss import chunked_loss
from pytorch_published import Model, Weights, layer, norm

BETAS, EPS, DECAY = (0.9, 0.999), 1e-8, 0.1
ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


class Slot(NamedTuple):
    """A weight, and AdamW's state for it."""

    weight: Tensor
    master: Tensor | None
    mean: Tensor
    square: Tensor


def adamw(slots: list[Slot], grads: list[Tensor], clip: Tensor, unbias: Tensor, rate: Tensor) -> None:
    """Compiled, it clips, updates and rounds in one pass. torch.optim's fused AdamW has no master weights."""
    for (weight, master, mean, square), raw in zip(slots, grads, strict=True):
        grad = raw.float() * clip
        new_mean = BETAS[0] * mean.float() + (1 - BETAS[0]) * grad
        new_square = BETAS[1] * square.float() + (1 - BETAS[1]) * grad * grad
        change = (new_mean * unbias[0]) / ((new_square * unbias[1]).sqrt() + EPS)
        old = weight.float() if master is None else master
        new = old - rate * (change + DECAY * old if weight.dim() > 1 else change)
        mean.copy_(new_mean)
        square.copy_(new_square)
        weight.copy_(new)
        if master is not None:
            master.copy_(new)


class Trainer:
    """Each layer runs the same compiled code, so compiling takes as long for any number of them."""

    def __init__(self, model: Model, rate: float, *, has_masters: bool) -> None:
        self._model = model

        def slots_of(weights: Weights) -> list[Slot]:
            dtype = torch.float32 if has_masters else model.head.dtype
            return [
                Slot(
                    weight.requires_grad_(),
                    weight.detach().to(dtype, copy=True) if has_masters else None,
                    torch.zeros_like(weight, dtype=dtype),
                    torch.zeros_like(weight, dtype=dtype),
                )
                for weight in weights.values()
            ]

        self._groups = [slots_of(weights) for weights in [*model.layers, model.ends]]
        self._rate, self._betas, self._steps = (
            torch.tensor(value, device=model.head.device) for value in (rate, BETAS, 0.0)
        )
        self._layer, self._adamw = model.compiled(layer), model.compiled(adamw)

    def step(self, windows: Tensor) -> Tensor:
        loss = self.backward(windows[:, :-1], windows[:, 1:].flatten())
        self.update()
        return loss

    def backward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        model = self._model
        x = model.embed(tokens)
        with sdpa_kernel(ATTENTION, set_priority=True):
            for weights in model.layers:
                x = self._layer(x, weights, model.rope, model.config)
        x = norm(x, model.ends["gain"], model.config).flatten(0, 1)
        loss, dx, model.head.grad = chunked_loss(
            x, model.head, targets, model.config.classes, model.config.logits_scaling
        )
        x.backward(dx)
        return loss

    def update(self) -> None:
        with torch.no_grad():
            grads = [slot.weight.grad for slots in self._groups for slot in slots]
            total = torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float32)).norm()
            clip = (1 / (total + 1e-6)).clamp(max=1)
            unbias = 1 / (1 - self._betas ** self._steps.add_(1))
            for slots in self._groups:
                self._adamw(slots, [slot.weight.grad for slot in slots], clip, unbias, self._rate)
                for slot in slots:
                    slot.weight.grad = None
