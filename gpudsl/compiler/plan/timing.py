"""Adds up the time that each launch of a plan takes in one run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpudsl.compiler.plan.execution_plan import ExecutionPlan
from gpudsl.reports.profile import KernelTime


class Stopwatch:
    """Times one run, in which the host must wait for each launch."""

    def __init__(self, plan: ExecutionPlan) -> None:
        self._launches = plan.launches
        self._spent: dict[int, tuple[float, float, int]] = {}

    @contextmanager
    def timing(self, launch: int) -> Iterator[None]:
        """Adds the time spent in the block to the launch with this index."""
        start = time.perf_counter()
        yield
        first, seconds, count = self._spent.get(launch, (start, 0.0, 0))
        self._spent[launch] = first, seconds + time.perf_counter() - start, count + 1

    def times(self) -> list[KernelTime]:
        """The totals of the launches that have run."""
        return [
            KernelTime(x.summary, x.emitter, x.steps, start, seconds, count, count * x.nbytes)
            for number, (start, seconds, count) in self._spent.items()
            for x in [self._launches[number]]
        ]
