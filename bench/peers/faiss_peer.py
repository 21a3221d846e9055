"""Faiss as a peer for nearest. It tries every pair, but by a GEMM whose rounding makes it inexact."""

import faiss
import numpy as np
from threadpoolctl import ThreadpoolController

from cpu_timer import CpuTimer
from numpy_data import Array, normal
from peer import Call, Case, Peer, Run
from thread_pool import ThreadPool

# Queries, and the points that they search.
Search = tuple[Array, Array]

# Faiss holds the distances from a block's queries to 1024 points. For this many they stay in the cache.
BLOCK_QUERIES = 512


def search_on_one_thread(search: Search) -> object:
    faiss.omp_set_num_threads(1)  # Each thread has its own setting.
    return faiss.knn(*search, 1)


def make_peer(run: Run) -> Peer:
    random = np.random.default_rng(run.seed)
    pool, libraries = ThreadPool(run.threads), ThreadpoolController()

    def calls_for(case: Case) -> list[Call]:
        if case["op"] != "nearest" or case["dtype"] != "f32":
            return []
        queries, points, features, groups = case["shape"].values()
        # The search takes the same time wherever the points lie, so every variant gets normal ones.
        xs = np.array_split(normal(random, queries, features), groups)
        ys = np.array_split(normal(random, points, features), groups)
        searches = list(zip(xs, ys, strict=True))
        blocks = [
            (x[start : start + BLOCK_QUERIES], y)
            for x, y in searches
            for start in range(0, len(x), BLOCK_QUERIES)
        ]

        def in_sequence() -> object:
            return [faiss.knn(x, y, 1) for x, y in searches]

        def in_parallel() -> None:
            with libraries.limit(limits=1):
                pool.for_each(search_on_one_thread, blocks)

        return [
            Call("forward", "knn (inexact), on the threads of Faiss", in_sequence),
            Call("forward", "knn (inexact), one block of queries a thread", in_parallel),
        ]

    return Peer(faiss.__version__, calls_for, CpuTimer(run))
