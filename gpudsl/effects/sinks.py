"""The programs that pull a cursor to its end: those of `collect`, `drain` and `fold`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpudsl.base import trees
from gpudsl.effects.cursors import END, Cursor
from gpudsl.effects.program import GPU, Forced, Pure, Then

# An accumulator that had no lazy tensor is searched again after one item for so many of its parts.
# Or a fold into a growing table of plain values would take quadratic time.
_PARTS_PER_ITEM = 64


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
    return _Fold(f, cursor.pull, where).loop(0, init)


class _Fold(NamedTuple):
    f: Callable[[Any, Any], Any]
    pull: GPU[Any]
    where: str | None

    def loop(self, skips: int, accumulator: Any) -> GPU[Any]:
        return Then(self.pull, partial(self.step, skips, accumulator), True, self.where)

    def step(self, skips: int, accumulator: Any, item: Any) -> GPU[Any]:
        if item is END:
            return Pure(accumulator)
        if isinstance(new := self.f(accumulator, item), GPU):
            return Then(Forced(new, self.where), partial(self.loop, 0), True, self.where)
        if skips:
            return self.loop(skips - 1, new)
        return Then(Forced(Pure(new), self.where), partial(self.searched, new), True, self.where)

    def searched(self, before: Any, after: Any) -> GPU[Any]:
        return self.loop(trees.size(after) // _PARTS_PER_ITEM if after is before else 0, after)
