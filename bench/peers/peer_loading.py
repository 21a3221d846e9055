"""Finds the peers that are installed, and configures their threads for a fair comparison."""

import importlib
import os

from peer import Peer, Run, in_one_line

# Each module has a make_peer. Some take seconds to import, which help and bad flags need not wait for.
GPU_MODULES = {"PyTorch": "pytorch_peer"}
# PyTorch loads last, or its BLAS would take the place of the one that Faiss was built with.
CPU_MODULES = {"NumPy": "numpy_peer", "Eigen": "eigen_peer", "Faiss": "faiss_peer", **GPU_MODULES}


def prepare_environment(threads: int) -> None:
    """The libraries read it as they load."""
    for library in ("OMP", "MKL", "OPENBLAS"):
        os.environ[f"{library}_NUM_THREADS"] = str(threads)
    # OpenBLAS chooses its best kernel by itself.
    for override in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(override, None)
    # Idle threads spin for about 20 ms: still longer than any pause in a turn, but every turn waits it out.
    os.environ.setdefault("KMP_BLOCKTIME", "20")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "26")


def load_peers(run: Run) -> tuple[dict[str, Peer], dict[str, str]]:
    """The peers by name, and for each that is absent the reason."""
    prepare_environment(run.threads)
    peers, absent = {}, {}
    for name, module in (CPU_MODULES if run.device == "cpu" else GPU_MODULES).items():
        try:
            peers[name] = importlib.import_module(module).make_peer(run)
        except (ImportError, OSError) as error:
            absent[name] = in_one_line(error)
    return peers, absent
