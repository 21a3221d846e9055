"""Runs independent calls in parallel, for the peers that release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._executor = ThreadPoolExecutor(threads)

    def for_each(self, work: Callable[[Item], object], items: Sequence[Item]) -> None:
        """Each thread, the caller's included, takes the next item when it is free."""
        remaining = iter(items)

        def work_until_done() -> None:
            for item in remaining:
                work(item)

        others = [self._executor.submit(work_until_done) for _ in range(self._threads - 1)]
        work_until_done()
        for other in others:
            other.result()
