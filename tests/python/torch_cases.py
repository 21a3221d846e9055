"""Calls of backreel.torch, each with the call of the C++ library that it must equal bit for bit."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import backreel as br
import backreel.torch as bt


@dataclass
class Case:
    ours: Callable
    native: Callable
    inputs: Callable  # From a function that draws floats, and one that places integers.

    def draw(self, device, dtype, seed=0, tracked=True):
        generator = torch.Generator().manual_seed(seed)

        def normal(*shape, wide=False):
            x = torch.randn(shape, generator=generator) * 0.2
            return x.to(device, torch.promote_types(dtype, torch.float32) if wide else dtype).requires_grad_(
                tracked
            )

        def integers(values):
            return torch.as_tensor(values, device=device)

        return self.inputs(normal, integers)


def same(name, inputs, **options):
    return Case(
        lambda *x: getattr(bt, name)(*x, **options), lambda *x: getattr(br, name)(*x, **options), inputs
    )


def spread(count, limit, *shape):
    return (torch.arange(count) * 7 % limit).view(shape or count)


def moe_inputs(f, i):
    return f(40, 64), i(spread(80, 5, 40, 2) - 1), f(40, 2, wide=True), f(4, 128, 64), f(4, 64, 64)


def rwkv_inputs(f, i):
    return *(f(1, 170, 2, 64) for _ in range(6)), f(4, 2, 64, 64, wide=True), i([0, 3, 40, 40, 170])


def qkv(f, width=64):
    return f(2, 70, 4, width), f(2, 70, 2, width), f(2, 70, 2, width)


def edges(found):
    return br.stack(
        [br.arange(len(found), device=found.device).unsqueeze(1).expand(found.shape), found]
    ).reshape([2, -1])


def head_inputs(f, i):
    return f(9, 16), f(131, 16), i([0, 130, -100, 5, 5, 6, 7, 8, 9])


DIFFERENTIABLE = {
    "gmm": same("gmm", lambda f, i: (f(150, 64), f(3, 64, 64), i([100, 0, 50]))),
    "gmm_trans_b": same("gmm", lambda f, i: (f(9, 5), f(2, 7, 5), i([4, 5])), trans_b=True),
    "moe": same("moe", moe_inputs),
    "moe_transposed": Case(
        lambda x, e, w, a, b, r: bt.moe(x, e, w, a.mT, b.mT, activation="squared_relu", residual=r),
        lambda x, e, w, a, b, r: br.moe(
            x, e, w, a.transpose(1, 2), b.transpose(1, 2), activation="squared_relu", residual=r
        ),
        lambda f, i: (*moe_inputs(f, i)[:3], f(4, 64, 32), f(4, 32, 64), f(40, 64)),
    ),
    "moe_decoding": same("moe", lambda f, i: (f(1, 64), i([[2, -1]]), f(1, 2), f(4, 128, 64), f(4, 64, 64))),
    "attention": same("attention", lambda f, i: qkv(f), causal=True, window=20),
    "attention_lengths": Case(
        lambda q, k, v, n: bt.attention(q, k, v, kv_lengths=n, scale=-0.5),
        lambda q, k, v, n: br.attention(q, k, v, kv_lengths=n, scale=-0.5),
        lambda f, i: (*qkv(f, 24), i([0, 9])),
    ),
    "sparse_attention": same(
        "sparse_attention",
        lambda f, i: (*qkv(f), i((spread(840, 71, 2, 70, 1, 6) - 45).clamp(min=-1))),
        scale=0.3,
    ),
    "sparse_attention_latent": Case(
        lambda q, k, indices: bt.sparse_attention(q, k, 512, indices),
        lambda q, k, indices: br.sparse_attention(q, k, k.slice(3, 0, 512), indices),
        lambda f, i: (f(1, 3, 64, 576), f(1, 70, 1, 576), i(spread(192, 70, 1, 3, 1, 64))),
    ),
    "token_shift": same("token_shift", lambda f, i: (f(2, 5, 8),)),
    "token_shift_cached": Case(
        lambda x, cu, cache: bt.token_shift(x, cu, cache, True),
        lambda x, cu, cache: tuple(br.token_shift_cached(x, cu_seqlens=cu, cache=cache)),
        lambda f, i: (f(1, 9, 8), i([0, 4, 4, 9]), f(3, 1, 8)),
    ),
    "rwkv7": Case(
        lambda r, w, k, v, a, b, s, cu: bt.chunk_rwkv7(r, -w.abs(), k, v, a, b, 0.5, s, True, cu),
        lambda r, w, k, v, a, b, s, cu: tuple(
            br.rwkv7(r, -abs(w), k, v, a, b, scale=0.5, state=s, cu_seqlens=cu)
        ),
        rwkv_inputs,
    ),
    "rwkv7_batch": Case(
        lambda r, w, *others: bt.chunk_rwkv7(r, -w.abs(), *others)[0],
        lambda r, w, *others: br.rwkv7(r, -abs(w), *others).y,
        lambda f, i: [f(3, 48, 1, 16) for _ in range(6)],
    ),
    "head_mean": same("linear_cross_entropy", head_inputs),
    "head_sum": same("linear_cross_entropy", head_inputs, reduction="sum"),
    "head_none": same("linear_cross_entropy", head_inputs, reduction="none"),
}

SEARCHES = {
    "nearest": same("nearest", lambda f, i: (f(6, 3), f(8, 3), i([0, 0, 0, 1, 1, 1]), i([0] * 4 + [1] * 4))),
    "knn": Case(
        lambda x, y: bt.knn(x, y, 3, cosine=True),
        lambda x, y: edges(br.knn(y, x, 3, metric="cosine").indices),
        lambda f, i: (f(300, 16), f(200, 16)),
    ),
    "topk_selector": Case(
        lambda s, starts, ends: bt.topk_selector(s, starts, ends, topk=5),
        lambda s, starts, ends: br.topk_selector(s, starts, ends, 5),
        lambda f, i: (f(1, 3, 40000, 1), i([[0, 1, 2]]), i([[3, 900, 40000]])),
    ),
    "indexer_topk": Case(
        lambda q, k, w, ends: bt.indexer_topk(q, k, w, None, ends, 4),
        lambda q, k, w, ends: br.indexer_topk(q, k, w, None, ends, 4),
        lambda f, i: (f(1, 3, 64, 128), f(1, 300, 128), f(1, 3, 64, wide=True), i([[2, 100, 300]])),
    ),
}

CASES = DIFFERENTIABLE | SEARCHES


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def upstream(y):
    return torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype)


def with_gradients(function, inputs):
    """The results, followed by the gradients of the tracked inputs."""
    results = as_tuple(function(*inputs))
    if not results[0].requires_grad:
        return results
    grads = torch.autograd.grad(
        results, [x for x in inputs if x.requires_grad], [upstream(y) for y in results]
    )
    return *(y.detach() for y in results), *grads


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        br.assert_equal(one, other)
