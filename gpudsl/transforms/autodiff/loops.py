"""The derivatives of loops.

In forward mode the tangents join the state. In reverse mode a second loop goes through the passes
from the last to the first. Its state is the cotangents of the first loop's state, and a running sum
for each invariant. If the number of passes is known, the first loop stacks what the second needs.
Otherwise, or if the stacks would be huge, the second computes it again from checkpoints.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpudsl.graph import node
from gpudsl.graph.node import Node, apply
from gpudsl.tensor.axes import slice_axis
from gpudsl.transforms.autodiff.checkpointing import PLACES, reverse_from_checkpoints
from gpudsl.transforms.autodiff.cotangents import Sum
from gpudsl.transforms.autodiff.deferring import Deferred, without_products
from gpudsl.transforms.autodiff.invariants import split_invariants
from gpudsl.transforms.autodiff.linearising import Active, Dual, Mode, or_zeros, tangent_placeholder
from gpudsl.transforms.autodiff.regions import with_pullback
from gpudsl.transforms.autodiff.residuals import choose_residuals, nbytes
from gpudsl.transforms.autodiff.transposing import Tangents
from gpudsl.transforms.control import Counter, integer, passes_of, repeat, repeat_while
from gpudsl.transforms.dependence import carried, dependence, mask_of, members, through
from gpudsl.transforms.replay import LANES, Body, Closure, enclosed, placeholder, used_inputs
from gpudsl.transforms.stacks import read, stack_from, written

_MOST_STACKED_BYTES = 2 << 30


class _Loop(NamedTuple):
    """A loop whose `body` takes the number of a pass and then `operands`, the state first.

    Attributes:
        varied: The values of the state that need tangents.
        constants: The other operands that have tangents.
    """

    trips: int | None
    body: Body
    operands: list[Dual]
    varied: list[int]
    constants: list[int]

    @property
    def state(self) -> list[Node]:
        """The initial one."""
        return [x.primal for x in self.operands[: len(self.body.graph.outputs)]]

    @property
    def captured(self) -> list[Node]:
        """The operands that do not change."""
        return [x.primal for x in self.operands[len(self.body.graph.outputs) :]]

    def advance(self, number: Node, state: Sequence[Node]) -> list[Node]:
        """The state after one more pass."""
        return self.body(number, *state, *self.captured)


def loop_rule(step: Active) -> list[Dual]:
    """The results of a loop, with their tangents."""
    trips, body, skipped = passes_of(step.visit, step.primals)
    operands = list(map(Dual, step.primals, step.tangents))[len(skipped) :]
    count = len(body.graph.outputs)
    if trips == 0:
        return [*map(Dual, skipped), *operands[:count]]
    if step.mode.is_reverse:
        before, body = split_invariants(
            body, [integer(0), *(x.primal for x in operands)], count + 1
        )
        every = (1 << len(before.graph.outputs)) - 1
        operands[count:] = step.mode.linearise(before, operands[count:], every)
    outputs = dependence(body.graph, differential=True).outputs
    reach = carried([mask >> 1 for mask in outputs], len(operands))
    active = mask_of(x.tangent for x in operands)
    useful = [k for k in members(through(step.useful >> len(skipped), reach)) if reach[k] & active]
    loop = _Loop(
        trips, body, operands, [k for k in useful if k < count], [k for k in useful if k >= count]
    )
    return [*map(Dual, skipped), *(_reverse if step.mode.is_reverse else _forward)(step.mode, loop)]


def _forward(mode: Mode, loop: _Loop) -> list[Dual]:
    count, wanted = len(loop.state), sum(1 << k for k in loop.varied)

    def duals(values: Sequence[Node]) -> list[Dual]:
        tangents = dict(zip(loop.varied, values[count:], strict=True))
        return [Dual(x, tangents.get(k)) for k, x in enumerate(values[:count])]

    def flat(state: Sequence[Dual]) -> list[Node]:
        tangents = (or_zeros(state[k].tangent, state[k].primal) for k in loop.varied)
        return [*(x.primal for x in state), *tangents]

    def step(number: Node, values: list[Node]) -> list[Node]:
        inputs = [Dual(number), *duals(values), *loop.operands[count:]]
        return flat(mode.linearise(loop.body, inputs, wanted))

    return duals(repeat(loop.trips, step, flat(loop.operands[:count])))


class _TracedPass(NamedTuple):
    """One pass and its transpose, as nodes after the serial number `since`.

    From the `number` of the pass and its `state` comes the `following` state. From those and the
    backward loop's `carry` comes its next carry, `pulled`, whose own nodes follow `turned`.
    """

    since: int
    turned: int
    number: Node
    state: list[Node]
    following: list[Node]
    carry: list[Node]
    pulled: list[Node]

    def closure(self, results: Sequence[Node], *arguments: Node) -> Closure:
        """The function from the number of a pass, and `arguments`, to `results`."""
        return enclosed(results, [self.number, *arguments], self.since)


_Backward = Callable[[list[Node]], list[Node]]  # From the backward loop's first carry to its last.


def _reverse(mode: Mode, loop: _Loop) -> list[Dual]:
    if not loop.varied:
        return list(map(Dual, repeat(loop.trips, loop.advance, loop.state)))
    traced, order = _traced_pass(mode, loop), [*loop.varied, *loop.constants]
    results, backward = _from_stacks(loop, traced) or _from_checkpoints(loop, traced)
    tangents = [x.tangent if k in order else None for k, x in enumerate(loop.operands)]

    def pull_back(cotangents: Tangents, sums: dict[int, Sum]) -> None:
        starts = [*(cotangents[k] for k in loop.varied), *(sums[k].pop() for k in loop.constants)]
        for k, cotangent in zip(
            order, backward(list(map(or_zeros, starts, traced.carry))), strict=True
        ):
            if k in sums:
                sums[k].add(cotangent)

    return with_pullback(results, loop.varied, tangents, pull_back)


def _traced_pass(mode: Mode, loop: _Loop) -> _TracedPass:
    since, order = node.next_serial(), [*loop.varied, *loop.constants]
    number = placeholder(integer(0)) if loop.trips is None else node.leaf(Counter(loop.trips))
    state = list(map(placeholder, loop.state))
    active, wanted = sum(2 << k for k in order), sum(1 << k for k in loop.varied)
    tape = mode.record(loop.body, [number, *state, *loop.captured], active, wanted)
    turned = node.next_serial()
    carry = {k: tangent_placeholder(loop.operands[k].primal) for k in order}
    totals = {k + 1: carry[k] for k in loop.constants}
    pulled = tape.pull_back(list(map(carry.get, range(len(state)))), totals)
    return _TracedPass(
        since, turned, number, state, tape.outputs, [*carry.values()], [*pulled.values()]
    )


def _from_stacks(loop: _Loop, traced: _TracedPass) -> tuple[list[Node], _Backward] | None:
    """The loop's results and its transpose, if its residuals can be stacked."""
    if (trips := loop.trips) is None:
        return None
    since, turned, number, state, following, carry, pulled = traced
    pulled, deferred = list(pulled), dict[int, list[Deferred]]()
    for n in range(len(loop.varied), len(carry)):
        pulled[n], deferred[n] = without_products(pulled[n], carry[n])
    factors = list(
        dict.fromkeys(x for terms in deferred.values() for term in terms for x, _ in term.factors)
    )
    successors = dict(zip(state, following, strict=True))
    saved = choose_residuals([*pulled, *factors], successors, since, turned, number)
    if trips * nbytes({*saved, *factors}) > max(
        _MOST_STACKED_BYTES // LANES.get(), PLACES * nbytes(state)
    ):
        return None
    # A saved value of the state has a stack that is one longer, and starts with the initial value.
    # Place `i + 1` of it then has what pass `i` gives. Any other value of pass `i` is in place `i`.
    kept = [k for k, x in enumerate(state) if x in saved]
    places = {following[k]: (n, 1) for n, k in enumerate(kept)} | {
        state[k]: (n, 0) for n, k in enumerate(kept)
    }
    others = [x for x in saved if x not in places]
    places |= {x: (n, 0) for n, x in enumerate(others, len(kept))}
    forward = traced.closure([*following, *others], *state)

    def step(number: Node, values: list[Node]) -> list[Node]:
        results, after = forward(number, *values[: len(state)]), apply("add", number, 1)
        entries = [
            *((after, results[k]) for k in kept),
            *((number, x) for x in results[len(state) :]),
        ]
        stacks = zip(values[len(state) :], entries, strict=True)
        return [*results[: len(state)], *(written(stack, *entry) for stack, entry in stacks)]

    stacks = [stack_from(loop.state[k], trips + 1) for k in kept]
    stacks += _empty_stacks(others, trips)
    results = repeat(trips, step, [*loop.state, *stacks])
    stacks, emitted = results[len(state) :], [x for x in factors if x not in saved]
    reverse = traced.closure([*pulled, *emitted], *carry, *saved)

    def back(turn: Node, values: list[Node]) -> list[Node]:
        numbers = [apply("subtract", trips - 1 + shift, turn) for shift in range(2)]
        residuals = (read(stacks[n], numbers[shift]) for n, shift in map(places.__getitem__, saved))
        new = reverse(numbers[0], *values[: len(carry)], *residuals)
        pairs = zip(values[len(carry) :], new[len(carry) :], strict=True)
        return [*new[: len(carry)], *(written(stack, numbers[0], x) for stack, x in pairs)]

    def backward(first: list[Node]) -> list[Node]:
        last = repeat(trips, back, [*first, *_empty_stacks(emitted, trips)])
        stacked = {x: slice_axis(stacks[n], 0, slice(k, k + trips)) for x, (n, k) in places.items()}
        stacked |= zip(emitted, last[len(carry) :], strict=True)
        for n, terms in deferred.items():
            for term in terms:
                last[n] = term.added_to(last[n], [stacked[x] for x, _ in term.factors])
        return last[: len(carry)]

    return results[: len(state)], backward


