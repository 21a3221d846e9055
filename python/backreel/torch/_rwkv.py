"""token_shift and chunk_rwkv7, as in flash-linear-attention."""

from typing import Any, Literal, overload

from torch import Tensor

from backreel._core._torch_kernels import RWKV7_CHUNK
from backreel.torch._operator import (
    Context,
    Outputs,
    autocast,
    dense_like,
    gradients_like,
    is_tracked,
    new,
    operator,
    unsupported,
    wide_dtype,
)


@overload
def token_shift(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    cache: Tensor | None = None,
    output_cache: Literal[False] = False,
) -> Tensor: ...
@overload
def token_shift(
    x: Tensor, cu_seqlens: Tensor | None = None, cache: Tensor | None = None, *, output_cache: Literal[True]
) -> tuple[Tensor, Tensor]: ...
@overload
def token_shift(
    x: Tensor, cu_seqlens: Tensor | None = None, cache: Tensor | None = None, output_cache: bool = False
) -> Tensor | tuple[Tensor, Tensor]: ...
def token_shift(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    cache: Tensor | None = None,
    output_cache: bool = False,
    chunk_indices: None = None,
    cu_seqlens_cpu: None = None,
    cp_context: None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The previous token minus this one, for x [B, T, D]. `output_cache` adds each sequence's last token."""
    if not (chunk_indices is cu_seqlens_cpu is cp_context is None):
        raise unsupported(
            "token_shift", chunk_indices=chunk_indices, cu_seqlens_cpu=cu_seqlens_cpu, cp_context=cp_context
        )
    y: Tensor
    y, cache_out = _token_shift(x, cu_seqlens, cache, output_cache)
    return (y, cache_out) if output_cache else y


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: None = None,
    safe_gate: Literal[False] = False,
    chunk_size: None = None,
    disable_recompute: Literal[False] = False,
    cp_context: None = None,
    lower_bound: None = None,
) -> tuple[Tensor, Tensor | None]:
    """RWKV-7's recurrence, for inputs [B, T, H, K]. Returns y, and the final state if it is asked for.

    A state is [sequences, H, K, V]. `w` is the logarithm of the decay, of any strength.
    A `scale` of None is 1 / sqrt(K).
    """
    if (
        safe_gate
        or disable_recompute
        or not (cu_seqlens_cpu is chunk_size is cp_context is lower_bound is None)
    ):
        raise unsupported(
            "chunk_rwkv7",
            cu_seqlens_cpu=cu_seqlens_cpu,
            safe_gate=safe_gate,
            chunk_size=chunk_size,
            disable_recompute=disable_recompute,
            cp_context=cp_context,
            lower_bound=lower_bound,
        )
    if scale is None:
        scale = k.shape[-1] ** -0.5
    r, k, v, a, b = autocast(r, k, v, a, b)
    if initial_state is not None and initial_state.dtype == r.dtype:
        initial_state = initial_state.to(wide_dtype(r))
    keeps = is_tracked(r, w, k, v, a, b, initial_state)
    y, state = _rwkv7(r, w, k, v, a, b, initial_state, cu_seqlens, scale, keeps)
    return y, state if output_final_state else None


def _sequences(batch: int, cu_seqlens: Tensor | None) -> int:
    return batch if cu_seqlens is None else cu_seqlens.numel() - 1


def _new_cache(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    batch, _, width = x.shape
    return new(x, _sequences(batch, cu_seqlens), width)


def _save_shift(
    ctx: Context,
    _outputs: Outputs,
    x: Tensor,
    cu_seqlens: Tensor | None,
    cache: Tensor | None,
    _output_cache: bool,
) -> None:
    ctx.save_for_backward(cu_seqlens)
    ctx.shape = x.shape
    ctx.cache_shape = None if cache is None else cache.shape


def _shift_gradients(ctx: Context, dy: Tensor | None, dcache_out: Tensor) -> Outputs:
    if dy is None:
        dy = dcache_out.new_zeros(ctx.shape)
    dx, dcache = _shift_backward(dy, dcache_out, *ctx.saved_tensors, list(ctx.needs_input_grad[0:3:2]))
    return dx, None, None if dcache is None else dcache.view(ctx.cache_shape)


@operator(
    "token_shift(Tensor x, Tensor? cu_seqlens, Tensor? cache, bool output_cache) -> (Tensor, Tensor?)",
    save=_save_shift,
    backward=_shift_gradients,
)
def _token_shift(x: Tensor, cu_seqlens: Tensor | None, _cache: Tensor | None, output_cache: bool) -> Outputs:
    return dense_like(x), _new_cache(x, cu_seqlens) if output_cache else None


@operator(
    "token_shift_backward(Tensor dy, Tensor? dcache_out, Tensor? cu_seqlens, bool[] needs)"
    " -> (Tensor?, Tensor?)"
)
def _shift_backward(
    dy: Tensor, _dcache_out: Tensor | None, cu_seqlens: Tensor | None, needs: list[bool]
) -> Outputs:
    return dense_like(dy) if needs[0] else None, _new_cache(dy, cu_seqlens) if needs[1] else None


def _save_rwkv7(ctx: Context, outputs: Outputs, *arguments: object) -> None:
    ctx.save_for_backward(outputs[2], *arguments[:8])
    ctx.scale = arguments[8]


def _rwkv7_gradients(ctx: Context, dy: Tensor | None, dstate: Tensor | None) -> Outputs:
    chunk_states, *inputs = ctx.saved_tensors
    if dy is None:
        dy = inputs[3].new_zeros(inputs[3].shape)
    return tuple(
        _rwkv7_backward(dy, dstate, chunk_states, *inputs, ctx.scale, list(ctx.needs_input_grad[:7]))
    )


_ARGUMENTS = (
    "Tensor r, Tensor w, Tensor k, Tensor v, Tensor a, Tensor b, Tensor? state, Tensor? cu_seqlens,"
    " float scale"
)


@operator(
    f"rwkv7({_ARGUMENTS}, bool keeps) -> (Tensor, Tensor, Tensor?)",
    results=2,
    save=_save_rwkv7,
    backward=_rwkv7_gradients,
)
def _rwkv7(r: Tensor, _w: Tensor, _k: Tensor, v: Tensor, *others: Any) -> Outputs:
    cu_seqlens, _, keeps = others[-3:]
    batch, length, heads, width = r.shape
    one_state, wide = (heads, width, v.shape[3]), wide_dtype(r)
    chunk_states = None
    if keeps and length > RWKV7_CHUNK:
        chunk_states = new(r, max(batch * length - 1, 0) // RWKV7_CHUNK, *one_state, dtype=wide)
    return dense_like(v), new(r, _sequences(batch, cu_seqlens), *one_state, dtype=wide), chunk_states


@operator(
    f"rwkv7_backward(Tensor dy, Tensor? dstate_out, Tensor? chunk_states, {_ARGUMENTS}, bool[] needs)"
    f" -> ({', '.join(['Tensor?'] * 7)})"
)
def _rwkv7_backward(*arguments: Any) -> Outputs:
    return gradients_like(arguments[-1], *arguments[3:10])
