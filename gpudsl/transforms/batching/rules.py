"""The table of batching rules: one for each primitive, composite and `TraceOp`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpudsl.base.dtypes import I64, U64
from gpudsl.base.errors import BAD_UNSIGNED_VALUE, BAD_VALUE, out_of_range, slice_out_of_range
from gpudsl.base.location import caller
from gpudsl.graph import composites, node
from gpudsl.graph import primitives as p
from gpudsl.graph.node import Node, apply
from gpudsl.graph.slice_checks import slice_size
from gpudsl.passes.bounds_checks import first_suspect, is_out_of_range, wrapped
from gpudsl.tensor.axes import move_axis, replace_axis
from gpudsl.transforms.batching.control import branch_rule, checkpoint_rule, custom_rule, loop_rule
from gpudsl.transforms.batching.faults import Site
from gpudsl.transforms.batching.kernels import kernel_rule
from gpudsl.transforms.batching.lanes import Lanes, Rule, Value, both, leading
from gpudsl.transforms.control import integer
from gpudsl.transforms.facts import clipped, in_range, is_within
from gpudsl.transforms.ops.contractions import Contraction, Labelled, contract
from gpudsl.transforms.ops.convolutions import LEADING, Convolution, as_convolution, swap_channels
from gpudsl.transforms.ops.markers import Anchor, Checkpoint, CustomVJP, Layer, anchored
from gpudsl.transforms.ops.products import Product
from gpudsl.transforms.ops.recurrences import Recurrence
from gpudsl.transforms.replay import Visit

_FEWEST_COLUMNS = 16  # Narrower right operands are joined into one, for a left one that is shared.


def _one(f: Callable[[Lanes, Visit, list[Value]], Node]) -> Rule:
    """The rule for an operation that has one result, which is batched."""
    return lambda lanes, visit, operands: [Value(f(lanes, visit, operands), True)]


def _shifted(shift: Callable[[Any], Any] = lambda op: op) -> Rule:
    """The rule that batches all operands, and moves the operation's axes up by one."""

    def rule(lanes: Lanes, visit: Visit, operands: list[Value]) -> Node:
        batched = tuple(map(lanes.spread, operands))
        return Node(shift(visit.op), batched, (lanes.size, *visit.shape), visit.dtype)

    return _one(rule)


def _next_axis(op: Any) -> Any:
    return replace(op, axis=op.axis + 1)


def _whole_lanes(place: p.Slice) -> p.Slice:
    return p.Slice((0, *place.starts), (1, *place.steps))


def _elementwise(lanes: Lanes, visit: Visit, operands: list[Value]) -> Node:
    aligned = tuple(lanes.aligned(x, visit.shape) for x in operands)
    return Node(visit.op, aligned, (lanes.size, *visit.shape), visit.dtype)


def _check_index(lanes: Lanes, visit: Visit, operands: list[Value]) -> list[Value]:
    (indices, is_batched), check = operands[0], visit.op
    if lanes.fault is None or 0 in indices.shape or is_within(indices, check.length):
        return [Value(Node(check, (indices,), indices.shape, I64), is_batched)]
    bounds, size = (check.axis, check.length), slice_size(visit.body.graph, visit.position)
    error = out_of_range("{}", *bounds)
    if size is not None:
        error = slice_out_of_range("{}", size, check.axis, check.length + size - 1)
    kind = BAD_UNSIGNED_VALUE if indices.dtype == U64 else BAD_VALUE
    lanes.sites.append(Site(str(caller() or ""), error.message, kind))
    suspects = indices if is_batched else lanes.spread(Value(first_suspect(indices, check)))
    failed = both(lanes.live(), is_out_of_range(suspects, check))
    lanes.fault = lanes.fault.recording(
        failed, integer(len(lanes.sites) - 1), node.cast(suspects, I64)
    )
    return [Value(clipped(wrapped(indices, check), check.length), is_batched)]


