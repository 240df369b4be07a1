"""Masks the products with zero in a loop's body, so that a CPU can narrow the loops over them.

    sum(a * where(m, x, 0))    ->    sum(where(m | ~is_finite(a), a * where(m, x, 0), 0))
    y - a * where(m, x, 0)     ->    where(m | ~is_finite(a) | has_negative_zero(y), y - ..., y)
    where(m, sum(t), 0)        ->    where(m, sum(where(m, t, 0)), 0)

That is how a triangular loop is written over whole arrays. No result changes: `a * 0` is a zero
unless `a` is infinite or NaN, and adding a zero changes nothing but -0. `summaries.py` answers
those two questions. If a vector's zeros come from no such mask, its ends are found at run time.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from gpudsl.base.dtypes import BOOL, I64, is_float
from gpudsl.compiler.lower.carries import NewCarries
from gpudsl.compiler.lower.demand import add_mask, find_demands, is_position_mask
from gpudsl.compiler.lower.facts import behind_reshapes, behind_views, squeezed
from gpudsl.compiler.lower.hoisting import hoist_invariants
from gpudsl.compiler.lower.ops import DynamicUpdate
from gpudsl.compiler.lower.summaries import Summaries
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Call, Constant, Gather, Input, Iota, Loop, Map, Reduce, View
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.passes.calls import inline_call

# With fewer elements there is too little to skip. An update needs more tests than a sum.
_LEAST_TERMS, _LEAST_UPDATED = 256, 1 << 12
_LEAST_SHARE = 4  # Only work of at least a quarter of the body's largest value is narrowed.
_LEAST_PASSES = 8  # Fewer do not pay for reading the inputs once more.
_DEEPEST = 8  # Of the arithmetic through which zeros are followed.


class _Support(NamedTuple):
    """A product is zero where the step `source` is, as seen through `views`.

    That holds while the other `factors` are finite, and the `divisors` neither zero nor NaN.
    """

    source: int
    views: tuple[Step, ...] = ()
    factors: tuple[int, ...] = ()
    divisors: tuple[int, ...] = ()


def inline_masked_products(graph: Graph) -> Graph:
    """`graph` with those products of a matrix and a vector inlined that may then be narrowed."""

    def in_loop(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Loop)
        rules = [Rule(Call, _Narrowing(rewriter, step).inline), Rule(Loop, in_loop)]
        return rewriter.keep(step._replace(op=Loop(rewriter.body(0, rules), step.op.trips)))

    return rewrite(graph, [Rule(Loop, in_loop)])


def narrow_masked_products(graph: Graph) -> Graph:
    """`graph` after the rules of this module, in each loop. Products must have been inlined."""
    loops: list[_Narrowing] = []

    def in_loop(rewriter: Rewriter, step: Step) -> Replacement:
        loops.append(loop := _Narrowing(rewriter, step))
        rules = [Rule(Reduce, loop.sum), Rule(Map, loop.update), Rule(Map, loop.gather)]
        body = rewriter.body(0, [*rules, Rule(Loop, in_loop)], loop.carries.outputs)
        return loop.carries.add_loop(rewriter, body)

    narrowed = rewrite(graph, [Rule(Loop, in_loop)])
    return hoist_invariants(narrowed) if any(loop.has_fired for loop in loops) else graph


class _Narrowing:
    """The rules for the body of the loop `step`. Steps are named by their old positions."""

    def __init__(self, outer: Rewriter, step: Step) -> None:
        assert isinstance(step.op, Loop)
        self.body, self.steps, self.trips = step.op.body, step.op.body.steps, step.op.trips
        self.carries = NewCarries(step)
        self.summaries = Summaries(self.body, self.carries)
        self.demands, self.has_fired = find_demands(self.body), False
        self.filled = {  # The carries that start as zeros, and are set a part at a time.
            number
            for number, output in enumerate(self.body.outputs)
            if _is_zero(outer.steps, step.operands[number])
            if isinstance(self.steps[behind_reshapes(self.steps, output)].op, DynamicUpdate)
        }

    def inline(self, rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Call)
        is_by_vector = step.op.name == "matmul" and 1 in step.shape[-2:]
        if is_by_vector and self._is_active(rewriter):
            operands = self.steps[rewriter.position].operands
            vectors = [x for x in operands if len(squeezed(self.steps[x].shape)) == 1]
            if self.demands[rewriter.position] or any(map(self._suggests_zeros, vectors)):
                return inline_call(rewriter, step)
        return rewriter.keep(step)

    def sum(self, rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Reduce)
        if step.op.monoid != "sum" or not self._is_active(rewriter):
            return None
        (terms,) = self.steps[rewriter.position].operands
        shape = self.steps[terms].shape
        is_long = math.prod(shape[axis] for axis in step.op.axes) >= _LEAST_TERMS // 4
        if not (is_long and self._is_worth(terms, _LEAST_TERMS)):
            return None
        has_mask = self.steps[terms].op == Map("where")
        masks = [] if has_mask else [self._mask(rewriter, x) for x in self._supports(terms)]
        demand = self.demands[rewriter.position]
        if demand and (used := add_mask(rewriter, demand)) is not None:
            masks += rewriter.expand(lambda x: [node.broadcast(x, shape)], used)
        if not masks:
            return None
        zero = rewriter.full(0, (), step.dtype)
        kept = self._select(rewriter, masks, step.operands[0], zero)
        return rewriter.add(step.op, [kept], *step.type)

    def update(self, rewriter: Rewriter, step: Step) -> Replacement:
        is_sum = step.op in (Map("add"), Map("subtract")) and self._is_active(rewriter)
        if not (is_sum and self._is_worth(rewriter.position, _LEAST_UPDATED)):
            return None
        base, change = self.steps[rewriter.position].operands
        is_stored = isinstance(
            self.steps[behind_reshapes(self.steps, base)].op, Input | DynamicUpdate
        )
        is_signed = is_float(step.dtype)
        if not is_stored or (is_signed and not self.summaries.has("negative zero", base)):
            return None
        if not (self.steps[base].shape and (supports := self._supports(change))):
            return None
        flags = [self.summaries.add(rewriter, "negative zero", base)] if is_signed else []
        masks = [self._mask(rewriter, x, *flags) for x in supports]
        return self._select(rewriter, masks, rewriter.keep(step), step.operands[0])

    def gather(self, rewriter: Rewriter, step: Step) -> Replacement:
        """Stores a masked gather from a carry, if a sum takes it.

        It goes to a further carry, which is written only within the mask. What follows the sum
        then reads that, and can update the first carry in place.
        """
        position = rewriter.position
        if not (self._is_active(rewriter) and _is_masked(self.steps, position)):
            return None
        op, sources, _, _ = self.steps[self.steps[position].operands[1]]
        table = self.steps[sources[0]] if isinstance(op, Gather) else None
        if table is None or not isinstance(table.op, Input) or table.type != step.type:
            return None
        if table.op.index >= len(self.body.outputs) or not self._is_worth(position, _LEAST_UPDATED):
            return None
        summed = (x.operands[0] for x in self.steps[position:] if isinstance(x.op, Reduce))
        if not any(x.source == position for terms in summed for x in self._supports(terms)):
            return None
        mask, gathered, zero = step.operands
        old = self.carries.add(
            rewriter, step.type, lambda outer, _: outer.full(0, *step.type), lambda _: stored
        )
        stored: int = self._select(rewriter, [mask], gathered, old)
        return rewriter.add(step.op, [mask, stored, zero], *step.type)

    def _is_active(self, rewriter: Rewriter) -> bool:
        """Whether the step being rewritten is the body's own, and runs often enough."""
        return rewriter.source is self.body and (self.trips is None or self.trips >= _LEAST_PASSES)

    def _is_worth(self, position: int, least: int) -> bool:
        size = math.prod(self.steps[position].shape)
        return size >= least and size * _LEAST_SHARE >= self.summaries.largest

    def _select(self, rewriter: Rewriter, masks: list[int], inside: int, outside: int) -> int:
        self.has_fired, (shape, dtype) = True, rewriter.steps[inside].type
        mask = _combined(rewriter, "bitwise_and", masks)
        return rewriter.add(Map("where"), [mask, inside, outside], shape, dtype)

    def _supports(self, position: int, depth: int = 0) -> list[_Support]:
        op, operands, shape, dtype = step = self.steps[position]
        if depth > _DEEPEST or not shape:
            return []
        if _is_masked(self.steps, position):
            return [_Support(position)]
        if isinstance(op, View):
            found = self._supports(operands[0], depth + 1)
            return [x._replace(views=(*x.views, step)) for x in found]
        if self.summaries.is_small(position) and len(squeezed(shape)) == 1:
            return [_Support(position)] if self._suggests_zeros(position) else []
        if op == Map("divide") and not self.steps[operands[1]].shape:
            found = self._supports(operands[0], depth + 1)
            return [x._replace(divisors=(*x.divisors, operands[1])) for x in found]
        found = []
        for factor, other in (operands, operands[::-1]) if op == Map("multiply") else ():
            supports = self._supports(factor, depth + 1)
            if not is_float(dtype):
                found += supports
            elif supports and self.summaries.has("bound", other):
                found += [x._replace(factors=(*x.factors, other)) for x in supports]
        return found

    def _mask(self, rewriter: Rewriter, support: _Support, *flags: int) -> int:
        """Adds a mask outside which the product is zero. It is all true if any of `flags` is."""
        _, operands, shape, _ = self.steps[support.source]

        def viewed(x: int) -> int:
            for view in support.views:
                x = rewriter.add(view.op, [x], view.shape, rewriter.steps[x].dtype)
            return x

        if _is_masked(self.steps, support.source):
            mask = viewed(rewriter.replacement(operands[0]))
        else:  # The comparisons come after the views, where an emitter can see them.
            at = rewriter.reshape(rewriter.add(Iota(), (), (math.prod(shape),), I64), shape)
            (mask,) = rewriter.expand(
                _nonzero_span, rewriter.replacement(support.source), viewed(at)
            )
        doubts = [
            rewriter.expand(
                partial(_spoils_zero, "multiply"), self.summaries.add(rewriter, "bound", x)
            )
            for x in support.factors
        ]
        doubts += (
            rewriter.expand(partial(_spoils_zero, "divide"), rewriter.replacement(x))
            for x in support.divisors
        )
        return _combined(rewriter, "bitwise_or", [*flags, *(x for (x,) in doubts), mask])

    def _suggests_zeros(self, position: int, depth: int = 0) -> bool:
        """Whether a step is likely to start or end with zeros. A wrong guess only costs time."""
        op, operands, shape, _ = self.steps[position]
        if isinstance(op, Input):
            return op.index in self.filled
        if op == Map("cast") and self.steps[operands[0]].dtype == BOOL:
            return is_position_mask(self.steps, operands[0])
        if op == Map("where") and any(_is_zero(self.steps, x) for x in operands[1:]):
            return is_position_mask(self.steps, operands[0])
        if not shape or depth > _DEEPEST or not isinstance(op, Map | View | Gather | DynamicUpdate):
            return False
        sources = operands if isinstance(op, Map) else operands[:1]
        return any(self._suggests_zeros(x, depth + 1) for x in dict.fromkeys(sources))


