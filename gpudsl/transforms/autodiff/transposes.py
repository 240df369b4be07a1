"""The table of transposes: a rule for each linear operation.

A rule takes a linear node, the `Sum` of its cotangent, and the sums of its operands. An operand
that has none is a constant of the function.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from gpudsl.base.dtypes import is_complex
from gpudsl.graph import node
from gpudsl.graph import primitives as p
from gpudsl.graph.coverage import disjoint_groups
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node, apply, line_of
from gpudsl.tensor.axes import flip_axis, matrix_transposed, move_axis, replace_axis
from gpudsl.transforms.autodiff.cotangents import Part, Sum
from gpudsl.transforms.facts import are_distinct, clipped, in_range, last_equal, uniform
from gpudsl.transforms.ops.contractions import Contraction, Labelled, contract
from gpudsl.transforms.ops.convolutions import Convolution
from gpudsl.transforms.ops.markers import zeros_like
from gpudsl.transforms.ops.products import Product, plain_product, product
from gpudsl.transforms.ops.recurrences import Recurrence, recurrence, shifted
from gpudsl.transforms.replay import blaming

_Sums: TypeAlias = Sequence[Any]  # For each operand a `Sum`, or None for a constant.

_LONGEST_UNROLLED_WINDOW = 64


def _total(given: Sum) -> Node:
    return given.pop() or zeros_like(given)


def _each(terms: Callable[[Node, Node, int], Node]) -> Callable[[Node, Sum, _Sums], None]:
    """The rule that adds `terms(x, cotangent, k)` to each operand `k` that is not a constant."""

    def rule(x: Node, given: Sum, operands: _Sums) -> None:
        cotangent = _total(given)
        for k, operand in enumerate(operands):
            if operand is not None:
                operand.add(_unbroadcast(terms(x, cotangent, k), operand.shape))

    return rule


def _unbroadcast(x: Node, shape: Shape) -> Node:
    """`x` summed down to a shape that broadcasts to its own."""
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    axes = tuple(k for k, size in enumerate(padded) if size != x.shape[k])
    return node.reshape(node.reduce("sum", x, axes) if axes else x, shape)


def _map(x: Node, g: Node, k: int) -> Node:
    name, operands = x.op.name, x.operands  # type: ignore[union-attr]
    if name in ("multiply", "divide"):
        return (product if isinstance(x.op, Product) else plain_product)(name, g, operands[1 - k])
    if name == "where":
        return apply("where", operands[0], *((g, 0) if k == 1 else (0, g)))
    if name == "cast":
        return node.cast(g if is_complex(operands[0].dtype) else node.real(g), operands[0].dtype)
    # As in JAX, a cotangent pairs with a tangent as `real(g * t)`, with no conjugate.
    if name == "complex":
        return apply("negative", node.imag(g)) if k else node.real(g)
    if name == "real":
        return node.cast(g, operands[0].dtype)
    if name == "imag":
        return node.from_parts(node.full(0, (), g.dtype), apply("negative", g))
    if name == "negative" or (name, k) == ("subtract", 1):
        constant = uniform(g)
        return apply("negative", g) if constant is None else node.full(-constant, g.shape, g.dtype)
    assert name in ("add", "subtract"), f"{name} is not linear"
    return g


def _reshape(x: Node, given: Sum, operands: _Sums) -> None:
    (source,) = operands
    if given.parts and [n for n in x.shape if n != 1] == [n for n in source.shape if n != 1]:
        for values, ranges in given.parts:  # They stay parts, for a `Window` to find.
            long = iter([r for r, n in zip(ranges, x.shape, strict=True) if n != 1])
            moved = [range(1) if n == 1 else next(long) for n in source.shape]
            source.add_part(Part(node.reshape(values, tuple(map(len, moved))), moved))
        given.parts = []
    given.move_to(source, *(partial(node.reshape, shape=y.shape) for y in (source, x)))


def _transpose(x: Node, given: Sum, operands: _Sums) -> None:
    axes = x.op.axes  # type: ignore[union-attr]
    inverse = tuple(map(axes.index, range(len(axes))))
    for values, ranges in given.parts:
        operands[0].add_part(Part(node.transpose(values, inverse), [ranges[k] for k in inverse]))
    given.parts = []
    total = given.pop()
    operands[0].add(total and node.transpose(total, inverse))


def _ranges(place: Any, shape: Shape) -> list[range]:
    triples = zip(place.starts, place.steps, shape, strict=True)
    return [range(start, start + step * count, step) for start, step, count in triples]


def _slice(x: Node, given: Sum, operands: _Sums) -> None:
    outer = _ranges(x.op, x.shape)
    for values, inner in _as_parts(given):
        pairs = zip(outer, inner, strict=True)
        ranges = [
            range(a[b[0]], a[b[0]] + a.step * b.step * len(b), a.step * b.step) for a, b in pairs
        ]
        operands[0].add_part(Part(values, ranges))


def _as_parts(given: Sum) -> list[Part]:
    parts, given.parts = given.parts, []
    rest = given.pop()
    return parts if rest is None else [Part(rest, list(map(range, given.shape))), *parts]


def _window(x: Node, given: Sum, operands: _Sums) -> None:
    """Overlap-add: a slice for each position in a window, or for each window if they are fewer."""
    axis, last, (source,) = x.op.axis, len(x.shape) - 1, operands  # type: ignore[union-attr]
    for values, ranges in _as_parts(given):
        starts, offsets = ranges[axis], ranges[last]
        if len(offsets) > len(starts):
            order = tuple({axis: last, last: axis}.get(k, k) for k in range(last + 1))
            values, starts, offsets = node.transpose(values, order), offsets, starts
        if len(offsets) > _LONGEST_UNROLLED_WINDOW:
            source.add_part(_scattered_windows(values, ranges[:last], axis, starts, offsets))
            continue
        for k, offset in enumerate(offsets):
            one = node.take_ranges(values, node.along(values.shape, last, range(k, k + 1)))
            moved = range(starts.start + offset, starts.stop + offset, starts.step)
            place = [*ranges[:axis], moved, *ranges[axis + 1 : last]]
            source.add_part(Part(node.reshape(one, one.shape[:last]), place))


def _scattered_windows(
    values: Node, ranges: Sequence[range], axis: int, starts: range, offsets: range
) -> Part:
    def numbers(of: range) -> Node:
        return apply("add", apply("multiply", node.iota(len(of)), of.step), of.start)

    positions = apply("add", node.reshape(numbers(starts), (len(starts), 1)), numbers(offsets))
    length = max(starts[0], starts[-1]) + max(offsets[0], offsets[-1]) + 1
    zeros = node.full(0, replace_axis(values.shape[:-1], axis, length), values.dtype)
    total = _scatter_add(positions, move_axis(values, len(values.shape) - 1, axis + 1), axis, zeros)
    return Part(total, [*ranges[:axis], range(length), *ranges[axis + 1 :]])


def _assemble(x: Node, given: Sum, operands: _Sums) -> None:
    """Each part gets its slice, less what later parts overwrite. They are zeroed in groups."""
    places = [_ranges(at, y.shape) for at, y in zip(x.op.places, x.operands, strict=True)]  # type: ignore[union-attr]
    first, left = next(k for k, operand in enumerate(operands) if operand), _total(given)
    groups = [range(first, len(places))]
    if len(disjoint_groups(places[first:])) > 1:
        are_disjoint = len(disjoint_groups(places[first + 1 :])) == 1
        starts = [first, first + 1] if are_disjoint else list(groups[0])
        groups = list(map(range, starts, [*starts[1:], len(places)]))
    for group in reversed(groups):
        for k in group:
            if operands[k] is not None:
                operands[k].add(node.take_ranges(left, places[k]))
        if group[0] > first:
            zeros = [(zeros_like(x.operands[k]), places[k]) for k in group]
            left = node.assemble(x.shape, [(left, list(map(range, x.shape))), *zeros])


def _gather(x: Node, given: Sum, operands: _Sums) -> None:
    (source, positions), axis = x.operands, x.op.axis  # type: ignore[union-attr]
    update = partial(_scatter_add, clipped(positions, source.shape[axis]), _total(given), axis)
    line = line_of(x.where)

    def at_own_line(total: Node) -> Node:
        with blaming(line):
            return update(total)

    operands[0].updates.append(at_own_line)


def _scatter_add(positions: Node, values: Node, axis: int, total: Node) -> Node:
    """`total` with `values` added at `positions` of `axis`, which are in range."""
    outer, length = math.prod(total.shape[:axis]), total.shape[axis]
    count, inner = math.prod(positions.shape), math.prod(total.shape[axis + 1 :])
    rows = node.reshape(positions, (count,))
    if outer != 1:
        rows = apply(
            "add", node.reshape(apply("multiply", node.iota(outer), length), (outer, 1)), rows
        )
    matrix = node.reshape(total, (outer * length, inner))
    updates = node.reshape(values, (outer * count, inner))
    sums = node.scatter("sum", matrix, node.reshape(rows, (outer * count,)), updates)
    return node.reshape(sums, total.shape)


def _scatter(x: Node, given: Sum, operands: _Sums) -> None:
    (_, positions, updates), g = x.operands, _total(given)
    is_set, (base, _, new) = x.op.combine == "set", operands  # type: ignore[union-attr]
    if new is not None and positions.shape[0]:
        taken = node.gather(g, positions, 0)
        for counts in (
            in_range(positions, x.shape[0]),
            _are_last(positions, x.shape[0]) if is_set else None,
        ):
            if counts is not None:
                taken = apply("where", node.reshape(counts, (*counts.shape, 1)), taken, 0)
        new.add(taken)
    if base is not None:
        base.add(Node(x.op, (g, positions, zeros_like(updates)), g.shape, g.dtype) if is_set else g)


def _are_last(positions: Node, rows: int) -> Node | None:
    """Whether no later position equals each, or None if that is sure."""
    if are_distinct(positions):
        return None
    return apply("equal", last_equal(positions, rows), node.iota(positions.shape[0]))


def _cumulative_sum(x: Node, g: Node, _: int) -> Node:
    axis = x.op.axis  # type: ignore[union-attr]
    return flip_axis(node.scan("sum", flip_axis(g, axis), axis), axis)


def _recurrence(x: Node, g: Node, _: int) -> Node:
    axis = x.op.axis  # type: ignore[union-attr]
    factors = shifted(flip_axis(x.operands[0], axis), axis, 0)
    return flip_axis(recurrence(factors, flip_axis(g, axis), axis), axis)


def _contraction(x: Node, g: Node, k: int) -> Node:
    assert isinstance(x.op, Contraction)
    labels = x.op.left, x.op.right
    other = Labelled(x.operands[1 - k], labels[1 - k])
    return contract(Labelled(g, x.op.result), other, labels[k], x.operands[k].shape)


def _convolution(x: Node, g: Node, k: int) -> Node:
    assert isinstance(x.op, Convolution)
    roles = x.op.role.others
    known = {x.op.role: g, roles[1 - k]: x.operands[1 - k]}
    transposed = Convolution(roles[k], x.op.geometry, x.operands[k].shape)
    return transposed.of(*(known[role] for role in roles[k].others))


def _call(x: Node, g: Node, _: int) -> Node:
    """An `fft`, whose matrix is symmetric, or a `solution` for the matrices before its operand."""
    return Node(x.op, (*map(matrix_transposed, x.operands[:-1]), g), g.shape, g.dtype)


TRANSPOSES: dict[type, Callable[[Node, Sum, _Sums], None]] = {
    p.Map: _each(_map),
    p.Reshape: _reshape,
    p.Broadcast: _each(lambda x, g, _: g),
    p.Transpose: _transpose,
    p.Slice: _slice,
    p.Window: _window,
    p.Assemble: _assemble,
    p.Gather: _gather,
    p.Scatter: _scatter,
    p.Scan: _each(_cumulative_sum),
    p.Reduce: _each(lambda x, g, _: node.broadcast(g, x.operands[0].shape)),
    p.Call: _each(_call),
    Product: _each(_map),
    Contraction: _each(_contraction),
    Convolution: _each(_convolution),
    Recurrence: _each(_recurrence),
}
