"""linear_cross_entropy."""

from typing import Any

import torch
from torch import Tensor

from backreel._core._torch_kernels import padded_classes
from backreel.torch._operator import Context, Outputs, autocast, gradients_like, new, operator, wide_dtype


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, *, reduction: str = "mean") -> Tensor:
    """cross_entropy(linear(x, weight), targets) for x [n, width], without ever holding all the logits.

    A target of -100 is ignored. A "mean" or a "sum" forms its gradients now, so evaluate under no_grad.
    """
    x, weight = autocast(x, weight)
    forms = torch.is_grad_enabled() and reduction != "none"
    needs = [forms and x.requires_grad, forms and weight.requires_grad]
    loss: Tensor = _head(x, weight, targets, reduction, needs)
    return loss


def _save(
    ctx: Context, outputs: Outputs, x: Tensor, weight: Tensor, targets: Tensor, reduction: str, _: object
) -> None:
    ctx.save_for_backward(*outputs[1:], x, weight, targets)
    ctx.reduction = reduction


def _gradients(ctx: Context, dloss: Tensor) -> Outputs:
    return tuple(_head_backward(dloss, *ctx.saved_tensors, ctx.reduction, list(ctx.needs_input_grad[:2])))


_ARGUMENTS = "Tensor x, Tensor weight, Tensor targets, str reduction, bool[] needs"


@operator(
    f"linear_cross_entropy({_ARGUMENTS}) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    results=1,
    save=_save,
    backward=_gradients,
)
def _head(x: Tensor, weight: Tensor, _targets: Tensor, reduction: str, needs: list[bool]) -> Outputs:
    (rows, width), wide = x.shape, wide_dtype(x)
    if reduction == "none":
        return new(x, rows), None, None, None
    totals = new(x, 2, dtype=torch.float64) if reduction == "mean" and any(needs) else None
    dx = new(x, rows, width, dtype=wide) if needs[0] else None
    dweight = None
    if needs[1]:
        classes = padded_classes(int(weight.shape[0]), x.element_size() == 2, x.is_cuda)
        dweight = new(x, classes, width, dtype=wide)
    return new(x, dtype=wide), totals, dx, dweight


@operator(
    f"linear_cross_entropy_backward(Tensor dloss, Tensor? totals, Tensor? dx, Tensor? dweight, {_ARGUMENTS})"
    " -> (Tensor?, Tensor?)"
)
def _head_backward(*arguments: Any) -> Outputs:
    return gradients_like(arguments[-1], *arguments[4:6])
