"""`map`, `generate`, `reduce` and `scan`: scalar functions applied to tensors."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from gpudsl.base.dtypes import BOOL, F64, I64, DType, is_float, promote
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node
from gpudsl.kernels.calls import is_weak_float
from gpudsl.kernels.translation import Argument, Translation, translated
from gpudsl.kernels.values import INTEGERS, Conflict, Number, joined, leaves, mapped, with_leaves
from gpudsl.passes import tree_reduction
from gpudsl.tensor.arguments import Axes, ShapeLike, axes_of, shape_of
from gpudsl.tensor.operands import broadcast_node, converted, is_weak, node_of, operand
from gpudsl.tensor.tensor import AnyTensor, Tensor

_Gives: TypeAlias = Callable[..., float | np.generic]
_Pair: TypeAlias = tuple[AnyTensor, AnyTensor]

_GROUP = 8  # Elements that one thread folds at each level of the tree.


@overload
def map(f: _Gives, /, *xs: object) -> AnyTensor: ...
@overload
def map(f: Callable[..., tuple[float, float]], /, *xs: object) -> _Pair: ...
@overload
def map(f: Callable[..., object], /, *xs: object) -> Any: ...
def map(f: Callable[..., object], /, *xs: object) -> Any:
    """`f` of the elements of `xs`, which broadcast together. A tuple result is a tuple of tensors.

    An argument that `f` indexes, or annotates as a `Tensor`, is passed whole.
    """
    return _applied("map", f, xs, None)


@overload
def generate(shape: ShapeLike, f: _Gives, /) -> AnyTensor: ...
@overload
def generate(shape: ShapeLike, f: Callable[..., tuple[float, float]], /) -> _Pair: ...
@overload
def generate(shape: ShapeLike, f: Callable[..., object], /) -> Any: ...
def generate(shape: ShapeLike, f: Callable[..., object], /) -> Any:
    """The tensor whose element at `i, j, ...` is `f(i, j, ...)`."""
    sizes = shape_of("generate", shape)
    indices: Iterator[AnyTensor] = (
        Tensor(node.reshape(node.iota(size), (size, *[1] * (len(sizes) - axis - 1))))
        for axis, size in enumerate(sizes)
    )
    return _applied("generate", f, tuple(indices), sizes)


@overload
def reduce(
    f: Callable[[Any, Any], object], init: object, x: AnyTensor, axis: Axes | None = None
) -> AnyTensor: ...
@overload
def reduce(
    f: Callable[[Any, Any], object], init: object, x: object, axis: Axes | None = None
) -> Any: ...
def reduce(
    f: Callable[[Any, Any], object], init: object, x: object, axis: Axes | None = None
) -> Any:
    """`f(f(f(init, x[0]), x[1]), ...)` along `axis`, in any grouping: `f` must be associative.

    Operands keep their order, which is row-major over several axes, and `init` is used once. `x`
    and `init` may be tuples of one form, which `f` then takes and gives.
    """
    given, start = mapped(operand, x), mapped(operand, init)
    if _form(given) != _form(start):
        raise InvalidArgument(f"reduce: init is {_form(start)}, but an element is {_form(given)}")
    fold = _Fold("reduce", f, given, axis, start)
    outer, length, inner = fold.xs[0].shape
    totals = tuple(
        node.reshape(broadcast_node("reduce", _node(each, x.dtype), fold.rest), (outer, 1, inner))
        for each, x in zip(leaves(start), fold.xs, strict=True)
    )
    if length:
        totals = fold.operation(totals, tree_reduction.reduce(fold.operation, fold.xs, _GROUP))
    return _tensors(given, [node.reshape(each, fold.rest) for each in totals])


@overload
def scan(f: Callable[[Any, Any], object], x: AnyTensor, axis: Axes | None = 0) -> AnyTensor: ...
@overload
def scan(f: Callable[[Any, Any], object], x: object, axis: Axes | None = 0) -> Any: ...
def scan(f: Callable[[Any, Any], object], x: object, axis: Axes | None = 0) -> Any:
    """`x[0], f(x[0], x[1]), ...` along `axis`, in the shape of `x`. The rest is as in `reduce`."""
    given = mapped(operand, x)
    fold = _Fold("scan", f, given, axis, given)
    moved = tuple(fold.shape[k] for k in fold.order)
    back = tuple(fold.order.index(k) for k in range(len(moved)))
    totals = tree_reduction.scan(fold.operation, fold.xs, _GROUP)
    return _tensors(given, [node.transpose(node.reshape(each, moved), back) for each in totals])


def filter_mask(pred: object, x: object) -> tuple[AnyTensor, Any]:
    """The pure half of `filter`: `pred` of each element, and `x` broadcast to that shape."""
    given = mapped(node_of, x)
    shape = _shape("filter", list(leaves(given)))
    mask = _applied("filter", pred, (mapped(Tensor, given),), shape)
    if isinstance(mask, tuple):
        raise InvalidArgument(f"filter: pred must give one truth value, not {_form(mask)}")
    return mask, mapped(lambda leaf: Tensor(node.broadcast(leaf, shape)), given)


def _applied(name: str, f: object, xs: tuple[object, ...], shape: Shape | None) -> Any:
    """Given a `shape`, all of `xs` are mapped over."""
    f, given = _function(name, f), mapped(operand, xs)
    flat = list(leaves(given))

    def translation(real: DType) -> tuple[Translation, Sequence[Any]]:
        def argument(x: Any) -> Argument:
            return Argument(_type(x, real), None if shape is not None or is_weak(x) else x.ndim)

        return translated(_function(name, f), mapped(argument, given), real)

    found, captured = translation(real := _real(flat))
    if (settled := _real(flat, captured)) != real:
        found, captured = translation(real := settled)
    for at, dtype in found.narrowed:
        converted(flat[at], dtype)
    elements = [x for k, x in enumerate(flat) if k not in found.whole]
    tables = _tables([*(flat[k] for k in found.whole), *captured], real)
    shape = _shape(name, elements) if shape is None else shape
    return _tensors(found.result, _run(found, shape, elements, tables))


class _Fold:
    """`f` at the type that it both takes and gives, and `xs` in that type with three axes.

    Attributes:
        order: The axes of `shape`, with those that are folded brought together.
        rest: The shape without them.
    """

    def __init__(self, name: str, f: object, x: Any, axis: Axes | None, start: Any) -> None:
        flat = list(leaves(x))
        if not flat:
            raise InvalidArgument(f"{name}: the tuple holds no tensor")
        real = _real([*flat, *leaves(start)])
        kinds = [
            _either(name, _type(a, real), _type(b, real))
            for a, b in zip(flat, leaves(start), strict=True)
        ]
        dtypes, tried = [each.dtype for each in kinds], []
        while dtypes not in tried:
            tried.append(dtypes)
            element = with_leaves(x, [Argument(Number(each)) for each in dtypes])
            self.found, captured = translated(_function(name, f), (element, element), real)
            if _form(self.found.result) != _form(x):
                raise InvalidArgument(
                    f"{name}: f must give what it takes, {_form(x)}, not {_form(self.found.result)}"
                )
            taken = [Number(each.dtype) for each in self.found.program.functions[0].parameters]
            triples = zip(taken, taken[len(flat) :], leaves(self.found.result), strict=False)
            dtypes = [_either(name, _either(name, a, b), c).dtype for a, b, c in triples]
        self.tables = _tables(captured, real)
        self.shape = shape = _shape(name, flat)
        every = range(len(shape))
        axes = list(every if axis is None else sorted(axes_of(name, axis, len(shape))))
        before = list(range(axes[0] if axes else 0))
        after = [k for k in every if k not in before and k not in axes]
        self.order, self.rest = (*before, *axes, *after), tuple(shape[k] for k in before + after)
        three = tuple(math.prod(shape[k] for k in each) for each in (before, axes, after))
        self.xs = tuple(
            node.reshape(
                node.transpose(node.broadcast(_node(each, dtype), shape), self.order), three
            )
            for each, dtype in zip(flat, dtypes, strict=True)
        )

    def operation(
        self, left: tree_reduction.Values, right: tree_reduction.Values
    ) -> tree_reduction.Values:
        operands: list[AnyTensor] = [Tensor(each) for each in (*left, *right)]
        results = _run(self.found, left[0].shape, operands, self.tables)
        return tuple(node.cast(new, old.dtype) for new, old in zip(results, left, strict=True))


def _function(name: str, f: object) -> object:
    if not callable(f):
        raise InvalidArgument(f"{name}: expected a function, not a {type(f).__name__}")
    return f


def _real(*choices: Sequence[Any]) -> DType:
    """What `float` means: the first of `choices` that has float tensors decides."""
    found = ({x.dtype for x in xs if not is_weak(x) and is_float(x.dtype)} for xs in choices)
    return promote(*next(builtins.filter(None, found), {F64}))


def _type(x: Any, real: DType) -> Number:
    if isinstance(x, int):
        return Number(BOOL) if isinstance(x, bool) else Number(I64, True, INTEGERS)
    return Number(real, weak=True) if isinstance(x, float) or is_weak_float(x) else Number(x.dtype)


def _either(name: str, a: Number, b: Number) -> Number:
    kind = joined(a, b)
    if isinstance(kind, Conflict):
        raise InvalidArgument(f"{name}: the total is both {a.dtype} and {b.dtype}: {kind.advice}")
    assert isinstance(kind, Number)
    return kind


def _shape(name: str, xs: Sequence[Any]) -> Shape:
    return node.common_shape(name, [getattr(x, "shape", ()) for x in xs])


def _node(x: Any, dtype: DType) -> Node:
    return (
        node.cast(converted(x, F64), dtype)
        if isinstance(x, float) and not is_float(dtype)
        else converted(x, dtype)
    )


def _tables(xs: Sequence[Any], real: DType) -> list[Node]:
    nodes = (node.cast(x._node, real) if is_weak_float(x) else node_of(x) for x in xs)
    return [node.reshape(x, x.shape or (1,)) for x in nodes]


def _run(found: Translation, shape: Shape, xs: Sequence[Any], tables: list[Node]) -> list[Node]:
    dtypes = (each.dtype for each in found.program.functions[0].parameters)
    return node.run(found.program, shape, list(builtins.map(_node, xs, dtypes)), tables)


def _tensors(tree: Any, nodes: Sequence[Node]) -> Any:
    return with_leaves(tree, [Tensor(each) for each in nodes])


def _form(tree: Any) -> str:
    """The tuples of a tree, for comparing and for messages."""
    return (
        str(mapped(lambda _: "number", tree)).replace("'", "")
        if isinstance(tree, tuple)
        else "a number"
    )
