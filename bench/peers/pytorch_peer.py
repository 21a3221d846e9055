"""PyTorch as a peer, timed by the method of bench/harness/machines/."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from cpu_timer import CpuTimer
from peer import Peer, Run
from pytorch_calls import calls_for

SHORT_MICROSECONDS = 1000


class GpuTimer:
    def __init__(self, device: torch.device, turn_seconds: float) -> None:
        torch.cuda.set_device(device)
        self._turn_seconds = turn_seconds
        self._stream = torch.cuda.current_stream()
        self._l2_flush_buffer = torch.empty((256 << 20) // 4, dtype=torch.int32, device=device)
        self._start = torch.cuda.Event(enable_timing=True)
        self._stop = torch.cuda.Event(enable_timing=True)

    def time(self, call: Callable[[], object], last_time: float | None) -> float:
        """By the rule of time_repeatedly in bench/harness/measure.h."""
        # This process has just been woken, which would count against a short call.
        if last_time is not None and last_time < SHORT_MICROSECONDS:
            self._time_once(call)
        times = [self._time_once(call)]
        while sum(times) < 1e6 * self._turn_seconds:
            times.append(self._time_once(call))
        return statistics.median_high(times[len(times) // 2 :])

    def wait_until_idle(self) -> None:
        self._stream.synchronize()

    def _time_once(self, call: Callable[[], object]) -> float:
        self._l2_flush_buffer.zero_()
        self._start.record(self._stream)
        call()
        self._stop.record(self._stream)
        self._stream.synchronize()
        return 1000 * float(self._start.elapsed_time(self._stop))


def empty_gpu_cache() -> None:
    # A device that has failed shows in the next case's results.
    with suppress(RuntimeError):
        torch.cuda.empty_cache()


def make_peer(run: Run) -> Peer:
    torch.manual_seed(run.seed)
    device = torch.device(run.device)
    version, calls_on_device = str(torch.__version__), partial(calls_for, device=device)
    if device.type == "cuda":
        return Peer(version, calls_on_device, GpuTimer(device, run.gpu_turn_seconds), empty_gpu_cache)
    torch.set_num_threads(run.threads)
    return Peer(version, calls_on_device, CpuTimer(run))
