"""The cases' data as f32 arrays, for the peers that take NumPy's."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from peer import Case

Array = NDArray[np.float32]

CACHE_LINE = 64


def empty(*shape: int) -> Array:
    """Starts at a cache line, as backreel's and PyTorch's tensors do. NumPy's own arrays need not."""
    size = 4 * math.prod(shape)
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(np.float32).reshape(shape)


def normal(random: np.random.Generator, *shape: int) -> Array:
    return random.standard_normal(dtype=np.float32, out=empty(*shape))


class GmmArrays(NamedTuple):
    """The inputs, and room for the results. With --trans-b, b and db are [groups, n, k]."""

    a: Array
    b: Array
    dy: Array
    out: Array
    da: Array
    db: Array


def gmm_arrays(case: Case, random: np.random.Generator) -> GmmArrays:
    groups, rows, k, n = case["shape"].values()
    b_shape = (groups, n, k) if "trans-b" in case["switches"] else (groups, k, n)
    a, b, dy = normal(random, rows, k), normal(random, *b_shape), normal(random, rows, n)
    return GmmArrays(a, b, dy, out=empty(rows, n), da=empty(rows, k), db=empty(*b_shape))


def topk_scores(case: Case, random: np.random.Generator) -> Array:
    """With each row along axis 1."""
    rows, length, _ = case["shape"].values()
    scores = normal(random, rows, length)
    match case["variant"]:
        case "sorted":
            scores[:] = np.linspace(-1, 1, length)
        case "constant":
            scores.fill(1)
        case "half-zero":
            np.maximum(scores, 0, out=scores)
        case "offset":
            scores[:] = 1000 + random.random(scores.shape, np.float32)
        case "stepped":
            scores[:] = scores[:, ::64].repeat(64, axis=1)[:, :length]
        case "causal":
            # Scores outside a window are masked.
            ends = (np.arange(1, rows + 1) * length + rows - 1) // rows
            scores[np.arange(length) >= ends[:, None]] = -np.inf
        case "interleaved":
            return scores.reshape(-1, length, 4)
    return scores
