"""Simplifies indexing, by the intervals and strides of the indices.

    an index that is always in range      ->  no bounds check
    a scalar plus an affine vector        ->  a check of one element, even if it is clipped
    a scatter at distinct affine indices  ->  a `DynamicUpdate`
    a scatter at such indices, wrapped    ->  a `UniqueScatter`
    a scatter at one position in each row ->  a `UniqueScatter`, on a GPU
    a gather at consecutive indices       ->  a gather of one sliding window

The same index fails, with the same message.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from gpudsl.base.dtypes import I64
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower.distinct import Prover, are_distinct
from gpudsl.compiler.lower.facts import behind_reshapes, squeezed
from gpudsl.compiler.lower.intervals import Known, extend_known, known_inputs
from gpudsl.compiler.lower.ops import DynamicUpdate, UniqueScatter
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Shape, Step, bodies_of, with_bodies
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Call, CheckIndex, Control, Gather, Map, Reshape, Scatter, View
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.passes.bounds_checks import wrapped

_INDEXING = CheckIndex, Gather, Scatter
_FAR = 1 << 61  # Indices that span less than this cannot overflow from one that is in range.


def simplify_indexing(graph: Graph, limits: Limits) -> Graph:
    """`graph` after the rules of this module."""
    return graph if graph.op_types.isdisjoint(_INDEXING) else rewrite(graph, _rules({}, limits))


def _rules(inputs: Mapping[int, Known], limits: Limits) -> list[Rule]:
    """The rules for one graph or body, given what is known of its inputs."""
    analysis: list[Known | None] = []
    distinct: set[int] = set()  # Positions of which no two are equal, though they may have wrapped.

    def known(rewriter: Rewriter, position: int) -> Known:
        found = extend_known(analysis, rewriter.steps, inputs)[position]
        assert found is not None
        return found

    def enter(rewriter: Rewriter, step: Step) -> Replacement:
        bodies = bodies_of(step.op)
        if all(body.op_types.isdisjoint(_INDEXING) for body in bodies):
            return rewriter.keep(step)
        inner = known_inputs(step, rewriter.steps, extend_known(analysis, rewriter.steps, inputs))
        bodies = tuple(
            rewriter.body(number, _rules(inner, limits)) for number in range(len(bodies))
        )
        return rewriter.keep(step._replace(op=with_bodies(step.op, bodies)))

    def check_index(rewriter: Rewriter, step: Step) -> Replacement:
        check, (indices,) = step.op, step.operands
        assert isinstance(check, CheckIndex)
        low, high, spacing = known(rewriter, indices)
        positions = partial(_positions, check, low, high)
        if check.least <= low and high < check.length:
            (result,) = rewriter.expand(positions, indices)
        elif step.nbytes and len(lengths := squeezed(step.shape)) == 1:
            line, names, bounds = _unclipped(rewriter.steps, indices)
            least, greatest, strides = known(rewriter, line)
            if not strides or abs(stride := sum(strides)) * lengths[0] >= _FAR:
                return None
            if names and max(-least, greatest) >= _FAR:  # Clipping could hide that it wraps.
                return None
            find = partial(_first_suspect, check, stride, names)
            (suspect,) = rewriter.expand(find, line, *bounds)
            rewriter.add(check, [suspect], (), I64)
            (result,) = rewriter.expand(positions, indices)
        else:
            return None
        is_cut = limits.gpu and high >= check.length  # A GPU gains from knowing that too.
        if is_cut and result == indices:  # Their other users must not count them as in range.
            (result,) = rewriter.expand(lambda x: [apply("add", x, 0)], indices)
        if (low < 0 or is_cut) and result != indices and not check.least <= low <= high < 0:
            wrapped_range = known(rewriter, result)._replace(low=0, high=check.length - 1)
            analysis[result] = wrapped_range
        if spacing and _wrap_apart(spacing, step.shape, check.length):
            distinct.add(result)
        return result

    def scatter(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Scatter)
        (x, positions, updates), (rows, width) = step.operands, step.shape
        if not (step.nbytes and rewriter.steps[positions].nbytes):
            return None
        while isinstance(rewriter.steps[positions].op, Reshape):
            (positions,) = rewriter.steps[positions].operands
        shape, (low, high, strides) = rewriter.steps[positions].shape, known(rewriter, positions)
        if not squeezed(shape):  # One update is skipped as a whole if it is out of range.
            low, high = (low, high) if 0 <= low <= high < rows else (0, rows - 1)
        if strides is None or low < 0 or high >= rows or not are_distinct(strides, shape):
            unique = step._replace(op=UniqueScatter(step.op.combine))
            if positions in distinct:
                return rewriter.keep(unique)
            prover = Prover(rewriter, partial(known, rewriter), distinct)
            found = prover.if_distinct(positions) if limits.gpu else None  # A CPU goes in order.
            if found is None:
                return None
            operands = [x, rewriter.reshape(found, (math.prod(shape),)), updates]
            return rewriter.keep(unique._replace(operands=tuple(operands)))
        spans = [stride * (size - 1) for stride, size in zip(strides, shape, strict=True)]
        least = low - sum(span for span in spans if span < 0)
        length = high - low - sum(map(abs, spans)) + 1
        if length < 1:
            return None
        (start,) = rewriter.expand(partial(_first_from, least), positions)
        strides = (*(stride * width for stride in strides), 1)
        op = DynamicUpdate(step.op.combine, least * width, strides, length)
        operands = [x, start, rewriter.reshape(updates, (*shape, width))]
        return rewriter.add(op, operands, step.shape, step.dtype)

    def gather(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Gather)
        (x, positions), steps, old = step.operands, rewriter.steps, rewriter.source.steps
        (low, high, strides), shape = known(rewriter, positions), steps[x].shape
        if strides != (1,) or step.op.axis != len(shape) - 1 or not step.nbytes:
            return None
        is_checked = isinstance(old[old[rewriter.position].operands[1]].op, CheckIndex)
        is_inside = is_checked or (low >= 0 and high < shape[-1])
        # Behind other views there may be no strides, and then all of the windows would be stored.
        is_dense = not isinstance(steps[behind_reshapes(steps, x)].op, View)
        if not (is_inside and is_dense and 1 < step.shape[-1] <= shape[-1]):
            return None
        return rewriter.expand(_window_at, x, positions)[0]

    return [
        Rule(CheckIndex, check_index),
        Rule(Gather, gather),
        Rule(Scatter, scatter),
        Rule(Control | Call, enter),
    ]


def _positions(check: CheckIndex, low: int, high: int, indices: Node) -> list[Node]:
    if high < 0 and check.wraps:
        return [apply("add", node.cast(indices, I64), check.length)]
    return [node.cast(indices, I64) if low >= 0 else wrapped(indices, check)]


def _first(x: Node) -> Node:
    return node.reshape(node.take_ranges(x, [range(1)] * len(x.shape)), ())


def _first_from(least: int, positions: Node) -> list[Node]:
    return [apply("subtract", _first(positions), least) if least else _first(positions)]


def _window_at(x: Node, positions: Node) -> list[Node]:
    axis = len(x.shape) - 1
    return [node.gather(node.window(x, axis, positions.shape[0]), _first(positions), axis)]


def _unclipped(steps: Sequence[Step], root: int) -> tuple[int, list[str], list[int]]:
    """A step before any minimum or maximum with a scalar, and then those operations and scalars."""
    op, operands, _, _ = steps[root]
    if isinstance(op, Map) and op.name in ("minimum", "maximum"):
        tensor, bound = sorted(operands, key=lambda x: not steps[x].shape)
        if not steps[bound].shape:
            line, names, bounds = _unclipped(steps, tensor)
            return line, [*names, op.name], [*bounds, bound]
    return root, [], []


def _first_suspect(
    check: CheckIndex, stride: int, names: Sequence[str], line: Node, *bounds: Node
) -> list[Node]:
    """The first index that is out of range, or else one that is in range.

    The indices are `line`, which is evenly spaced, clipped by each of `names` and `bounds`.
    """

    def clipped(x: Node) -> Node:
        for name, bound in zip(names, bounds, strict=True):
            x = apply(name, x, bound)
        return x

    first, last = _first(line), math.prod(line.shape) - 1
    start = clipped(first)
    if not stride:
        return [start]
    room = (check.length - 1, first) if stride > 0 else (first, check.least)
    inside = apply("subtract", *room)  # How many more fit, if the first does.
    inside = inside if abs(stride) == 1 else apply("floor_divide", inside, abs(stride))
    steps = apply("minimum", apply("add", inside, 1), last)
    steps = apply("maximum", steps, 0) if names else steps
    is_outside = apply(
        "bitwise_or", apply("less", start, check.least), apply("less_equal", check.length, start)
    )
    later = clipped(apply("add", first, apply("multiply", steps, stride)))
    return [apply("where", is_outside, start, later)]


def _wrap_apart(strides: tuple[int, ...], shape: Shape, length: int) -> bool:
    """Whether affine indices are distinct, and stay so if `length` is added to some of them."""
    span = sum(abs(stride) * (size - 1) for stride, size in zip(strides, shape, strict=True))
    return span < length and are_distinct(strides, shape)
