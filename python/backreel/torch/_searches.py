"""The ops that return indices."""

import torch
from torch import Tensor

from backreel.torch._operator import Outputs, autocast, new, operator, unsupported


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """For each row of x, exactly the nearest row of y in its batch, as in torch_cluster."""
    indices: Tensor = _nearest(x, y, batch_x, batch_y)
    return indices


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: None = None,
) -> Tensor:
    """For each row of y, exactly the k nearest rows of x in its batch, as in torch_cluster.

    Returns edges [2, E]: rows of y above rows of x, nearest first. With batches, E depends on the data,
    so the call waits for the GPU.
    """
    if num_workers != 1 or batch_size is not None:
        raise unsupported("knn", num_workers=num_workers != 1, batch_size=batch_size)
    edges: Tensor = _knn(x, y, k, batch_x, batch_y, "cosine" if cosine else "euclidean")
    return edges if batch_x is None and batch_y is None else edges[:, edges[1] >= 0]


def topk_selector(scores: Tensor, starts: Tensor | None, ends: Tensor | None, topk: int) -> Tensor:
    """For scores [batch, seq, kv, groups], the positions of the largest in each window [starts, ends).

    As in TileOPs, they are i32 [batch, seq, groups, topk], in ascending order and padded with -1.
    """
    indices: Tensor = _topk_selector(scores, starts, ends, topk)
    return indices


def indexer_topk(
    q: Tensor, k: Tensor, weights: Tensor, starts: Tensor | None, ends: Tensor | None, count: int
) -> Tensor:
    """topk_selector of the sum over h of weights[t, h] * relu(q[t, h] . k[s]), as i32 [B, T, 1, count].

    q is [B, T, H, D], k is [B, S, D] and weights is [B, T, H].
    """
    indices: Tensor = _indexer_topk(*autocast(q, k), weights, starts, ends, count)
    return indices


@operator("nearest(Tensor x, Tensor y, Tensor? batch_x, Tensor? batch_y) -> Tensor")
def _nearest(x: Tensor, *_others: object) -> Outputs:
    return (new(x, x.shape[0], dtype=torch.int64),)


@operator("knn(Tensor x, Tensor y, SymInt k, Tensor? batch_x, Tensor? batch_y, str metric) -> Tensor")
def _knn(x: Tensor, y: Tensor, k: int, *_others: object) -> Outputs:
    return (new(y, 2, y.shape[0] * min(k, x.shape[0]), dtype=torch.int64),)


@operator("topk_selector(Tensor scores, Tensor? starts, Tensor? ends, SymInt k) -> Tensor")
def _topk_selector(scores: Tensor, _starts: Tensor | None, _ends: Tensor | None, k: int) -> Outputs:
    batch, length, _, groups = scores.shape
    return (new(scores, batch, length, groups, k, dtype=torch.int32),)


@operator(
    "indexer_topk(Tensor q, Tensor k, Tensor weights, Tensor? starts, Tensor? ends, SymInt count) -> Tensor"
)
def _indexer_topk(
    q: Tensor, _k: Tensor, _weights: Tensor, _starts: Tensor | None, _ends: Tensor | None, count: int
) -> Outputs:
    batch, length, _, _ = q.shape
    return (new(q, batch, length, 1, count, dtype=torch.int32),)