def _empty_stacks(values: Sequence[Node], length: int) -> list[Node]:
    return [node.full(0, (length, *x.shape), x.dtype) for x in values]


def _from_checkpoints(loop: _Loop, traced: _TracedPass) -> tuple[list[Node], _Backward]:
    """The loop's results and its transpose, which runs again only what it reads of the state."""
    reverse = traced.closure(traced.pulled, *traced.state, *traced.carry)
    outputs, count = dependence(loop.body.graph, differential=False).outputs, len(loop.state)
    reach = carried([mask >> 1 for mask in outputs], len(loop.operands))
    used = used_inputs(reverse.body)
    read_back = mask_of(k + 1 in used for k in range(count))
    needed = [k for k in members(through(read_back, reach)) if k < count]

    def whole(part: Sequence[Node]) -> list[Node]:
        given = dict(zip(needed, part, strict=True))
        return [given.get(k, x) for k, x in enumerate(loop.state)]

    def advance(number: Node, part: list[Node]) -> list[Node]:
        following = loop.advance(number, whole(part))
        return [following[k] for k in needed]

    def counting(carry: list[Node]) -> list[Node]:
        return [*loop.advance(carry[-1], carry[:-1]), apply("add", carry[-1], 1)]

    if loop.trips is None:
        *results, passes = repeat_while(counting, [*loop.state, integer(0)])
    else:
        results, passes = repeat(loop.trips, loop.advance, loop.state), integer(loop.trips)

    def back(number: Node, part: list[Node], carry: list[Node]) -> list[Node]:
        return reverse(number, *whole(part), *carry)

    initial = [loop.state[k] for k in needed]
    return results, lambda first: reverse_from_checkpoints(passes, initial, advance, back, first)
