"""Each op of backreel.torch as Python calls it, with its inputs. cpp_calls.cpp makes the same calls."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import backreel as br
import backreel.torch as bt

Sizes = tuple[int, ...]


@dataclass
class Op:
    native: Callable[..., object]
    in_torch: Callable[..., Tensor]
    inputs: Callable[..., list[Tensor]]
    tiny: Sizes
    large: list[Sizes]  # Cases of backreel_bench.
    has_gradient: bool = True


def normal(*shape: int, std: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(std=std)


def count(number: int) -> Tensor:
    """An integer argument, as a tensor's length."""
    return torch.zeros(number, dtype=torch.int32)


def gmm(groups: int, rows: int, k: int, n: int) -> list[Tensor]:
    return [normal(rows, k), normal(groups, k, n), torch.full([groups], rows // groups)]


def moe(tokens: int, width: int, hidden: int, experts: int, choices: int) -> list[Tensor]:
    weights, chosen = torch.rand(tokens, experts).topk(choices)
    matrices = (
        normal(experts, 2 * hidden, width, std=width**-0.5),
        normal(experts, width, hidden, std=hidden**-0.5),
    )
    return [normal(tokens, width), chosen, weights, *matrices]


def attention(batch: int, length: int, heads: int, groups: int, width: int) -> list[Tensor]:
    return [normal(batch, length, number, width) for number in (heads, groups, groups)]


def sparse_attention(length: int, heads: int, kept: int) -> list[Tensor]:
    earlier = torch.rand(1, length, 1, kept) * torch.arange(1, length + 1).view(-1, 1, 1)
    return [
        normal(1, length, heads, 576),
        normal(1, length, 1, 576),
        earlier.int().clamp(max=length - 1).sort().values,
    ]


def indexer(length: int, heads: int, kept: int) -> list[Tensor]:
    ends = torch.arange(1, length + 1).unsqueeze(0)
    return [
        normal(1, length, heads, 128),
        normal(1, length, 128),
        normal(1, length, heads).float(),
        ends,
        count(kept),
    ]


def head(tokens: int, width: int, classes: int) -> list[Tensor]:
    return [normal(tokens, width), normal(classes, width, std=0.02), torch.randint(classes, [tokens])]


def rwkv7(*shape: int) -> list[Tensor]:
    kappa = torch.nn.functional.normalize(normal(*shape), dim=-1)
    r, w, k, v, rate = (normal(*shape) for _ in range(5))
    return [r, -0.6 * w.sigmoid(), k, v, -kappa, kappa * rate.sigmoid()]


def points(queries: int, others: int, features: int, *k: int) -> list[Tensor]:
    return [torch.randn(queries, features), torch.randn(others, features), *map(count, k)]


OPS = {
    "gmm": Op(br.gmm, bt.gmm, gmm, (4, 64, 16, 16), [(32, 32768, 7168, 4096), (64, 32768, 2048, 1024)]),
    "moe": Op(
        br.moe, bt.moe, moe, (16, 64, 64, 4, 2), [(16384, 1024, 512, 32, 8), (16384, 2048, 768, 128, 8)]
    ),
    "attention": Op(
        lambda q, k, v: br.attention(q, k, v, causal=True),
        lambda q, k, v: bt.attention(q, k, v, causal=True),
        attention,
        (1, 4, 2, 1, 64),
        [(4, 4096, 32, 8, 128), (8, 2048, 16, 8, 64)],
    ),
    "sparse_attention": Op(
        lambda q, k, indices: br.sparse_attention(q, k, br.from_dlpack(k).slice(3, 0, 512), indices),
        lambda q, k, indices: bt.sparse_attention(q, k, 512, indices),
        sparse_attention,
        (1, 1, 1),
        [(32768, 128, 2048)],
    ),
    "indexer_topk": Op(
        lambda q, k, weights, ends, kept: br.indexer_topk(q, k, weights, None, ends, kept.numel()),
        lambda q, k, weights, ends, kept: bt.indexer_topk(q, k, weights, None, ends, kept.numel()),
        indexer,
        (4, 2, 2),
        [(32768, 64, 2048)],
        has_gradient=False,
    ),
    "linear_cross_entropy": Op(
        br.linear_cross_entropy,
        bt.linear_cross_entropy,
        head,
        (4, 16, 16),
        [(16384, 1024, 49155), (16384, 2048, 151936)],
    ),
    "token_shift": Op(
        br.token_shift, bt.token_shift, lambda *shape: [normal(*shape)], (1, 4, 16), [(4, 8192, 4096)]
    ),
    "rwkv7": Op(
        br.rwkv7,
        lambda *x: bt.chunk_rwkv7(*x)[0],
        rwkv7,
        (1, 1, 1, 64),
        [(8, 4096, 64, 64), (1, 16384, 32, 64)],
    ),
    "nearest": Op(br.nearest, bt.nearest, points, (4, 8, 4), [(32000, 32000, 128)], has_gradient=False),
    "knn": Op(
        lambda x, y, k: br.knn(x, y, k.numel()),
        lambda x, y, k: bt.knn(y, x, k.numel()),
        points,
        (4, 8, 4, 2),
        [(8192, 65536, 128, 16), (10000, 1000000, 128, 10)],
        has_gradient=False,
    ),
    "topk_selector": Op(
        lambda scores, k: br.topk_selector(scores, None, None, k.numel()),
        lambda scores, k: bt.topk_selector(scores, None, None, k.numel()),
        lambda rows, length, k: [torch.randn(1, rows, length, 1), count(k)],
        (2, 16, 2),
        [(32768, 65536, 1024)],
        has_gradient=False,
    ),
}
