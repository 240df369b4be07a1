"""Computes only those elements of a value that a gather takes.

    (2 * x)[i]    ->    2 * x[i]

A gather reads a buffer, so its source would be stored whole: in a loop, once for each pass. The
same goes for a view that no strides can describe, such as the flattened `x.T` behind `x.T[i, j]`.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cache, partial, reduce

from gpudsl.base.dtypes import I64
from gpudsl.compiler.lower.facts import squeezed
from gpudsl.compiler.lower.ops import AnyScatter, ScalarArgument
from gpudsl.graph import node
from gpudsl.graph import primitives as p
from gpudsl.graph.graph import Graph, Shape, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.graph.scalar_ops import COSTS

_SMALL_PART = 8  # A gather takes a small part if its source has so many times the elements.
_MOST_STEPS = 64  # Of the expression that is repeated for one gather.
_MOST_SUNK_COST = 4  # In additions. A loop may take one element many times, and repeats that work.


def narrow_gathers(graph: Graph) -> Graph:
    """`graph` with each small gather moved to the stored values that its source is made from."""
    if p.Gather not in graph.op_types:
        return graph
    if p.Loop in graph.op_types:
        graph = rewrite(graph, [Rule(p.Loop, _sink), Rule(p.Branch | p.Call, Rewriter.keep)])
    only_gathered = cache(_only_gathered)

    def narrow(rewriter: Rewriter, step: Step) -> Replacement:
        steps = rewriter.source.steps
        source = steps[rewriter.position].operands[0]
        views, base = _views(steps, source)
        if isinstance(steps[base].op, p.Map):
            is_wanted = base in only_gathered(rewriter.source)
        else:
            is_wanted = isinstance(steps[base].op, p.Iota) or not _has_strides(steps, views)
        if is_wanted and _is_small(step, steps[source]) and _is_of_stored(steps, source):
            return _taken(rewriter, step, source, ())
        return None

    return rewrite(graph, [Rule(p.Gather, narrow), Rule(p.Call, Rewriter.keep)])


def table_of(steps: Sequence[Step], source: int) -> int:
    """The step that must be in a buffer for a gather from `source`."""
    views, base = _views(steps, source)
    return base if _has_strides(steps, views) else source


def _views(steps: Sequence[Step], root: int) -> tuple[list[int], int]:
    """The views that `root` is, from the last one made, and the step behind them."""
    views = []
    while isinstance(steps[root].op, p.View):
        views.append(root)
        (root,) = steps[root].operands
    return views, root


def _has_strides(steps: Sequence[Step], views: Sequence[int]) -> bool:
    """Whether none of these views merges the axes of an earlier one that is no reshape."""
    is_merged = False
    for op, (source,), shape, _ in (steps[x] for x in views):
        if isinstance(op, p.Reshape):
            is_merged |= len(squeezed(shape)) < len(squeezed(steps[source].shape))
        elif is_merged:
            return False
    return True


def _is_small(gather: Step, source: Step) -> bool:
    return 0 < gather.nbytes * _SMALL_PART <= source.nbytes


def _only_gathered(graph: Graph) -> set[int]:
    """The steps that nothing uses but small gathers, directly or through views."""
    steps, needed = graph.steps, set(graph.outputs)
    for position, step in reversed(list(enumerate(steps))):
        is_gather = isinstance(step.op, p.Gather) and _is_small(step, steps[step.operands[0]])
        is_skipped = is_gather or (isinstance(step.op, p.View) and position not in needed)
        needed.update(step.operands[is_skipped:] if graph.use_counts[position] else ())
    return set(range(len(steps))) - needed


def _is_of_stored(steps: Sequence[Step], root: int) -> bool:
    """Whether a step is a short expression of scalars, ranges and what has a buffer anyway."""
    pending = [root]
    for _ in range(_MOST_STEPS):
        op, operands, shape, _ = steps[pending.pop()]
        op = steps[operands[0]].op if isinstance(op, p.Result) else op
        is_leaf = isinstance(op, p.Input | p.Iota | p.Control | p.Assemble | AnyScatter)
        if math.prod(shape) > 1 and not is_leaf:
            if not isinstance(op, p.Map | p.View):
                return False
            pending += (x for x in operands if steps[x].shape)
        if not pending:
            return True
    return False


def _taken(rewriter: Rewriter, gather: Step, root: int, views: tuple[int, ...]) -> int:
    """Adds `gather`, with the step `root` of the old graph, seen through `views`, as its source."""
    assert isinstance(gather.op, p.Gather)
    steps, positions = rewriter.source.steps, gather.operands[1]
    (op, operands, shape, dtype), leaf = steps[root], rewriter.replacement(root)
    if math.prod(shape) == 1:
        return rewriter.expand(partial(_spread, gather.shape), leaf)[0]
    if isinstance(op, p.View):
        return _taken(rewriter, gather, operands[0], (*views, root))
    if isinstance(op, p.Map):
        parts = [
            _taken(rewriter, gather, x, views) if steps[x].shape else rewriter.replacement(x)
            for x in operands
        ]
        return rewriter.add(op, parts, gather.shape, dtype)
    if isinstance(op, p.Iota) or not _has_strides(steps, views):
        chain = [steps[x] for x in (*views, root)]
        (offsets,) = rewriter.expand(partial(_offsets, gather.op.axis, chain), positions)
        if isinstance(op, p.Iota):
            return offsets
        flat = rewriter.reshape(leaf, (math.prod(shape),))
        return rewriter.add(p.Gather(0), [flat, offsets], gather.shape, dtype)
    for view in reversed(views):
        leaf = rewriter.add(steps[view].op, [leaf], steps[view].shape, dtype)
    return rewriter.add(gather.op, [leaf, positions], gather.shape, dtype)


def _spread(shape: Shape, x: Node) -> list[Node]:
    return [node.broadcast(node.reshape(x, (1,) * len(shape)), shape)]


def _offsets(axis: int, chain: Sequence[Step], positions: Node) -> list[Node]:
    """For each element that is gathered from the first of `chain`, its position in the last.

    Each step of `chain` is a view of the next.
    """
    source, zero = chain[0].shape, node.constant(I64.type(0))
    inside = apply("maximum", apply("minimum", positions, source[axis] - 1), 0)
    parts = [inside if n == axis else node.iota(size) for n, size in enumerate(source)]
    shape, index, before = sum((x.shape for x in parts), ()), list[Node](), 0
    for part in parts:
        after = len(shape) - before - len(part.shape)
        index.append(node.reshape(part, (1,) * before + part.shape + (1,) * after))
        before += len(part.shape)
    for (op, _, viewed, _), (_, _, sizes, _) in itertools.pairwise(chain):
        match op:
            case p.Broadcast():
                index = [zero if n == 1 else x for x, n in zip(index, sizes, strict=True)]
            case p.Transpose(order):
                index = [index[order.index(n)] for n in range(len(sizes))]
            case p.Slice(starts, strides):
                moves = zip(index, strides, starts, strict=True)
                index = [apply("add", apply("multiply", x, by), start) for x, by, start in moves]
            case p.Window(along):
                index[along] = apply("add", index[along], index.pop())
            case _ if squeezed(viewed) == squeezed(sizes):
                moving = iter([x for x, n in zip(index, viewed, strict=True) if n != 1])
                index = [zero if n == 1 else next(moving) for n in sizes]
            case _:
                index = _unravelled(_ravelled(index, viewed), sizes)
    offsets = _ravelled(index, chain[-1].shape)
    return [node.broadcast(offsets, shape)] if offsets.shape else _spread(shape, offsets)


def _ravelled(index: Sequence[Node], shape: Shape) -> Node:
    def shifted(offset: Node, axis: int) -> Node:
        return apply("add", apply("multiply", offset, shape[axis]), index[axis])

    return reduce(shifted, range(1, len(shape)), index[0])


def _unravelled(offset: Node, shape: Shape) -> list[Node]:
    index = []
    for size in reversed(shape[1:]):
        index.append(apply("remainder", offset, size))
        offset = apply("floor_divide", offset, size)
    return [offset, *reversed(index)]


def _sink(rewriter: Rewriter, step: Step) -> Replacement:
    """Moves into a loop each capture that it only gathers, if that is cheap work on one input."""
    assert isinstance(step.op, p.Loop)
    steps, body, operands = rewriter.steps, step.op.body, list(step.operands)
    only_gathered = _only_gathered(body)
    numbers = {x.op.index: n for n, x in enumerate(body.steps) if isinstance(x.op, p.Input)}
    sunk = {
        number: operands[number]
        for number, position in numbers.items()
        if number >= len(body.outputs) and position in only_gathered
        if _is_cheap(steps, operands[number])
    }
    if not sunk:
        return rewriter.keep(step)
    captured: dict[int, int] = {}

    def copy(inner: Rewriter, root: int) -> int:
        op, used, shape, _ = steps[root]
        if isinstance(op, ScalarArgument) or (isinstance(op, p.Map) and shape):
            return inner.keep(steps[root]._replace(operands=tuple([copy(inner, x) for x in used])))
        number = captured.setdefault(root, len(operands) + len(captured))
        return inner.add(p.Input(number), (), *steps[root].type)

    def substitute(inner: Rewriter, given: Step) -> Replacement:
        assert isinstance(given.op, p.Input)
        return copy(inner, sunk[given.op.index]) if given.op.index in sunk else None

    body = rewriter.body(0, [Rule(p.Input, substitute), Rule(p.Control | p.Call, Rewriter.keep)])
    return rewriter.add(p.Loop(body, step.op.trips), [*operands, *captured], *step.type)


def _is_cheap(steps: Sequence[Step], root: int) -> bool:
    """Whether a step is a few operations on scalars and inputs, which are no larger than it."""
    pending, inputs, cost = [root], set[int](), 0
    while pending and cost <= _MOST_SUNK_COST:
        op, operands, _, _ = steps[position := pending.pop()]
        if isinstance(op, p.Input) and position != root:
            inputs.add(position)
        elif isinstance(op, p.Map) and steps[position].shape:
            cost += max(COSTS[op.name], 1)
            pending += (x for x in operands if steps[x].shape)
        else:
            return False
    return cost <= _MOST_SUNK_COST and sum(steps[x].nbytes for x in inputs) <= steps[root].nbytes
