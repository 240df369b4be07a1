"""Narrows masked work to the range of its mask, on any device.

    where(arange(n) < k, f(x), 0)

A mask that compares positions holds for a stretch of the loop, and so for all or none of the lanes
of nearly every vector. The work that only one side of a `where` needs, its loads included, is put
under a branch that skips it where no lane takes that side. The result is the same.
"""

from collections import defaultdict
from collections.abc import Callable, Set

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.nest import Loop
from gpudsl.compiler.loops.builder import Accumulator
from gpudsl.compiler.schedule.context import EmitterContext

_LEAST_SKIPPED_COST = 3  # In additions: about that of the test and the branch.
_LEAST_COST_IF_NARROWED = 24  # A loop that is cut to its mask's range has little left to skip.
_CONNECTIVES = k.Apply("bitwise_and"), k.Apply("bitwise_or"), k.Apply("bitwise_invert")
_DEEPEST_MASK = 5


class Masking:
    """Finds the work that a kernel's selects can defer. The loops over `narrowed` have less.

    Attributes:
        deferred: The values that only `emit` evaluates, when it is given their select.
    """

    def __init__(
        self, context: EmitterContext, root: Loop, narrowed: Set[int | None] = frozenset()
    ) -> None:
        self._context, self._values = context, context.kernel.values
        self._sides: dict[tuple[int, int], list[int]] = {}  # By a select's id and operand number.
        self.deferred: set[int] = set()
        selects = [
            (loop, value_id)
            for loop in root.walk()
            for value_id in loop.values()
            if self._values[value_id].op == k.Apply("where") and loop.axis is not None
            if self._is_range(self._values[value_id].operands[0], 0)
        ]
        users: dict[int, list[int]] = defaultdict(list)
        for value_id, value in enumerate(self._values if selects else ()):
            for operand in value.operands:
                users[operand].append(value_id)
        for write in context.kernel.writes:
            users[write.value].append(-1)
        for loop, select in selects:  # An inner select comes first, and keeps what it has taken.
            movable = {x for x in loop.values() if x < select and self._is_pure(x)}
            for number in (1, 2):
                result = self._values[select].operands[number]
                side = {result} if result in movable and users[result] == [select] else set()
                for value_id in sorted(movable, reverse=True) if side else ():
                    if side.issuperset(users[value_id]):
                        side.add(value_id)
                least = _LEAST_COST_IF_NARROWED if loop.axis in narrowed else _LEAST_SKIPPED_COST
                if sum(self._values[x].cost for x in side) >= least:
                    self._sides[select, number] = sorted(side - self.deferred)
                    self.deferred |= side

    def _is_pure(self, value_id: int) -> bool:
        return isinstance(
            self._values[value_id].op,
            k.Apply | k.Read | k.Gather | k.Position | k.Digits | k.Within,
        )

    def _is_range(self, mask: int, depth: int) -> bool:
        op, operands, _ = self._values[mask]
        if op in _CONNECTIVES or isinstance(op, k.Lookup | k.Table):
            return depth < _DEEPEST_MASK and all(self._is_range(x, depth + 1) for x in operands)
        slopes = (
            [self._context.kernel.slope(x) for x in operands] if op in k.COMPARISONS else [None]
        )
        return None not in slopes and any(slope and slope.terms for slope in slopes)

    def emit(self, value_id: int, evaluate: Callable[[int], None]) -> None:
        """Has `evaluate` emit a value, after any deferred values that it needs."""
        context, (_, operands, dtype) = self._context, self._values[value_id]
        for number in (n for n in (1, 2) if (value_id, n) in self._sides):
            side, b, holds = (
                self._sides[value_id, number],
                context.builder,
                context.terms[operands[0]],
            )
            with b.when((holds if number == 1 else holds ^ 1).any()):
                outside = dict(context.terms)
                # Pure work would otherwise be hoisted to its operands, out of the branch.
                for used in sorted(
                    {x for own in side for x in self._values[own].operands} - {*side}
                ):
                    if used not in self.deferred and outside[used].depth == len(b.blocks) - 2:
                        context.terms[used] = b.pin(outside[used])
                for own in side:
                    self.emit(own, evaluate)
                result = context.terms[operands[number]]
                found = Accumulator(context.zero(dtype).splat(result.lanes), outside_block=True)
                found.set(result)
                context.terms = outside
            context.terms[operands[number]] = found.get()
        evaluate(value_id)
