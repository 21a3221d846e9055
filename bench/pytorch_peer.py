"""Times PyTorch's calls a turn at a time, by the method of bench/machines/."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pytorch_calls import FLOOR, SAME_WORK_AS, Call, Case, calls_for

VERSION = str(torch.__version__)
SHORT_MICROSECONDS = 1000


class GpuTimer:
    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        self._stream = torch.cuda.current_stream()
        self._larger_than_cache = torch.empty((256 << 20) // 4, dtype=torch.int32, device=device)
        self._start = torch.cuda.Event(enable_timing=True)
        self._stop = torch.cuda.Event(enable_timing=True)

    def time(self, call: Callable[[], object]) -> float:
        self._larger_than_cache.zero_()
        self._start.record(self._stream)
        call()
        self._stop.record(self._stream)
        self._stream.synchronize()
        return 1000 * float(self._start.elapsed_time(self._stop))

    def wait_until_idle(self) -> None:
        self._stream.synchronize()


class CpuTimer:
    def time(self, call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return 1e6 * (time.perf_counter() - start)

    def wait_until_idle(self) -> None:
        """OpenMP's threads spin for a while after their work, and would slow the other process."""
        time.sleep(0.02)


class Peer:
    """Holds one case at a time. If PyTorch fails on it, its results say why."""

    def __init__(self, device_name: str, seed: int) -> None:
        torch.manual_seed(seed)
        self._device = torch.device(device_name)
        self._timer = GpuTimer(self._device) if self._device.type == "cuda" else CpuTimer()
        self._samples: dict[Call, list[float]] = {}
        self._error: str | None = None

    def set_up(self, case: Case) -> None:
        self._error = None
        with self._keeping_failure():
            self._samples = {call: [] for call in calls_for(case, self._device)}
            self._timer.wait_until_idle()

    def take_turn(self) -> float:
        """Times each call once, and returns the microseconds that they took."""
        with self._keeping_failure():
            self._timer.wait_until_idle()
            for call, times in self._samples.items():
                # This process has just been woken, which would count against a short call.
                if times and times[-1] < SHORT_MICROSECONDS:
                    self._timer.time(call.run)
                times.append(self._timer.time(call.run))
            self._timer.wait_until_idle()
        return sum(times[-1] for times in self._samples.values())

    def result(self, pass_name: str) -> dict[str, Any]:
        if self._error is not None:
            return {"error": self._error}
        result: dict[str, Any] = {}
        result["time_us"], result["call"] = min(self._medians(SAME_WORK_AS.get(pass_name, pass_name)))
        if floors := self._medians(FLOOR):
            result["floor_us"], result["floor"] = min(floors)
        return result

    def release(self) -> None:
        self._samples = {}
        with self._keeping_failure():
            torch.cuda.empty_cache()

    def _medians(self, pass_name: str) -> list[tuple[float, str]]:
        # The first turn is the warm-up.
        return [
            (statistics.median_high(times[1:]), call.name)
            for call, times in self._samples.items()
            if call.pass_name == pass_name
        ]

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._samples = {}
            self._error = f"{type(error).__name__}: {error}".splitlines()[0]
