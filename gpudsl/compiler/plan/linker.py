"""Joins the launches of a graph and of the bodies within it into one plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpudsl.compiler.fusion.launches import Fused, Launch, Nested, Slot
from gpudsl.graph.graph import Graph, Path
from gpudsl.graph.primitives import Loop


class Repeat(NamedTuple):
    """While `flag` is true: runs `body`, and then the temporaries of each pair trade places.

    So the body reads what it carries from one buffer and writes it to another, with no copy.
    Unless the plan has failed, that happens `trips` times, where this is given.
    """

    flag: Slot
    trips: int | None
    body: Order
    pairs: tuple[tuple[int, int], ...]


class Choose(NamedTuple):
    """Runs the first of `sides` if `flag` is true, and else the second."""

    flag: Slot
    sides: tuple[Order, ...]


Order: TypeAlias = tuple[int | Repeat | Choose, ...]  # An int is the number of a launch.


class Joiner:
    """Gathers launches, and numbers all of their temporaries in one series.

    Attributes:
        sizes: The bytes of each temporary.
        moments: In order, sets of temporaries that are in use together.
        twins: For a temporary that a loop carries, the one that it trades places with.
        flags: The temporaries that decide a loop or a branch.
    """

    def __init__(self, fuse: Callable[[Graph, int], Fused]) -> None:
        self._fuse = fuse
        self.launches: list[Launch] = []
        self.sizes: list[int] = []
        self.moments: list[list[int]] = []
        self.twins: dict[int, int] = {}
        self.flags: set[int] = set()

    def join(self, fused: Fused, outside: Mapping[Slot, Slot], within: Path = ()) -> Order:
        """Adds a graph. `outside` has its inputs and outputs, unless they are the plan's own."""
        first = len(self.sizes)
        self.sizes += fused.temporaries

        def renamed(slot: Slot) -> Slot:
            is_own = slot.kind == "temporary"
            return slot._replace(number=first + slot.number) if is_own else outside.get(slot, slot)

        order: list[int | Repeat | Choose] = []
        for each in fused.launches:
            if isinstance(each, Nested):
                inputs = {number: renamed(slot) for number, slot in each.inputs.items()}
                nested = each._replace(inputs=inputs, results=list(map(renamed, each.results)))
                order.append(self._nest(nested, within))
            else:
                order.append(len(self.launches))
                buffers, steps = map(renamed, each.buffers), (within + x for x in each.steps)
                self.launches.append(each._replace(buffers=tuple(buffers), steps=tuple(steps)))
                self._use(self.launches[-1].buffers)
        return tuple(order)

    def _nest(self, nested: Nested, within: Path) -> Repeat | Choose:
        op, inputs, results, at = nested
        flag, carried = inputs[0], len(results) if isinstance(op, Loop) else 0
        fused = [self._fuse(body, carried) for body in op.bodies]
        outputs, pairs = list(results), []
        for number in sorted(set(range(carried)) - fused[0].in_place):
            outputs[number] = Slot("temporary", len(self.sizes))
            self.sizes.append(self.sizes[results[number].number])
            pairs.append((results[number].number, outputs[number].number))
        self.twins.update(pairs)
        if flag.kind == "temporary":
            self.flags.add(flag.number)
        outside = {Slot("input", number): slot for number, slot in inputs.items()}
        outside |= {Slot("output", number): slot for number, slot in enumerate(outputs)}
        self._use(list(outside.values()))
        bodies = tuple(self.join(body, outside, (*within, at, k)) for k, body in enumerate(fused))
        self._use(list(outside.values()))
        if isinstance(op, Loop):
            return Repeat(flag, op.trips, bodies[0], tuple(pairs))
        return Choose(flag, bodies)

    def _use(self, slots: Sequence[Slot]) -> None:
        self.moments.append([slot.number for slot in slots if slot.kind == "temporary"])
