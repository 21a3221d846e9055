"""NumPy as a peer: its BLAS for gmm, and argpartition for top-k."""

from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from cpu_timer import CpuTimer
from numpy_data import Array, gmm_arrays, topk_scores
from peer import FLOOR, Call, Case, Peer, Run
from thread_pool import ThreadPool

# left @ right, and its output.
Gemm = tuple[Array, Array, Array]

# argpartition returns an index for every score. For this many they stay in the cache.
BLOCK_SCORES = 1 << 17


def run_gemm(gemm: Gemm) -> None:
    left, right, out = gemm
    # matmul does an outer product without BLAS, and dot first clears its output.
    if left.shape[1] <= 1:
        np.dot(left, right, out=out)
    else:
        np.matmul(left, right, out=out)


def run_gemms(gemms: list[Gemm]) -> None:
    for gemm in gemms:
        run_gemm(gemm)


class NumpyCalls:
    def __init__(self, run: Run) -> None:
        self._random = np.random.default_rng(run.seed)
        self._pool = ThreadPool(run.threads)
        self._blas = ThreadpoolController().select(user_api="blas")

    def version(self) -> str:
        """With the BLAS and its kernel, on which the speed of gmm depends."""
        keys = ("internal_api", "version", "architecture")
        libraries = [" ".join(str(blas[key]) for key in keys if key in blas) for blas in self._blas.info()]
        return f"{np.__version__} on {', '.join(libraries) or 'an unknown BLAS'}"

    def calls_for(self, case: Case) -> list[Call]:
        ops = {"gmm": self._gmm, "topk": self._topk}
        return ops[case["op"]](case) if case["op"] in ops and case["dtype"] == "f32" else []

    def _gmm(self, case: Case) -> list[Call]:
        a, b, dy, out, da, db = gmm_arrays(case, self._random)
        trans_b = "trans-b" in case["switches"]

        def gemms_of(group: int, rows: slice) -> list[Gemm]:
            matrix = b[group].T if trans_b else b[group]
            left, right = (dy[rows], a[rows]) if trans_b else (a[rows], dy[rows])
            return [(a[rows], matrix, out[rows]), (dy[rows], matrix.T, da[rows]), (left.T, right, db[group])]

        bounds = pairwise([0, *accumulate(case["group_sizes"])])
        groups = [gemms_of(group, slice(start, end)) for group, (start, end) in enumerate(bounds)]
        # In training, dy does not exist until the forward pass is over.
        forward = [gemms[0] for gemms in groups]
        backward = [gemm for gemms in groups for gemm in gemms[1:]]
        dense = gemms_of(0, slice(None))

        def in_parallel() -> None:
            with self._blas.limit(limits=1):
                self._pool.for_each(run_gemm, forward)
                self._pool.for_each(run_gemm, backward)

        return [
            Call("both", "loop of matmul, on the threads of BLAS", lambda: run_gemms(forward + backward)),
            Call("both", "matmul, one product a thread", in_parallel),
            Call(FLOOR, "dense", lambda: run_gemms(dense)),
        ]

    def _topk(self, case: Case) -> list[Call]:
        scores, k = topk_scores(case, self._random), case["shape"]["k"]
        chosen = np.empty_like(scores[:, :k], dtype=np.intp)
        step = max(1, BLOCK_SCORES // scores[0].size)
        blocks = [slice(start, start + step) for start in range(0, len(scores), step)]

        def select(rows: slice) -> NDArray[np.intp]:
            best = np.argpartition(scores[rows], -k, axis=1)[:, -k:]
            if case["variant"] != "best-first":
                return best
            order = np.argsort(np.take_along_axis(scores[rows], best, axis=1), axis=1)[:, ::-1]
            return np.take_along_axis(best, order, axis=1)

        def fill(rows: slice) -> None:
            chosen[rows] = select(rows)

        return [
            Call("forward", "argpartition, one call on one thread", lambda: select(slice(None))),
            Call(
                "forward",
                "argpartition, blocks of rows on all threads",
                lambda: self._pool.for_each(fill, blocks),
            ),
        ]


def make_peer(run: Run) -> Peer:
    calls = NumpyCalls(run)
    return Peer(calls.version(), calls.calls_for, CpuTimer(run))
