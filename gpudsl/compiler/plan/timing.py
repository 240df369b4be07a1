"""Adds up the time that each stage of a blueprint takes in one run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpudsl.compiler.plan.execution_plan import Blueprint
from gpudsl.reports.plan import KernelTime


class Stopwatch:
    """For one run, in which the host waits for each launch."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._stages = blueprint.stages
        self._spent: dict[int, tuple[float, float, int]] = {}

    @contextmanager
    def timing(self, stage: int) -> Iterator[None]:
        """Around one launch."""
        start = time.perf_counter()
        yield
        first, seconds, launches = self._spent.get(stage, (start, 0.0, 0))
        self._spent[stage] = first, seconds + time.perf_counter() - start, launches + 1

    def times(self) -> list[KernelTime]:
        """Of the stages that have run."""
        return [
            KernelTime(x.summary, x.emitter, x.steps, start, seconds, count, count * x.nbytes)
            for number, (start, seconds, count) in self._spent.items()
            for x in [self._stages[number]]
        ]
