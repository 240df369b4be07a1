"""Lowers sorts, and makes a selection of one that is wanted only in part. A CPU's are merge sorts.

`Sort` gives positions, so a CPU sorts words that hold a key above a position. That makes each word
unique, and the sort stable. A key too wide to share a word is sorted a digit at a time, from the
lowest. Where no position is asked for, it sorts the bare elements. `gpu_sorts.py` has a GPU's.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from gpudsl.base.dtypes import F64, I64, U32, U64, accumulator, is_float
from gpudsl.base.integers import ceil_div
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.lower import gpu_sorts
from gpudsl.compiler.lower.sort_ops import SHORTEST_SELECTION, Order, Select, SortPass
from gpudsl.graph import node
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Call, Slice, Sort
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite

_PIECE_BYTES = 256 << 10  # Of the keys that a CPU thread sorts in its cache, with as much to spare.
_PASS_LEVELS = 4  # A pass over memory merges up to 2 to this power of runs.
_MOST_SELECTED = 1024  # It bounds the work for each element, on the worst input.
_SELECTION_TASKS = 8  # Fewer rows than this are cut into chunks.
_CHUNK_LENGTHS = 1 << 16, 1 << 20  # The shortest that is worth a task, and the longest in one.
# In cycles: to insert an element among the best, more for each of those, and to sort one.
_INSERTION_COST, _SHIFT_COST, _SORT_COST = 48, 1 / 6, 10


def lower_sorting_calls(graph: Graph, limits: Limits) -> Graph:
    """Lowers calls of `sort`, and selects for `top_k` and for the start of a sort."""
    gpu = limits.gpu

    def sliced(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Slice)
        op, operands, shape, _ = rewriter.steps[step.operands[0]]
        is_sort = isinstance(op, Sort) or (isinstance(op, Call) and op.name == "sort")
        if not (is_sort and step.nbytes and rewriter.is_sole_use(0)):
            return None
        attributes = dict(op.attributes) if isinstance(op, Call) else {}
        axis = attributes.get("axis", len(shape) - 1)
        assert isinstance(axis, int)
        first, stride = step.op.starts[axis], step.op.steps[axis]
        count = max(first, first + stride * (step.shape[axis] - 1)) + 1
        x = operands[0]
        order = Order(rewriter.steps[x].dtype, bool(attributes.get("descending")))
        if gpu and gpu_sorts.selects(gpu, order.dtype, count, shape[axis]):
            wanted = gpu_sorts.VALUES if attributes else gpu_sorts.POSITIONS
            select = partial(gpu_sorts.request, order, wanted, count=count)
            (start,) = rewriter.expand(partial(_along, axis, select), x)
            if rewriter.steps[start].shape == step.shape and set(step.op.steps) == {1}:
                return start
        elif not gpu and _selects(count, shape[axis]):
            values, positions = rewriter.expand(partial(_first, order, count, axis), x)
            start = values if attributes else positions
        else:
            return None
        return rewriter.keep(step._replace(operands=(start,)))

    def called(rewriter: Rewriter, step: Step) -> Replacement:
        assert isinstance(step.op, Call)
        if step.op.name not in ("sort", "top_k"):
            return None
        x, attributes = rewriter.steps[step.operands[0]], dict(step.op.attributes)
        axis, count = attributes["axis"], attributes.get("k", 0)
        assert isinstance(axis, int)
        assert isinstance(count, int)
        if step.op.name == "sort" and x.nbytes:
            order = Order(x.dtype, bool(attributes["descending"]))
            sort = partial(_sorted, order, limits)
            return rewriter.expand(partial(_along, axis, sort), *step.operands)[0]
        if not (x.nbytes and count > 1 and (gpu or _selects(count, x.shape[axis]))):
            return None  # The decomposition finds the largest alone by `argmax`.
        order = Order(x.dtype, descending=True, nan_first=True)
        if gpu:
            select = partial(gpu_sorts.request, order, gpu_sorts.BOTH, count=count)
            return rewriter.expand(partial(_along, axis, select), *step.operands)
        return rewriter.expand(partial(_first, order, count, axis), *step.operands)

    if Sort not in graph.op_types:
        return graph
    return rewrite(rewrite(graph, [Rule(Slice, sliced)]), [Rule(Call, called)])


def lower_sorts(graph: Graph, limits: Limits) -> Graph:
    """`graph` with no `Sort`."""

    def lower(rewriter: Rewriter, step: Step) -> Replacement:
        if not step.nbytes:
            return rewriter.full(0, step.shape, I64)
        (x,), along = step.operands, partial(_along, len(step.shape) - 1)
        if limits.gpu:
            sort = partial(gpu_sorts.request, Order(rewriter.steps[x].dtype), gpu_sorts.POSITIONS)
            return rewriter.expand(partial(along, sort), x)[0]
        return rewriter.expand(partial(along, lambda rows: [argsort(*_keys(rows))]), x)[0]

    return rewrite(graph, [Rule(Sort, lower)])


def argsort(keys: Node, bits: int) -> Node:
    """On a CPU, the positions that sort each row of uint64, which use only their low `bits`."""
    length = keys.shape[1]
    low = (length - 1).bit_length()
    order = None
    for shift in range(0, max(bits, 1), 64 - low):
        digits = apply(
            "bitwise_right_shift", node.gather_along(keys, order, 1) if order else keys, shift
        )
        words = apply("multiply", digits, 1 << low)
        words = apply("bitwise_or", words, node.cast(node.iota(length), U64))
        words = _sort_in_cache(node.cast(words, U32 if bits - shift + low <= 32 else U64))
        moves = node.cast(apply("bitwise_and", words, (1 << low) - 1), I64)
        order = node.gather_along(order, moves, 1) if order else moves
    assert order is not None
    return order


def _along(axis: int, f: Callable[[Node], Sequence[Node]], x: Node) -> list[Node]:
    """Applies a function of the rows of a matrix to `axis` of `x`."""
    axes = (*(k for k in range(len(x.shape)) if k != axis), axis)
    *others, length = (x := node.transpose(x, axes)).shape
    back = tuple(map(axes.index, range(len(axes))))
    results = f(node.reshape(x, (math.prod(others), length)))
    return [node.transpose(node.reshape(y, (*others, y.shape[1])), back) for y in results]


def _sorted(order: Order, limits: Limits, x: Node) -> list[Node]:
    if limits.gpu:
        return gpu_sorts.request(order, gpu_sorts.VALUES, x)
    return [_sort_in_cache(x, descending=order.descending)]


def _sort_in_cache(x: Node, *, descending: bool = False) -> Node:
    """Sorts each row of a matrix: first pieces that fit the cache, and then many runs at a time."""
    (rows, length), order = x.shape, Order(x.dtype, descending)
    longest = _PIECE_BYTES // max(x.dtype.itemsize, U32.itemsize)
    levels = (ceil_div(length, longest) - 1).bit_length()
    piece, passes, width = ceil_div(length, 1 << levels), ceil_div(levels, _PASS_LEVELS), 1
    for done in range(passes + 1 if length > 1 else 0):
        span = min(length, piece << levels * done // max(passes, 1))
        x = Node(SortPass(rows, length, order, width, span, piece), (x,), x.shape, x.dtype)
        width = span
    return x


def _selects(count: int, length: int) -> bool:
    """Whether to select the first `count` of a row in random order is cheaper than to sort it."""
    if count > _MOST_SELECTED or length < max(2 * count, SHORTEST_SELECTION):
        return False
    insertions = count * (1 + math.log(length / count))
    return insertions * (_INSERTION_COST + _SHIFT_COST * count) <= _SORT_COST * length


def _first(order: Order, count: int, axis: int, x: Node) -> list[Node]:
    """The first `count` elements along `axis` in a stable sort, and their positions."""
    (positions,) = _along(axis, lambda rows: [_select(order, count, rows)], x)
    return [node.gather_along(x, positions, axis), positions]


def _select(order: Order, count: int, x: Node) -> Node:
    """The positions of the first `count` of each row. The best of its chunks compete in turn."""
    (rows, length), (shortest, longest) = x.shape, _CHUNK_LENGTHS
    for_threads = min(ceil_div(_SELECTION_TASKS, rows), length // max(shortest, count * count))
    chunks = max(for_threads, ceil_div(length, longest))
    op = Select(rows, length, order, count, chunks)
    positions = Node(op, (x,), *op.result_type([(x.shape, x.dtype)]))
    if chunks == 1:
        return positions
    finalists = node.gather_along(x, positions, 1)
    if (missing := SHORTEST_SELECTION - chunks * count) > 0:
        # Copies of the first chunk's worst, which come after `count` elements that are no worse.
        worst = node.take_ranges(finalists, [range(rows), range(count - 1, count)])
        finalists = node.concatenate([finalists, node.broadcast(worst, (rows, missing))], 1)
    return node.gather_along(positions, _select(order, count, finalists), 1)


def _keys(x: Node) -> tuple[Node, int]:
    """Unsigned integers in the order of `x`, and their width. Zeros tie, as do NaNs."""
    if not is_float(x.dtype):
        keys = node.cast(x, U64)
        if x.dtype.kind == "i":
            keys = apply("add", keys, 1 << 8 * x.dtype.itemsize - 1)
        return keys, 8 * x.dtype.itemsize
    # By its bits alone, since a device that flushes subnormals would find them all equal.
    x, unsigned = node.cast(x, accumulator(x.dtype)), U64 if x.dtype == F64 else U32
    sign = 1 << 8 * unsigned.itemsize - 1
    bits = node.bitcast(x, unsigned)
    magnitude = apply("bitwise_and", bits, sign - 1)
    negative = apply("less_equal", sign, bits)
    keys = apply(
        "where", negative, apply("subtract", sign, magnitude), apply("add", magnitude, sign)
    )
    is_nan = apply("less", int(np.array(np.inf, x.dtype).view(unsigned)), magnitude)
    return node.cast(apply("where", is_nan, 2 * sign - 1, keys), U64), 8 * unsigned.itemsize
