"""A call of PyTorch as a CUDA graph."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

from peer import Call

Result = TypeVar("Result")


def captured(run: Callable[[], Result]) -> Callable[[], Result]:
    """Runs it once to warm up. Each replay then returns the same tensors, with new values."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        with torch.cuda.graph(graph, stream=stream):
            outputs = run()

    # A graph does not own the tensors that it reads, so this keeps `run` and with it those.
    def replay(_owner: object = run) -> Result:
        graph.replay()
        return outputs

    return replay


def as_graph(call: Call) -> Call:
    """The same kernels, without the time that Python takes to queue the short ones."""
    replay = cache(lambda: captured(call.run))
    return Call(call.pass_name, f"{call.name} + graph", lambda: replay()(), settings=call.settings)
