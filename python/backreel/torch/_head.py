"""linear_cross_entropy."""

from typing import Any

import torch
from torch import Tensor

from backreel._core.torch_kernels import padded_classes
from backreel.torch._operator import Context, Outputs, gradients_like, operator, wide_dtype


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, *, reduction: str = "mean") -> Tensor:
    """cross_entropy(linear(x, weight), targets) for x [n, width], without ever holding all the logits.

    A target of -100 is ignored. A "mean" or a "sum" forms its gradients now, so evaluate under torch.no_grad().
    """
    forms = torch.is_grad_enabled() and reduction != "none"
    needs = [forms and x.requires_grad, forms and weight.requires_grad]
    loss: Tensor = _head(x, weight, targets, reduction, needs)[0]
    return loss


def _save(
    ctx: Context, outputs: Outputs, x: Tensor, weight: Tensor, targets: Tensor, reduction: str, _: object
) -> None:
    ctx.mark_non_differentiable(*[kept for kept in outputs[1:] if kept is not None])
    ctx.save_for_backward(*outputs[1:], x, weight, targets)
    ctx.reduction = reduction


def _gradients(ctx: Context, dloss: Tensor, *_of_kept: Tensor | None) -> Outputs:
    return tuple(_head_backward(dloss, *ctx.saved_tensors, ctx.reduction, list(ctx.needs_input_grad[:2])))


_ARGUMENTS = "Tensor x, Tensor weight, Tensor targets, str reduction, bool[] needs"


@operator(
    f"linear_cross_entropy({_ARGUMENTS}) -> (Tensor, Tensor?, Tensor?, Tensor?)",
    save=_save,
    backward=_gradients,
)
def _head(x: Tensor, weight: Tensor, _targets: Tensor, reduction: str, needs: list[bool]) -> Outputs:
    if reduction == "none":
        return x.new_empty(size=x.shape[:1]), None, None, None
    wide = wide_dtype(x)
    count = x.new_empty(size=(), dtype=torch.float64) if reduction == "mean" and any(needs) else None
    dx = torch.empty_like(x, dtype=wide, memory_format=torch.contiguous_format) if needs[0] else None
    dweight = None
    if needs[1] and weight.dim() == 2:
        classes, width = weight.shape
        dweight = x.new_empty(
            size=(padded_classes(int(classes), x.element_size() == 2, x.is_cuda), width), dtype=wide
        )
    return x.new_empty(size=(), dtype=wide), count, dx, dweight


@operator(
    f"linear_cross_entropy_backward(Tensor dloss, Tensor? count, Tensor? dx, Tensor? dweight, {_ARGUMENTS})"
    " -> (Tensor?, Tensor?)"
)
def _head_backward(*arguments: Any) -> Outputs:
    return gradients_like(arguments[-1], *arguments[4:6])
