"""gmm and moe."""

import torch
from torch import Tensor

from backreel.torch._operator import (
    Context,
    Outputs,
    autocast,
    dense_like,
    gradients_like,
    is_tracked,
    new,
    operator,
)


def gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    """Multiplies each group of batch_sizes[g] rows of a [M, K] by b[g] [K, N], as grouped_gemm does.

    With `trans_b`, b is [G, N, K]. `batch_sizes` is on the CPU or on a's device.
    """
    y: Tensor = _gmm(*autocast(a, b), batch_sizes, trans_b)
    return y


def moe(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str = "swiglu",
    residual: Tensor | None = None,
) -> Tensor:
    """The expert layer, for x [T, D], experts and weights [T, K], gate_up [E, 2N, D] and down [E, D, N].

    `activation` is "swiglu", "geglu" or "squared_relu", for which gate_up is [E, N, D].
    An expert of -1 adds nothing.
    """
    if residual is not None and torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        # It keeps its own precision, as in an addition.
        return residual + moe(x, experts, weights, gate_up, down, activation=activation)
    x, gate_up, down = autocast(x, gate_up, down)
    keeps = is_tracked(x, weights, gate_up, down, residual)
    y: Tensor = _moe(x, experts, weights, gate_up, down, activation, residual, keeps)
    return y


def _save_gmm(
    ctx: Context, _outputs: Outputs, a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool
) -> None:
    ctx.save_for_backward(a, b, batch_sizes)
    ctx.trans_b = trans_b


def _gmm_gradients(ctx: Context, dy: Tensor) -> Outputs:
    return tuple(_gmm_backward(dy, *ctx.saved_tensors, ctx.trans_b, list(ctx.needs_input_grad[:2])))


@operator(
    "gmm(Tensor a, Tensor b, Tensor batch_sizes, bool trans_b) -> Tensor",
    save=_save_gmm,
    backward=_gmm_gradients,
)
def _gmm(a: Tensor, b: Tensor, _batch_sizes: Tensor, trans_b: bool) -> Outputs:
    return (new(a, a.shape[0], b.shape[1 if trans_b else 2]),)


@operator(
    "gmm_backward(Tensor dy, Tensor a, Tensor b, Tensor batch_sizes, bool trans_b, bool[] needs)"
    " -> (Tensor?, Tensor?)"
)
def _gmm_backward(
    _dy: Tensor, a: Tensor, b: Tensor, _sizes: Tensor, _trans_b: bool, needs: list[bool]
) -> Outputs:
    return gradients_like(needs, a, b)


def _save_moe(ctx: Context, outputs: Outputs, *arguments: object) -> None:
    ctx.save_for_backward(outputs[1], *arguments[:5])
    ctx.activation = arguments[5]


def _moe_gradients(ctx: Context, dy: Tensor) -> Outputs:
    of_x, _, of_weights, of_gate_up, of_down, _, of_residual, _ = ctx.needs_input_grad
    needs = [of_x, of_weights, of_gate_up, of_down]
    dx, *others = _moe_backward(dy, *ctx.saved_tensors, ctx.activation, needs)
    return dx, None, *others, None, dy if of_residual else None


@operator(
    "moe(Tensor x, Tensor experts, Tensor weights, Tensor gate_up, Tensor down, str activation,"
    " Tensor? residual, bool keeps) -> (Tensor, Tensor?)",
    results=1,
    save=_save_moe,
    backward=_moe_gradients,
)
def _moe(x: Tensor, experts: Tensor, _weights: Tensor, gate_up: Tensor, *others: object) -> Outputs:
    keeps = others[-1]
    return dense_like(x), new(x, experts.numel(), gate_up.shape[1]) if keeps else None


@operator(
    "moe_backward(Tensor dy, Tensor pre, Tensor x, Tensor experts, Tensor weights, Tensor gate_up,"
    " Tensor down, str activation, bool[] needs) -> (Tensor?, Tensor?, Tensor?, Tensor?)"
)
def _moe_backward(
    _dy: Tensor,
    _pre: Tensor,
    x: Tensor,
    _experts: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    _activation: str,
    needs: list[bool],
) -> Outputs:
    # The kernels give a transposed matrix a transposed gradient.
    of_matrices = (
        torch.empty_like(m) if need else None for need, m in zip(needs[2:], (gate_up, down), strict=True)
    )
    return *gradients_like(needs[:2], x, weights), *of_matrices
