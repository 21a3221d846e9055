#!/usr/bin/env python3
"""Times each op of backreel.torch beside the same call in C++, on tiny inputs and on large ones."""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import backreel as br
from calls import OPS, Op, Sizes

# Makes that many calls.
Way = Callable[[int], object]

# Too few to fill a GPU's queue of launches, so the host's time shows alone.
TINY_CALLS = 40
TINY_TURNS, LARGE_TURNS, LARGE_TURN_SECONDS = 101, 11, 0.03


class Cpp:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path.resolve()))
        self._library.add_input.argtypes = [ctypes.c_void_p, ctypes.c_bool]
        self._library.call.argtypes = [ctypes.c_char_p, ctypes.c_int, ctypes.c_bool]
        ctypes.pythonapi.PyCapsule_GetPointer.restype = ctypes.c_void_p

    def way(self, name: str, inputs: list[Tensor], *, has_backward: bool = False) -> Way:
        self._library.clear_inputs()
        for x in inputs:
            capsule = ctypes.py_object(x.detach().__dlpack__())
            self._library.add_input(
                ctypes.pythonapi.PyCapsule_GetPointer(capsule, b"dltensor"), x.requires_grad
            )
            ctypes.pythonapi.PyCapsule_SetName(capsule, b"used_dltensor")
        return lambda count: self._library.call(name.encode(), count, has_backward)


def repeated(function: Callable[..., object], *arguments: object) -> Way:
    def way(count: int) -> None:
        for _ in range(count):
            function(*arguments)

    return way


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds_each(ways: list[Way], count: int, turns: int, *, waits: bool) -> list[float]:
    """The ways take turns, and the first turn warms up."""
    samples: list[list[float]] = [[] for _ in ways]
    for _ in range(turns + 1):
        for way, own in zip(ways, samples, strict=True):
            wait()
            start = time.perf_counter()
            way(count)
            if waits:
                wait()
            own.append((time.perf_counter() - start) / count)
    return [statistics.median(own[1:]) for own in samples]


def tracked(inputs: list[Tensor]) -> list[Tensor]:
    return [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]


def measure_tiny(name: str, op: Op, inputs: list[Tensor], cpp: Cpp) -> None:
    def added(given: list[Tensor], *others: Way) -> list[float]:
        base, *times = seconds_each([cpp.way(name, given), *others], TINY_CALLS, TINY_TURNS, waits=False)
        return [base, *(one - base for one in times)]

    own = [br.tensor(x, device=x.device.type) for x in inputs]
    figures = added(
        inputs, repeated(op.native, *own), repeated(op.native, *inputs), repeated(op.in_torch, *inputs)
    )
    if op.has_gradient:
        figures += added(tracked(inputs), repeated(op.in_torch, *tracked(inputs)))[1:]
    print(f"{name:22}" + "".join(f"{1e6 * figure:12.1f}" for figure in figures))


def measure_large(name: str, op: Op, sizes: Sizes, inputs: list[Tensor], cpp: Cpp) -> None:
    call: Callable[[], object] = partial(op.in_torch, *inputs)
    if op.has_gradient:
        leaves = tracked(inputs)
        dy = torch.randn_like(op.in_torch(*inputs))
        inputs = [*leaves, dy]

        def both() -> object:
            return torch.autograd.grad(op.in_torch(*leaves), [x for x in leaves if x.requires_grad], dy)

        call = both
    ways = [cpp.way(name, inputs, has_backward=op.has_gradient), repeated(call)]
    count = max(round(LARGE_TURN_SECONDS / seconds_each(ways, 1, 1, waits=True)[0]), 1)
    base, ours = seconds_each(ways, count, LARGE_TURNS, waits=True)
    print(
        f"{name:22}{'x'.join(map(str, sizes)):24}{1e3 * base:12.3f}{1e3 * ours:12.3f}{ours / base - 1:+12.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="libcpp_calls.so")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda", help="the CPU has only the tiny calls"
    )
    parser.add_argument("--op", choices=list(OPS), nargs="+", default=list(OPS))
    arguments = parser.parse_args()
    cpp = Cpp(arguments.library)

    def draw(op: Op, sizes: Sizes) -> list[Tensor]:
        # Not around the timed calls, since a device context is a mode, which they would have to go through.
        with torch.device(arguments.device):
            return op.inputs(*sizes)

    titles = ("C++, us", "+ Tensors", "+ PyTorch's", "+ .torch", "+ tracked")
    print(f"{'':22}" + "".join(f"{title:>12}" for title in titles))
    for name in arguments.op:
        measure_tiny(name, OPS[name], draw(OPS[name], OPS[name].tiny), cpp)
    if arguments.device == "cpu":
        return
    print(f"\n{'':46}{'C++, ms':>12}{'.torch, ms':>12}")
    for name in arguments.op:
        for sizes in OPS[name].large:
            measure_large(name, OPS[name], sizes, draw(OPS[name], sizes), cpp)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
