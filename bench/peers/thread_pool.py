"""Runs independent calls side by side, for the peers that let go of the interpreter's lock."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")


class JobPool:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._executor = ThreadPoolExecutor(threads)

    def share_out(self, work: Callable[[Job], object], jobs: Sequence[Job]) -> None:
        """Each thread, the caller's included, takes the next job when it is free."""
        remaining = iter(jobs)

        def work_until_done() -> None:
            for job in remaining:
                work(job)

        others = [self._executor.submit(work_until_done) for _ in range(self._threads - 1)]
        work_until_done()
        for other in others:
            other.result()
