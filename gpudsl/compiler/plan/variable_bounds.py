"""Finds the counters of loops whose bounds are affine in the counters around them.

    j = i + 1; flag = j < n                           for t in range(i, n - 1):
    while flag: f(j); j += 1; flag = j < n      ->      f(t + 1)

Such a counter is a scalar buffer. Symbolic execution finds what each of those holds: it supposes
that one is a new axis, and checks that a pass moves it by one and stops short of the same bound.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine, Axis
from gpudsl.compiler.fusion.launches import Launch, Slot, Storage
from gpudsl.compiler.plan.execution_plan import Order, Repeat, Swap, bodies_of, walk
from gpudsl.compiler.plan.induction import Induction

_FAR = 1 << 30  # Positions within this fit any device's indices, and their differences do too.

_Less: TypeAlias = frozenset[tuple[Affine, Affine]]  # If a bool is true, each pair ascends.
_State: TypeAlias = dict[Slot, Affine | _Less]


class Span(NamedTuple):
    """The passes of a loop are consecutive positions on `axis`, from `first` on."""

    axis: int
    first: Affine


class VariableBounds:
    """The analysis of one loop, whose `kernels` go by the numbers of their `launches`.

    Attributes:
        spans: For each inner loop that has such a counter.
        held: For each launch, what the scalar buffers hold before it, by the kernel's numbers.
    """

    def __init__(
        self,
        loop: Repeat,
        kernels: Mapping[int, k.Kernel],
        launches: Sequence[Launch],
        storage: Callable[[Slot], Storage],
        induction: Induction,
    ) -> None:
        self._kernels, self._launches, self._storage = kernels, launches, storage
        self._induction = induction
        self.spans: dict[Repeat, Span] = {}
        self.held: dict[int, dict[int, Affine]] = {}
        if any(isinstance(x, Repeat) and x.trips is None for x in walk(loop.body)):
            self._run(loop.body, {})

    def _run(self, order: Order, state: _State) -> _State:
        """The state after `order`."""
        for item in order:
            if isinstance(item, int):
                state = self._launch(item, state)
            elif isinstance(item, Swap):
                one, other = (Slot("temporary", number) for number in item)
                state = {{one: other, other: one}.get(x, x): fact for x, fact in state.items()}
            else:
                entry, changed = state, set(self._changed((item,)))
                state = {slot: fact for slot, fact in entry.items() if slot not in changed}
                if not (isinstance(item, Repeat) and self._find_span(item, entry, state)):
                    for body in bodies_of(item):
                        self._run(body, state)
        return state

    def _changed(self, order: Order) -> Iterator[Slot]:
        for item in walk(order):
            if isinstance(item, Swap):
                yield from (Slot("temporary", number) for number in item)
            elif isinstance(item, int):
                yield from (self._launches[item].buffers[x] for x in self._kernels[item].written())

    def _launch(self, number: int, state: _State) -> _State:
        kernel, launch = self._kernels[number], self._launches[number]
        before = {n: state[slot] for n, slot in enumerate(launch.buffers) if slot in state}
        held = self.held[number] = {n: x for n, x in before.items() if isinstance(x, Affine)}
        forms = self._induction.forms(kernel, launch.scalars, held, on_strips=False)
        tests: dict[int, _Less] = {}
        for value_id, (op, operands, _) in enumerate(kernel.values):
            if isinstance(op, k.Read) and isinstance(fact := before.get(op.buffer), frozenset):
                tests[value_id] = fact
            elif op == k.Apply("less") and all(x in forms for x in operands):
                tests[value_id] = frozenset([(forms[operands[0]], forms[operands[1]])])
            elif op == k.Apply("bitwise_and"):
                tests[value_id] = frozenset(pair for x in operands for pair in tests.get(x, ()))
        changed = set(self._changed((number,)))
        facts: dict[int, Affine | _Less] = {**forms, **tests}
        after = {slot: fact for slot, fact in state.items() if slot not in changed}
        for buffer, _, value in kernel.writes:
            nbytes, dtype = self._storage(slot := launch.buffers[buffer])
            if nbytes == dtype.itemsize and value in facts:
                after[slot] = facts[value]
        return after

    def _find_span(self, loop: Repeat, entry: _State, invariant: _State) -> bool:
        """Whether it has found one. If so, it has also run the body."""
        self.spans.pop(loop, None)
        tests, axes = loop.flag and entry.get(loop.flag), self._induction.axes
        if loop.flag is None or loop.trips is not None or not isinstance(tests, frozenset):
            return False
        for below, above in sorted(tests):
            (low, _), (_, high) = ends = below.bounds(axes), above.bounds(axes)
            if low >= high or max(abs(x) for pair in ends for x in pair) >= _FAR:
                continue
            for start, origin, sign in ((below, low, 1), (above, high, -1)):
                for slot in (x for x in entry if entry[x] == start and x not in invariant):
                    counter = Affine(((axis := len(axes), sign),), origin)
                    axes.append(Axis(high - low, None))
                    after = self._run(loop.body, invariant | {slot: counter})
                    following, again = (
                        counter._replace(constant=origin + sign),
                        after.get(loop.flag),
                    )
                    test = (following, above) if sign > 0 else (below, following)
                    if (
                        after.get(slot) == following
                        and isinstance(again, frozenset)
                        and test in again
                    ):
                        first = Affine.weighted([(start, sign)], -sign * origin)
                        self.spans[loop] = Span(axis, first)
                        return True
        return False
