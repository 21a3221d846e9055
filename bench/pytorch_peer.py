"""Times PyTorch's calls a turn at a time, by the method of bench/machines/."""

import gc
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from pytorch_calls import FLOOR, SAME_WORK_AS, Call, Case, calls_for, in_one_line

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
    """Holds one case at a time. If PyTorch fails on it, or on one of its calls, the results say why."""

    def __init__(self, device_name: str, seed: int) -> None:
        torch.manual_seed(seed)
        self._device = torch.device(device_name)
        self._timer = GpuTimer(self._device) if self._device.type == "cuda" else CpuTimer()
        self._samples: list[tuple[Call, list[float]]] = []
        self._error: str | None = None

    def set_up(self, case: Case) -> None:
        self._error = None
        try:
            self._samples = [(call, []) for call in calls_for(case, self._device)]
            self._timer.wait_until_idle()
        except Exception as error:
            self._samples, self._error = [], in_one_line(error)

    def take_turn(self) -> float:
        """Times each call once, and returns the microseconds that they took."""
        working = [(call, times) for call, times in self._samples if call.error is None]
        self._wait_until_idle()
        for call, times in working:
            try:
                # This process has just been woken, which would count against a short call.
                if times and times[-1] < SHORT_MICROSECONDS:
                    self._timer.time(call.run)
                times.append(self._timer.time(call.run))
            except Exception as error:
                call.error = in_one_line(error)
        self._wait_until_idle()
        return sum(times[-1] for call, times in working if call.error is None)

    def result(self, pass_name: str) -> dict[str, Any]:
        if self._error is not None:
            return {"error": self._error}
        ways = [self._describe(call, times) for call, times in self._samples]
        rivals = [way for way in ways if way["pass"] in SAME_WORK_AS.get(pass_name, [pass_name])]
        result: dict[str, Any] = {"ways": ways}
        if timed := [(way["time_us"], way["call"]) for way in rivals if "time_us" in way]:
            result["time_us"], result["call"] = min(timed)
        else:
            result["error"] = rivals[0]["error"]
        if floors := [
            (way["time_us"], way["call"]) for way in ways if way["pass"] == FLOOR and "time_us" in way
        ]:
            result["floor_us"], result["floor"] = min(floors)
        if peaks := [way["memory_mib"]["peak"] for way in ways if "memory_mib" in way]:
            result["least_peak_mib"] = min(peaks)
        return result

    def release(self) -> None:
        self._samples = []
        gc.collect()
        # A device that has failed shows in the next case's results.
        with suppress(RuntimeError):
            torch.cuda.empty_cache()

    def _wait_until_idle(self) -> None:
        # A device that has failed shows in the calls' errors.
        with suppress(RuntimeError):
            self._timer.wait_until_idle()

    @staticmethod
    def _describe(call: Call, times: list[float]) -> dict[str, Any]:
        way = {"call": call.name, "pass": call.pass_name}
        if call.error is not None:
            return {**way, "error": call.error}
        # The first turn is the warm-up.
        return {**way, "time_us": statistics.median_high(times[1:]), **call.facts()}
