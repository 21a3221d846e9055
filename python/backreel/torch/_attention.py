"""attention and sparse_attention."""

from typing import Any

from torch import Tensor

from backreel.torch._operator import (
    Context,
    Outputs,
    autocast,
    gradients_like,
    is_tracked,
    new,
    operator,
    wide_dtype,
)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int = 0,
    cu_seqlens: Tensor | None = None,
    kv_lengths: Tensor | None = None,
) -> Tensor:
    """softmax(scale * q k^T) v, for q [B, T, H, D], k [B, S, G, D] and v [B, S, G, Dv], where G divides H."""
    q, k, v = autocast(q, k, v)
    y: Tensor = _attention(q, k, v, causal, scale, window, cu_seqlens, kv_lengths, is_tracked(q, k, v))
    return y


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor | int, indices: Tensor, *, scale: float | None = None
) -> Tensor:
    """attention in which each query sees the keys that indices [B, T, G, count] lists. -1 is padding.

    An integer `v` stands for `k[..., :v]`. Backward is then faster, since it forms one gradient for both.
    """
    q, k = autocast(q, k)
    values, width = (autocast(v)[0], 0) if isinstance(v, Tensor) else (None, v)
    y: Tensor = _sparse_attention(q, k, values, width, indices, scale, is_tracked(q, k, values))
    return y


def _save_attention(ctx: Context, outputs: Outputs, *arguments: object) -> None:
    ctx.save_for_backward(*outputs, *arguments[:3], *arguments[6:8])
    ctx.options = arguments[3:6]


def _attention_gradients(ctx: Context, dy: Tensor) -> Outputs:
    *saved, cu_seqlens, kv_lengths = ctx.saved_tensors
    needs = list(ctx.needs_input_grad[:3])
    return tuple(_attention_backward(dy, *saved, *ctx.options, cu_seqlens, kv_lengths, needs))


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, bool causal, float? scale, int window, Tensor? cu_seqlens,"
    " Tensor? kv_lengths"
)
_RESULTS = "Tensor dy, Tensor y, Tensor statistics"


@operator(
    f"attention({_ARGUMENTS}, bool keeps) -> (Tensor, Tensor?)",
    results=1,
    save=_save_attention,
    backward=_attention_gradients,
)
def _attention(q: Tensor, _k: Tensor, v: Tensor, *others: object) -> Outputs:
    (batch, length, heads, _), keeps = q.shape, others[-1]
    y = new(q, batch, length, heads, v.shape[3])
    return y, new(q, batch, heads, length, 2, dtype=wide_dtype(q)) if keeps else None


@operator(f"attention_backward({_RESULTS}, {_ARGUMENTS}, bool[] needs) -> (Tensor?, Tensor?, Tensor?)")
def _attention_backward(*arguments: Any) -> Outputs:
    return gradients_like(arguments[-1], *arguments[3:6])


def _save_sparse(
    ctx: Context,
    outputs: Outputs,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    width: int,
    indices: Tensor,
    *others: object,
) -> None:
    ctx.save_for_backward(*outputs, q, k, v, indices)
    ctx.width, ctx.scale = width, others[0]


def _sparse_gradients(ctx: Context, dy: Tensor) -> Outputs:
    *saved, indices = ctx.saved_tensors
    return tuple(_sparse_backward(dy, *saved, ctx.width, indices, ctx.scale, list(ctx.needs_input_grad[:3])))


_SPARSE_ARGUMENTS = "Tensor q, Tensor k, Tensor? v, SymInt width, Tensor indices, float? scale"


@operator(
    f"sparse_attention({_SPARSE_ARGUMENTS}, bool keeps) -> (Tensor, Tensor?)",
    results=1,
    save=_save_sparse,
    backward=_sparse_gradients,
)
def _sparse_attention(q: Tensor, _k: Tensor, v: Tensor | None, width: int, *others: object) -> Outputs:
    (batch, length, heads, _), keeps = q.shape, others[-1]
    y = new(q, batch, length, heads, width if v is None else v.shape[3])
    return y, new(q, batch, length, heads, 2, dtype=wide_dtype(q)) if keeps else None


@operator(
    f"sparse_attention_backward({_RESULTS}, {_SPARSE_ARGUMENTS}, bool[] needs) -> (Tensor?, Tensor?, Tensor?)"
)
def _sparse_backward(*arguments: Any) -> Outputs:
    return gradients_like(arguments[-1], *arguments[3:6])
