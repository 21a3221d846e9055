"""Faiss as a peer for the searches. Its flat index tries every pair, but by a GEMM, which is inexact."""

import faiss
import numpy as np
from threadpoolctl import ThreadpoolController

from cpu_timer import CpuTimer
from numpy_data import Array, normal
from peer import Call, Case, Peer, Run
from thread_pool import ThreadPool

# The points, their queries, and k.
Search = tuple[faiss.IndexFlat, Array, int]

# Faiss holds the distances from a block's queries to 1024 points. For this many they stay in the cache.
BLOCK_QUERIES = 512


def search_on_one_thread(search: Search) -> object:
    faiss.omp_set_num_threads(1)  # Each thread has its own setting.
    index, x, k = search
    return index.search(x, k)


def flat_index(y: Array, switches: list[str]) -> faiss.IndexFlat:
    """To Faiss a cosine is an inner product of rows that the user has normalised, which goes untimed."""
    is_euclidean = {"inner-product", "cosine"}.isdisjoint(switches)
    index = faiss.IndexFlat(y.shape[1], faiss.METRIC_L2 if is_euclidean else faiss.METRIC_INNER_PRODUCT)
    index.add(y)
    return index


def make_peer(run: Run) -> Peer:
    random = np.random.default_rng(run.seed)
    pool, libraries = ThreadPool(run.threads), ThreadpoolController()

    def calls_for(case: Case) -> list[Call]:
        shape, switches = case["shape"], case["switches"]
        if (
            case["op"] not in ("nearest", "knn", "knn_index")
            or case["dtype"] != "f32"
            or "backward" in switches
        ):
            return []
        queries, points, features = shape["queries"], shape["points"], shape["features"]
        groups, k = shape.get("groups", 1), shape.get("k", 1) + ("exclude-self" in switches)
        # Its GEMM takes the same time wherever the points lie, so every variant gets normal ones.
        xs = np.array_split(normal(random, queries, features), groups)
        ys = np.array_split(normal(random, points, features), groups)
        searches = [(flat_index(y, switches), x) for x, y in zip(xs, ys, strict=True)]
        blocks = [
            (index, x[start : start + BLOCK_QUERIES], k)
            for index, x in searches
            for start in range(0, len(x), BLOCK_QUERIES)
        ]

        def in_sequence() -> object:
            return [index.search(x, k) for index, x in searches]

        def in_parallel() -> None:
            with libraries.limit(limits=1):
                pool.for_each(search_on_one_thread, blocks)

        return [
            Call("forward", "flat index (inexact), on the threads of Faiss", in_sequence),
            Call("forward", "flat index (inexact), one block of queries a thread", in_parallel),
        ]

    return Peer(faiss.__version__, calls_for, CpuTimer(run))
