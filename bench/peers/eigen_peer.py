"""Eigen as a peer for gmm: builds eigen_peer.cpp for this processor, and calls it."""

import ctypes
import subprocess
from itertools import accumulate
from pathlib import Path

import numpy as np

from cpu_timer import CpuTimer
from numpy_data import gmm_arrays
from peer import Call, Case, Peer, Run


def build_beside(program: Path) -> Path:
    command = ["cmake", "--build", str(program.parent.parent), "--target", "eigen_peer"]
    if subprocess.run(command, capture_output=True).returncode != 0:
        raise OSError(f"'{' '.join(command)}' failed")
    return program.with_name("libeigen_peer.so")


def make_peer(run: Run) -> Peer:
    library = ctypes.CDLL(str(build_beside(run.program)))
    library.eigen_version.restype = ctypes.c_char_p
    library.eigen_gmm.restype = None
    library.eigen_gmm.argtypes = [*[ctypes.c_void_p] * 7, *[ctypes.c_int64] * 3, ctypes.c_bool, ctypes.c_int]
    random = np.random.default_rng(run.seed)

    def calls_for(case: Case) -> list[Call]:
        if case["op"] != "gmm" or case["dtype"] != "f32":
            return []
        groups, _, k, n = case["shape"].values()
        bounds = np.array([0, *accumulate(case["group_sizes"])], np.int64)
        # These pointers keep their arrays alive.
        pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (*gmm_arrays(case, random), bounds)]
        arguments = [*pointers, groups, k, n, "trans-b" in case["switches"], run.threads]
        return [Call("both", "one group a thread", lambda: library.eigen_gmm(*arguments))]

    return Peer(library.eigen_version().decode(), calls_for, CpuTimer(run))