def _is_zero(steps: Sequence[Step], position: int) -> bool:
    op, _, _, dtype = steps[behind_views(steps, position)]
    return isinstance(op, Constant) and bool(op.value(dtype) == 0)


def _is_masked(steps: Sequence[Step], position: int) -> bool:
    """Whether a step is `where(mask, x, 0)`, for a mask that tests positions."""
    op, operands, _, _ = steps[position]
    is_select = op == Map("where") and is_position_mask(steps, operands[0])
    return is_select and _is_zero(steps, operands[2])


def _combined(rewriter: Rewriter, name: str, operands: Sequence[int]) -> int:
    return rewriter.expand(lambda *xs: [reduce(partial(apply, name), xs)], *operands)[0]


def _spoils_zero(name: str, x: Node) -> list[Node]:
    """Whether an operation on 0 and a scalar gives NaN."""
    return [apply("not_equal", apply(name, 0, x), 0)]


def _nonzero_span(x: Node, positions: Node) -> list[Node]:
    """Which `positions` lie from a vector's first element that is not zero to its last."""
    at = node.iota(length := math.prod(x.shape))
    holds = apply("not_equal", node.reshape(x, (length,)), 0)
    first = node.reshape(node.reduce("min", apply("where", holds, at, length), (0,)), ())
    last = node.reshape(node.reduce("max", apply("where", holds, at, -1), (0,)), ())
    ends = apply("less_equal", first, positions), apply("less_equal", positions, last)
    return [apply("bitwise_and", *ends)]
