"""Times a peer's call on the CPU, while no other library's threads run."""

import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from peer import Run

IDLE_TIMEOUT_SECONDS = 0.5


def has_running_thread(process_id: int) -> bool:
    """Other than the one that asks."""
    for thread in Path(f"/proc/{process_id}/task").glob("*"):
        with suppress(OSError):  # The thread may have ended.
            state = (thread / "stat").read_text().rpartition(")")[2].split()[0]
            if state == "R" and int(thread.name) != threading.get_native_id():
                return True
    return False


@cache
def warn_once(warning: str) -> None:
    print(f"compare_with_peers: {warning}", file=sys.stderr)


class CpuTimer:
    def __init__(self, run: Run) -> None:
        self._turn_seconds = run.cpu_turn_seconds
        self._process_ids = [os.getpid(), run.process_id]

    def time(self, call: Callable[[], object], last_time: float | None) -> float:
        """By the rule of time_repeatedly in bench/harness/measure.h."""
        self.wait_until_idle()
        times: list[float] = []
        end = time.perf_counter() + self._turn_seconds
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        self.wait_until_idle()
        return 1e6 * statistics.median_high(times[len(times) // 2 :])

    def wait_until_idle(self) -> None:
        """A pool's threads spin for a while after their work, and would take cores from the next call."""
        deadline = time.perf_counter() + IDLE_TIMEOUT_SECONDS
        while any(map(has_running_thread, self._process_ids)):
            if time.perf_counter() > deadline:
                warn_once("some threads never sleep, and slow the other libraries; is OMP_WAIT_POLICY set?")
                return
            time.sleep(0.001)
