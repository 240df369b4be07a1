"""The programs that pull a cursor to its end: those of `collect`, `drain` and `fold`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from returns.result import Result

from gpudsl.effects.cursors import END, Cursor, unexpected_result
from gpudsl.effects.program import GPU, Forced, Pure, Then
from gpudsl.graph.node import next_serial


def collect(where: str | None, cursor: Cursor) -> GPU[Any]:
    """Lists the items, with their tensors computed."""
    return _listing(Forced(cursor.pull, where), [], where)


def drain(where: str | None, cursor: Cursor) -> GPU[Any]:
    """Computes the items' tensors, and keeps nothing."""
    return _listing(Forced(cursor.pull, where), None, where)


def _listing(pull: GPU[Any], items: list[Any] | None, where: str | None) -> GPU[Any]:
    def step(item: Any) -> GPU[Any]:
        if item is END:
            return Pure(items)
        if items is not None:
            items.append(item)
        return _listing(pull, items, where)

    return Then(pull, step, True, where)


def fold(f: Callable[[Any, Any], Any], init: Any, where: str | None, cursor: Cursor) -> GPU[Any]:
    """Accumulates the items, and computes the accumulator's tensors as it goes."""
    return _Fold(f, cursor.pull, where).loop(-math.inf, init)


class _Fold(NamedTuple):
    f: Callable[[Any, Any], Any]
    pull: GPU[Any]
    where: str | None

    def loop(self, serial: float, accumulator: Any) -> GPU[Any]:
        return Then(self.pull, partial(self.step, serial, accumulator), True, self.where)

    def step(self, serial: float, accumulator: Any, item: Any) -> GPU[Any]:
        """If no tensor has been built since `serial`, the accumulator is not searched for one.

        Or a fold into a growing table of plain values would take quadratic time.
        """
        if item is END:
            return Pure(accumulator)
        new = self.f(accumulator, item)
        if isinstance(new, Result) and not isinstance(accumulator, Result):
            raise unexpected_result("fold")
        if not isinstance(new, GPU) and (now := next_serial()) == serial + 1:
            return self.loop(now, new)
        computing = Forced(new if isinstance(new, GPU) else Pure(new), self.where)
        return Then(computing, lambda new: self.loop(next_serial(), new), True, self.where)
