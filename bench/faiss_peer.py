"""Faiss as a peer for nearest. It tries every pair, but by a matrix product whose rounding can mislead it."""

import faiss
import numpy as np

from cpu_timer import CpuTimer
from numpy_data import normal
from peer import Call, Case, Peer, Run


def make_peer(run: Run) -> Peer:
    faiss.omp_set_num_threads(run.threads)
    random = np.random.default_rng(run.seed)

    def calls_for(case: Case) -> list[Call]:
        if case["op"] != "nearest" or case["dtype"] != "f32":
            return []
        queries, points, features, groups = case["shape"].values()
        # The search takes the same time wherever the points lie, so every variant gets normal ones.
        xs = np.array_split(normal(random, queries, features), groups)
        ys = np.array_split(normal(random, points, features), groups)
        pairs = list(zip(xs, ys, strict=True))
        return [Call("forward", "knn (inexact)", lambda: [faiss.knn(x, y, 1) for x, y in pairs])]

    return Peer(faiss.__version__, calls_for, CpuTimer(run))
