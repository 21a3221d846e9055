"""A peer: another library's ways to do the benchmark's cases, and their times."""

import gc
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

Json = dict[str, Any]
Case = Json

# In place of a pass's name: a call that only shows how fast the library moves the data, or multiplies.
FLOOR = "floor"

# Passes that are backreel's other ways to do a pass, and so are compared with the same calls.
SAME_WORK_AS = {"direct": ["forward"], "composed": ["forward", "both"], "checkpointed": ["captured", "eager"]}

# The turns of a call that is timed alone, with its warm-up.
TURNS_ALONE = 10


@dataclass
class Run:
    """What the benchmark announces before its first case, and where it is."""

    device: str
    seed: int
    threads: int
    cpu_turn_seconds: float
    gpu_turn_seconds: float
    program: Path
    process_id: int


@dataclass
class Call:
    """One way to do a pass. Where there are several, the fastest counts."""

    pass_name: str
    name: str
    run: Callable[[], object]
    # What else there is to report once it has been timed.
    extra_fields: Callable[[], Json] = dict
    error: str | None = None
    # Entered around each turn, untimed.
    settings: Callable[[], AbstractContextManager[object]] = nullcontext
    # It needs the device's memory to itself. So it has all its turns at once, within one entry of `settings`,
    # before the benchmark's first.
    is_alone: bool = False


class Timer(Protocol):
    def time(self, call: Callable[[], object], last_time: float | None) -> float:
        """Gives the call its turn, and returns its microseconds."""

    def wait_until_idle(self) -> None: ...


def in_one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".splitlines()[:2])


class Peer:
    """Holds one case at a time. If the library fails on it, or on one of its calls, the results say why.

    `calls_for` makes a case's data, untimed, and returns no calls for a case that the library does not cover.
    """

    def __init__(
        self,
        version: str,
        calls_for: Callable[[Case], list[Call]],
        timer: Timer,
        empty_cache: Callable[[], None] = lambda: None,
    ) -> None:
        self.version = version
        self._calls_for, self._timer, self._empty_cache = calls_for, timer, empty_cache
        self._samples: list[tuple[Call, list[float]]] = []
        self._error: str | None = None

    def has_case(self) -> bool:
        return bool(self._samples) or self._error is not None

    def set_up(self, case: Case) -> None:
        try:
            self._samples = [(call, []) for call in self._calls_for(case)]
            self._timer.wait_until_idle()
        except Exception as error:
            self._samples, self._error = [], in_one_line(error)
        for call, times in self._working():
            if call.is_alone:
                self._take_turns(call, times, TURNS_ALONE)
                self._free_memory()

    def time_turn(self) -> float:
        """Times each call, and returns the microseconds that they took."""
        for call, times in self._working():
            if not call.is_alone:
                self._take_turns(call, times, 1)
        return sum(times[-1] for call, times in self._working() if not call.is_alone)

    def result(self, pass_name: str) -> Json:
        if self._error is not None:
            return {"error": self._error}
        ways = [self._describe(call, times) for call, times in self._samples]
        comparable = [way for way in ways if is_comparable(way, pass_name)]
        result: Json = {"ways": ways}
        if timed := [(way["time_us"], way["call"]) for way in comparable if "time_us" in way]:
            result["time_us"], result["call"] = min(timed)
        else:
            result["error"] = comparable[0]["error"]
        if floors := [
            (way["time_us"], way["call"]) for way in ways if way["pass"] == FLOOR and "time_us" in way
        ]:
            result["floor_us"], result["floor"] = min(floors)
        if peaks := [way["memory_mib"]["peak"] for way in ways if "memory_mib" in way]:
            result["least_peak_mib"] = min(peaks)
        return result

    def release(self) -> None:
        self._samples, self._error = [], None
        self._free_memory()

    def _free_memory(self) -> None:
        gc.collect()
        self._empty_cache()

    def _take_turns(self, call: Call, times: list[float], count: int) -> None:
        try:
            with call.settings():
                for _ in range(count):
                    times.append(self._timer.time(call.run, times[-1] if times else None))
        except Exception as error:
            call.error = in_one_line(error)
            # It may have left work behind. A device that has failed shows in the next call's error.
            with suppress(RuntimeError):
                self._timer.wait_until_idle()

    def _working(self) -> list[tuple[Call, list[float]]]:
        return [(call, times) for call, times in self._samples if call.error is None]

    @staticmethod
    def _describe(call: Call, times: list[float]) -> Json:
        way = {"call": call.name, "pass": call.pass_name}
        if call.error is not None:
            return {**way, "error": call.error}
        # The first turn is the warm-up.
        return {**way, "time_us": statistics.median_high(times[1:]), **call.extra_fields()}


def is_comparable(way: Json, pass_name: str) -> bool:
    return way["pass"] in SAME_WORK_AS.get(pass_name, [pass_name])
