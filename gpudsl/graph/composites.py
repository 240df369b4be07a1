"""The table of composites: operations that have a name, and a decomposition into primitives.

A composite appears in a graph as a `Call`, whose body is its decomposition. So every interpreter
can run it, and one that knows the name may do better. To add one, write its decomposition as a
function of nodes and keyword attributes, and give it a row in `COMPOSITES`.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

import numpy as np

from gpudsl.base.dtypes import accumulator, is_float, is_half, is_inexact
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import factorisations, fourier, node
from gpudsl.graph.expressions import Expr, on_nodes
from gpudsl.graph.freeze import define
from gpudsl.graph.graph import TensorType
from gpudsl.graph.node import Node, Placeholder, apply
from gpudsl.graph.primitives import Attribute, Attributes, Call
from gpudsl.graph.subpixel import TransposedAxis, transposed_convolution
from gpudsl.graph.windows import WindowAxis, windows

# With up to this many filters in a group, storing a convolution's windows costs more than it saves.
_MOST_DIRECT_FILTERS = 4


def call(name: str, *operands: Node, **attributes: Attribute) -> list[Node]:
    """The results of the composite `name`."""
    types = tuple([(operand.shape, operand.dtype) for operand in operands])
    return node.call(instantiate(name, types, tuple(sorted(attributes.items()))), operands)


@lru_cache(maxsize=512)
def instantiate(name: str, operands: tuple[TensorType, ...], attributes: Attributes = ()) -> Call:
    """The `Call` of the composite `name` for operands of these types.

    Raises:
        InvalidArgument: If the composite does not take such operands or attributes.
    """
    decomposition, keywords = COMPOSITES[name], dict(attributes)
    try:
        inspect.signature(decomposition).bind(*operands, **keywords)
    except TypeError:
        _require(False, name)
    body = define(partial(decomposition, **keywords), *(Placeholder(*x) for x in operands))
    return Call(name, body, attributes)


@cache
def has_attributes(name: str) -> bool:
    """Whether `name` is a composite that takes any."""
    parameters = inspect.signature(COMPOSITES[name]).parameters if name in COMPOSITES else {}
    return any(x.kind is x.KEYWORD_ONLY for x in parameters.values())


def _require(holds: bool, name: str) -> None:
    if not holds:
        raise InvalidArgument(f"its operands and attributes do not fit {name}")


def _matmul(a: Node, b: Node) -> list[Node]:
    """`(..., M, K) @ (..., K, N)`, with equal batch axes and one dtype that has a sum."""
    _require(len(a.shape) == len(b.shape) > 1 and a.dtype == b.dtype, "matmul")
    *batch, rows, inner = a.shape
    _require((*batch, inner) == b.shape[:-1], "matmul")
    left, right = node.reshape(a, (*a.shape, 1)), node.reshape(b, (*batch, 1, *b.shape[-2:]))
    total = node.reduce("sum", apply("multiply", left, right), (len(batch) + 1,))
    return [node.reshape(total, (*batch, rows, b.shape[-1]))]


def _softmax(x: Node) -> list[Node]:
    """Over the last axis. A row of -inf gives zeros, and the +inf elements of a row share it."""
    _require(bool(x.shape) and is_float(x.dtype) and not is_half(x.dtype), "softmax")
    last = (len(x.shape) - 1,)
    if x.shape[-1]:
        top = apply("maximum", node.reduce("max", x, last), float(np.finfo(x.dtype).min))
        # An infinity less itself counts as 0. A finite tie keeps its difference, and its gradient.
        is_infinite = apply("bitwise_and", apply("equal", x, top), apply("equal", top, math.inf))
        x = apply("where", is_infinite, 0, apply("subtract", x, top))
    weights = apply("exp", x)
    # The largest weight is 1, unless all are 0.
    return [apply("divide", weights, apply("maximum", node.reduce("sum", weights, last), 0.5))]


def _attention(scores: Node, values: Node, *, guarded: bool) -> list[Node]:
    """`softmax(scores) @ values`, with the `softmax` composite if it is `guarded`.

    Otherwise the softmax is the textbook one, which gives NaN for a row whose maximum is infinite.
    """
    _require(type(guarded) is bool and bool(scores.shape) and is_float(scores.dtype), "attention")
    if guarded:
        return call("matmul", *call("softmax", scores), values)
    last = (len(scores.shape) - 1,)
    weights = apply("exp", apply("subtract", scores, node.reduce("max", scores, last)))
    return call("matmul", apply("divide", weights, node.reduce("sum", weights, last)), values)


def sorting_order(x: Node, axis: int, descending: bool) -> Node:
    """The positions that sort `axis` stably. NaN comes last in both directions."""
    if descending:  # Both keep ties as ties, and NaN as NaN.
        x = node.elementwise("negative" if is_inexact(x.dtype) else "bitwise_invert", [x], x.dtype)
    return node.argsort(x, axis)


def _sort(x: Node, *, axis: int, descending: bool) -> list[Node]:
    """`x` in its `sorting_order`."""
    _require(type(axis) is int and type(descending) is bool and 0 <= axis < len(x.shape), "sort")
    return [node.gather_along(x, sorting_order(x, axis, descending), axis)]


def _top_k(x: Node, *, k: int, axis: int) -> list[Node]:
    """The `k` largest elements along `axis`, and their positions. NaN is largest; ties go first."""
    _require(type(k) is type(axis) is int and 0 <= axis < len(x.shape), "top_k")
    node.check_real("top_k", x)
    length = x.shape[axis]
    _require(0 <= k <= length, "top_k")
    if k == 1:
        positions = node.reduce("argmax", node.cast(x, accumulator(x.dtype)), (axis,))
    else:  # Read from its end, an ascending sort has NaN first but its ties the wrong way round.
        backwards = range(length)[::-1]
        order = node.argsort(node.take_ranges(x, node.along(x.shape, axis, backwards)), axis)
        largest = node.take_ranges(order, node.along(x.shape, axis, backwards[:k]))
        positions = apply("subtract", length - 1, largest)
    return [node.gather_along(x, positions, axis), positions]


def _is_layer(x: Node, w: Node, attributes: Sequence[object]) -> bool:
    """Whether images and filters fit, and each attribute is a tuple with an item for each axis."""
    rank = len(x.shape) - 3
    return (
        (rank > 0 and len(w.shape) == len(x.shape) and x.dtype == w.dtype)
        and x.shape[1:3] == (w.shape[0], w.shape[2])
        and all(type(each) is tuple and len(each) == rank for each in attributes)
    )


def _convolution(
    x: Node,
    w: Node,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    before: tuple[int, ...],
    after: tuple[int, ...],
) -> list[Node]:
    """The cross-correlation of `(N, G, C, *spatial)` with the filters `(G, O, C, *window)`.

    It has shape `(N, G, O, *out)`. Each attribute has an integer for each spatial axis, and
    `before` and `after` count the zeros of padding. The operands have one dtype that has a sum.
    """
    rank, steps = len(x.shape) - 3, (strides, dilations, before, after)
    _require(_is_layer(x, w, steps), "convolution")
    batch, (groups, filters, channels, *window) = x.shape[0], w.shape
    _require(min(*window, *strides, *dilations) > 0 <= min(*before, *after), "convolution")
    geometry = list(map(WindowAxis, window, *steps))
    out = tuple(map(WindowAxis.count_in, geometry, x.shape[3:]))
    _require(min(out) > 0, "convolution")

    order = (0, 1, 2, *range(3 + rank, 3 + 2 * rank), *range(3, 3 + rank))
    patches = node.transpose(windows(x, geometry, 0), order)  # (N, G, C, *window, *out)
    if filters <= _MOST_DIRECT_FILTERS:
        patches = node.reshape(patches, (batch, groups, 1, *patches.shape[2:]))
        products = apply("multiply", node.reshape(w, (*w.shape, *(1,) * rank)), patches)
        total = node.reduce("sum", products, tuple(range(3, 4 + rank)))
    else:
        terms = channels * math.prod(window)
        rows = node.reshape(w, (groups, filters, terms))
        columns = node.reshape(patches, (batch, groups, terms, math.prod(out)))
        (total,) = call("matmul", node.broadcast(rows, (batch, *rows.shape)), columns)
    return [node.reshape(total, (batch, groups, filters, *out))]


def correlate(images: Node, filters: Node, geometry: Sequence[WindowAxis]) -> Node:
    """Calls the `convolution` composite."""
    _, strides, dilations, before, after = zip(*geometry, strict=True)
    attributes = {"strides": strides, "dilations": dilations, "before": before, "after": after}
    return call("convolution", images, filters, **attributes)[0]


def _transposed_convolution(
    x: Node,
    w: Node,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    cropped: tuple[int, ...],
    lengths: tuple[int, ...],
) -> list[Node]:
    """Each element of `(N, G, C, *spatial)` adds its multiple of the filters `(G, O, C, *window)`.

    The result has shape `(N, G, O, *lengths)`, and leaves out the first `cropped` of each axis.
    """
    name, steps = "transposed_convolution", (strides, dilations, cropped, lengths)
    _require(_is_layer(x, w, steps), name)
    _require(min(*w.shape[3:], *strides, *dilations, *lengths) > 0 <= min(cropped), name)
    axes = list(map(TransposedAxis, w.shape[3:], *steps))
    return [transposed_convolution(x, w, axes, correlate)]


def _barrier(x: Node, after: Node) -> list[Node]:
    """`x`. Work on the result is not merged with equal work on `x`, nor done before `after`."""
    return [x]


def expression(name: str, *operands: Expr, **attributes: Attribute) -> list[Expr]:
    """Like `call`, for expressions."""
    return list(map(Expr, call(name, *(x.node for x in operands), **attributes)))


def _nesting(*functions: Callable[..., Sequence[Expr]]) -> dict[str, Callable[..., list[Node]]]:
    """Rows for decompositions that call other composites, and so take `expression` first."""
    return {f.__name__: on_nodes(partial(f, expression)) for f in functions}


# Only other composites call these, so `grad` and `vmap` never meet them.
INNER = _nesting(*factorisations.PRIVATE) | {
    f.__name__: on_nodes(f) for f in factorisations.ROUTINES
}
COMPOSITES: dict[str, Callable[..., Sequence[Node]]] = {
    "matmul": _matmul,
    "softmax": _softmax,
    "attention": _attention,
    "sort": _sort,
    "top_k": _top_k,
    "convolution": _convolution,
    "transposed_convolution": _transposed_convolution,
    "barrier": _barrier,
    **_nesting(fourier.fft, fourier.rfft, fourier.irfft, *factorisations.PUBLIC),
    **INNER,
}