def _gather(lanes: Lanes, visit: Visit, operands: list[Value]) -> Node:
    (x, positions), axis, shape = operands, visit.op.axis, (lanes.size, *visit.shape)
    if 0 in shape:
        return node.full(0, shape, visit.dtype)
    if not positions.is_batched:
        return node.gather(x.node, positions.node, axis + 1)
    if not x.is_batched:
        return move_axis(node.gather(x.node, positions.node, axis), axis, 0)
    outer, length = math.prod(x.shape[:axis]), x.shape[axis]
    rows = node.reshape(
        clipped(positions.node, length), (lanes.size, 1, math.prod(positions.shape))
    )
    starts = node.reshape(
        apply("multiply", node.iota(lanes.size * outer), length), (lanes.size, outer, 1)
    )
    matrix = node.reshape(x.node, (lanes.size * outer * length, *x.shape[axis + 1 :]))
    return node.reshape(node.gather(matrix, apply("add", starts, rows), 0), shape)


def _scatter(lanes: Lanes, visit: Visit, operands: list[Value]) -> Node:
    (x, (positions, _), updates), (rows, width) = operands, visit.shape
    starts = leading(apply("multiply", node.iota(lanes.size), rows), 1)
    moved, count = apply("add", starts, positions), lanes.size * updates.shape[0]
    if (is_inside := in_range(positions, rows)) is not None:
        moved = apply("where", is_inside, moved, -1)
    matrix = node.reshape(lanes.spread(x), (lanes.size * rows, width))
    values = node.reshape(lanes.spread(updates), (count, width))
    lanes.scatters.add(
        result := node.scatter(visit.op.combine, matrix, node.reshape(moved, (count,)), values)
    )
    return node.reshape(result, (lanes.size, rows, width))


def _composite(lanes: Lanes, visit: Visit, operands: list[Value]) -> list[Value]:
    """A composite that treats leading axes alike, but for one that its attributes may name."""
    attributes = {key: x + 1 if key == "axis" else x for key, x in visit.op.attributes}
    return [
        Value(x, True)
        for x in composites.call(visit.op.name, *map(lanes.spread, operands), **attributes)
    ]


def _matmul(lanes: Lanes, visit: Visit, operands: list[Value]) -> list[Value]:
    """Where one matrix is shared, the lanes become more rows of a single product."""
    (a, b), size = operands, lanes.size
    if len(visit.shape) > 2 or (b.is_batched and (a.is_batched or b.shape[1] >= _FEWEST_COLUMNS)):
        return _composite(lanes, visit, operands)
    left, right = (
        (a.node, b.node) if a.is_batched else (move_axis(b.node, 2, 1), move_axis(a.node, 1, 0))
    )
    (rows,) = composites.call(
        "matmul", node.reshape(left, (size * left.shape[1], left.shape[2])), right
    )
    result = node.reshape(rows, (*left.shape[:2], right.shape[1]))
    return [Value(result if a.is_batched else move_axis(result, 2, 1), True)]


def _solve(lanes: Lanes, visit: Visit, operands: list[Value]) -> list[Value]:
    """Where the matrices are shared, the lanes become more columns of the right side."""
    a, b = operands
    if a.is_batched:
        return _composite(lanes, visit, operands)
    last = len(b.shape) - 1
    moved, shape = move_axis(b.node, 0, last), (*b.shape[:-1], lanes.size * b.shape[-1])
    x, *flags = composites.call(visit.op.name, a.node, node.reshape(moved, shape))
    return [Value(move_axis(node.reshape(x, moved.shape), last, 0), True), *map(Value, flags)]


def _contraction(lanes: Lanes, visit: Visit, operands: list[Value]) -> Node:
    op, lane = visit.op, max(*visit.op.left, *visit.op.right) + 1
    a, b = (
        Labelled(x, (lane,) * is_batched + labels)
        for (x, is_batched), labels in zip(operands, (op.left, op.right), strict=True)
    )
    return contract(a, b, (lane, *op.result), (lanes.size, *visit.shape))


