"""Cuts a plan into batches: sequences of launches that the host can submit without a wait.

    a; for 3: (b; swap x y); while f: c    ->    [a b b b]; while f: [c]
    for 2500: b                            ->    for 2500: [b] * 1024, and last [b] * 452

A batch is relative to the places and counters at its start, so one serves all of a loop's passes.
A run's numbers are the counter of the loop at each depth, and then the bits of each scalar.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeAlias

from gpudsl.base.integers import ceil_div
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.plan.execution_plan import Choose, Item, Order, Repeat, Swap, bodies_of
from gpudsl.interpreters.gpu.driver import Driver, Field, Prepared, Region, Template
from gpudsl.interpreters.gpu.places import Places

# A loop of known length waits for the device only after this many launches. That bounds the queue,
# and the time until Ctrl-C or a failure stops it.
_MOST_AHEAD = 1024

Launch: TypeAlias = tuple[int, Sequence[Template]]  # Its number in the plan, and its commands.


class Batch(NamedTuple):
    """Launches and swaps.

    Attributes:
        launches: Lists them, with loops unrolled.
        length: How many there are.
        moves: Each place that it changes, and the place whose memory that ends with.
        prepared: The driver's own way to submit it.
    """

    launches: Callable[[], Iterator[Launch]]
    length: int
    moves: dict[int, int]
    prepared: Prepared | None


class Passes(NamedTuple):
    """So many passes of a loop."""

    number: int
    steps: Steps


class Loop(NamedTuple):
    """Runs `first`, `middle` while that fits in `trips`, and then `last`, or until a flag is false.

    The host waits, and reads the flag in the place `flag`, once it is `most_ahead` launches ahead.
    """

    depth: int
    flag: int | None
    trips: int | None
    most_ahead: int
    first: Passes
    middle: Passes
    last: Passes


class Branch(NamedTuple):
    """Runs the first of `sides` if the flag in this place is true, and else the second."""

    flag: int
    sides: Sequence[Steps]


Steps: TypeAlias = Sequence[Batch | Loop | Branch]


def deepest(order: Order) -> int:
    """How deeply loops nest."""
    inner = (isinstance(x, Repeat) + deepest(body) for x in order for body in bodies_of(x))
    return max(inner, default=0)


class Batcher:
    """`templates` has the commands of each launch, for the places that a run starts with."""

    def __init__(
        self, driver: Driver, templates: Sequence[Sequence[Template]], places: Places
    ) -> None:
        self._driver, self._places = driver, places
        self._unroller = _Unroller(templates, places)

    def steps(self, order: Order, depth: int = 0) -> Steps:
        """`order`, which is inside `depth` loops, as batches and the control flow among them."""
        steps: list[Batch | Loop | Branch] = []
        for is_batch, items in groupby(order, lambda item: _length((item,)) is not None):
            if is_batch:
                steps.append(self._batch(tuple(items), depth))
            else:
                steps += [self._control(item, depth) for item in items]
        return steps

    def _control(self, item: Item, depth: int) -> Loop | Branch:
        if isinstance(item, Choose):
            sides = [self.steps(side, depth) for side in item.sides]
            return Branch(self._places.regions[item.flag].place, sides)
        assert isinstance(item, Repeat)
        flag = item.flag and self._places.regions[item.flag].place
        most_ahead = 0 if item.trips is None else 1 if item.is_slow else _MOST_AHEAD
        if item.trips and not item.is_slow and (length := _length(item.body)) is not None:
            count = ceil_div(_MOST_AHEAD, max(1, length))

            def passes(trips: int, after_first: tuple[Swap, ...] = ()) -> Passes:
                loop = Repeat(None, trips, item.body, after_first=after_first)
                return Passes(trips, [self._batch((loop,), depth)])

            middle, last = passes(count), passes(item.trips % count)
            first = passes(count, item.after_first) if item.after_first else middle
        else:
            middle = last = Passes(1, self.steps(item.body, depth + 1))
            first = Passes(1, [*middle.steps, *self.steps(item.after_first)])
        return Loop(depth, flag, item.trips, most_ahead, first, middle, last)

    def _batch(self, order: Order, depth: int) -> Batch:
        moves: dict[int, int] = {}
        length = sum(1 for _ in self._unroller.walk(order, moves, [0] * depth))
        launches = partial(self._unroller.launches, order, depth)
        templates = partial(_commands, launches)
        prepared = self._driver.prepare(templates, len(self._places.starts)) if length else None
        return Batch(launches, length, {x: y for x, y in moves.items() if x != y}, prepared)


def _commands(launches: Callable[[], Iterator[Launch]]) -> Iterator[Template]:
    return (template for _, templates in launches() for template in templates)


def _length(order: Order) -> int | None:
    """The launches of `order`, a pass counting for at least one. None if the host must wait."""
    total = 0
    for item in order:
        if isinstance(item, Choose):
            return None
        if isinstance(item, Repeat):
            if item.trips is None or (length := _length(item.body)) is None:
                return None
            if (item.trips - 1) * max(1, length) >= (1 if item.is_slow else _MOST_AHEAD):
                return None
            total += item.trips * max(1, length)
        total += isinstance(item, int)
    return total


class _Unroller:
    """Lists a batch's commands on demand, so that a linked plan does not grow with its loops."""

    def __init__(self, templates: Sequence[Sequence[Template]], places: Places) -> None:
        self._templates, self._regions = templates, places.regions

    def walk(self, order: Order, moves: dict[int, int], passes: list[int]) -> Iterator[int]:
        """The number of each launch in turn. Meanwhile `moves` and `passes` follow the run."""
        for item in order:
            if isinstance(item, int):
                yield item
            elif isinstance(item, Swap):
                a, b = (self._regions[Slot("temporary", number)].place for number in item)
                moves[a], moves[b] = moves.get(b, b), moves.get(a, a)
            else:
                assert isinstance(item, Repeat)
                for done in range(item.trips or 0):
                    body = item.body if done else (*item.body, *item.after_first)
                    passes.append(done)
                    yield from self.walk(body, moves, passes)
                    passes.pop()

    def launches(self, order: Order, depth: int) -> Iterator[Launch]:
        """Those of `order`, which is inside `depth` loops."""
        moves, passes = dict[int, int](), [0] * depth
        for number in self.walk(order, moves, passes):
            yield number, [_advanced(x, moves, passes) for x in self._templates[number]]


def _advanced(template: Template, moves: dict[int, int], passes: Sequence[int]) -> Template:
    """`template` as it is after some swaps, and so many passes of each loop around it."""
    command, regions, fields = template
    if not moves and not any(passes):
        return template
    regions = [Region(moves[x.place], *x[1:]) if x.place in moves else x for x in regions]
    fields = [Field(*x[:3], passes[x.number]) if x.number < len(passes) else x for x in fields]
    return Template(command, regions, fields)