def _convolution(lanes: Lanes, visit: Visit, operands: list[Value]) -> Node:
    """The lanes join the axis that the result shares with the batched operands alone."""
    op, is_call = visit.op, isinstance(visit.op, p.Call)
    if is_call and op.name == "transposed_convolution":  # The operands of its `Convolution`.
        x, (w, is_batched) = operands
        operands = [Value(swap_channels(w, is_batched=is_batched), is_batched), x]
    op = as_convolution(op, visit.shape) if is_call else op
    pairs = list(zip(op.role.others, operands, strict=True))
    (label,) = (
        k
        for k in LEADING[op.role]
        if all((k in LEADING[role]) == x.is_batched for role, x in pairs)
    )

    def merged(role: Any, x: Value) -> Node:
        if not x.is_batched:
            return x.node
        axis = LEADING[role].index(label)
        return node.reshape(
            move_axis(x.node, 0, axis), replace_axis(x.shape, axis, lanes.size * x.shape[axis])
        )

    axis, shape = LEADING[op.role].index(label), visit.shape
    op = replace(op, shape=replace_axis(shape, axis, lanes.size * shape[axis]))
    result = (op.plainly if is_call else op.of)(*(merged(*pair) for pair in pairs))
    return move_axis(
        node.reshape(result, replace_axis(shape, axis, lanes.size, shape[axis])), axis, 0
    )


def _layer(lanes: Lanes, visit: Visit, operands: list[Value]) -> Node:
    first, *others = operands
    rest = (
        leading(x.node, len(first.shape))
        if x.is_batched
        else node.reshape(x.node, x.shape and (1, *x.shape))
        for x in others
    )
    return visit.op.of(lanes.spread(first), *rest)  # type: ignore[no-any-return]


def _barrier(_: Lanes, visit: Visit, operands: list[Value]) -> list[Value]:
    x, after = operands
    return [x._replace(node=composites.call("barrier", x.node, after.node)[0])]


def _anchor(_: Lanes, visit: Visit, operands: list[Value]) -> list[Value]:
    return [operands[0]._replace(node=anchored(operands[0].node, [x.node for x in operands[1:]]))]


RULES: dict[object, Rule] = {
    p.Map: _one(_elementwise),
    p.Reshape: _one(lambda lanes, visit, xs: node.reshape(xs[0].node, (lanes.size, *visit.shape))),
    p.Broadcast: _shifted(),
    p.Transpose: _shifted(lambda op: p.Transpose((0, *(k + 1 for k in op.axes)))),
    p.Slice: _shifted(_whole_lanes),
    p.Window: _shifted(_next_axis),
    p.Assemble: _shifted(lambda op: p.Assemble(tuple(map(_whole_lanes, op.places)))),
    p.CheckIndex: _check_index,
    p.Gather: _one(_gather),
    p.Scatter: _one(_scatter),
    p.Sort: _shifted(),
    p.Scan: _shifted(_next_axis),
    p.Reduce: _shifted(lambda op: p.Reduce(op.monoid, tuple(k + 1 for k in op.axes))),
    p.Loop: loop_rule,
    p.Branch: branch_rule,
    p.Run: kernel_rule,
    "matmul": _matmul,
    **dict.fromkeys(("softmax", "attention", "sort", "top_k"), _composite),
    **dict.fromkeys(("convolution", "transposed_convolution"), _one(_convolution)),
    **dict.fromkeys(("fft", "rfft", "irfft"), _composite),
    **dict.fromkeys(("solve", "solution"), _solve),
    **dict.fromkeys(("det", "slogdet", "cholesky", "qr", "eigh", "svd", "eig"), _composite),
    "barrier": _barrier,
    Product: _one(_elementwise),
    Contraction: _one(_contraction),
    Convolution: _one(_convolution),
    Recurrence: _shifted(_next_axis),
    Layer: _one(_layer),
    Anchor: _anchor,
    Checkpoint: checkpoint_rule,
    CustomVJP: custom_rule,
}
