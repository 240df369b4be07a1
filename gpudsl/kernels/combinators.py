"""`map`, `generate`, `reduce` and `scan`: scalar functions applied to tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from gpudsl.base.accumulators import GROWING, is_narrow, warn_narrow
from gpudsl.base.dtypes import BOOL, F64, I64, DType, is_complex, is_float, promote
from gpudsl.base.errors import InvalidArgument
from gpudsl.base.location import caller
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Node
from gpudsl.graph.scalar_ir import Let
from gpudsl.kernels import values as v
from gpudsl.kernels.calls import is_weak_float
from gpudsl.kernels.translation import Argument, Translation, translate
from gpudsl.kernels.values import Conflict, ScalarType
from gpudsl.passes import tree_reduction
from gpudsl.passes.tree_reduction import Values
from gpudsl.tensor.arguments import Axes, ShapeLike, axes_or_all, shape_of
from gpudsl.tensor.operands import broadcast_node, converted, is_weak, node_of, operand
from gpudsl.tensor.tensor import AnyTensor, Tensor

_ScalarFunction: TypeAlias = Callable[..., float | np.generic]
_Pair: TypeAlias = tuple[AnyTensor, AnyTensor]

_FAN_IN = 8  # The fan-in of the reduction tree: elements per thread at each level.
_NOT_A_LOOP = (
    "gd.scan(f, x, axis) is for an associative function of numbers: for a loop with a carry, as in "
    "jax.lax.scan, use gd.scan_loop(body, init, xs)"
)


@overload
def map(f: _ScalarFunction, /, *xs: object) -> AnyTensor: ...
@overload
def map(f: Callable[..., tuple[float, float]], /, *xs: object) -> _Pair: ...
@overload
def map(f: Callable[..., object], /, *xs: object) -> Any: ...
def map(f: Callable[..., object], /, *xs: object) -> Any:
    """`f` of the elements of `xs`, which broadcast together. A tuple result is a tuple of tensors.

    An argument that `f` indexes, or annotates as a `Tensor`, is passed whole.
    """
    return _apply("map", f, xs, None)


@overload
def generate(shape: ShapeLike, f: _ScalarFunction, /) -> AnyTensor: ...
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
    return _apply("generate", f, tuple(indices), sizes)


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
    given, start = v.map_leaves(operand, x), v.map_leaves(operand, init)
    if _structure(given) != _structure(start):
        raise InvalidArgument(
            f"reduce: init is {_structure(start)}, but an element is {_structure(given)}"
        )
    fold = _Fold("reduce", f, given, axis, start)
    statements = fold.translation.program.statements()
    grown = {x.target.dtype for x in statements if isinstance(x, Let) and x.name in GROWING}
    for initial, total in zip(v.leaves(start), fold.xs, strict=True):
        if type(initial) is int and is_narrow(total.dtype) and total.dtype in grown:
            warn_narrow(caller(), "the total of reduce", total.dtype)
    outer, length, inner = fold.xs[0].shape
    totals = tuple(
        node.reshape(
            broadcast_node("reduce", _node(initial, x.dtype), fold.rest), (outer, 1, inner)
        )
        for initial, x in zip(v.leaves(start), fold.xs, strict=True)
    )
    if length:
        totals = fold.operation(totals, tree_reduction.reduce(fold.operation, fold.xs, _FAN_IN))
    return _tensors(given, [node.reshape(total, fold.rest) for total in totals])


@overload
def scan(f: Callable[[Any, Any], object], x: AnyTensor, axis: Axes | None = 0) -> AnyTensor: ...
@overload
def scan(f: Callable[[Any, Any], object], x: object, axis: Axes | None = 0) -> Any: ...
def scan(f: Callable[[Any, Any], object], x: object, axis: Axes | None = 0) -> Any:
    """`x[0], f(x[0], x[1]), ...` along `axis`, in the shape of `x`. The rest is as in `reduce`.

    So `f` must be associative, as for `jax.lax.associative_scan`. For a recurrence that goes in
    order, or that has a carry apart from its results, use `scan_loop`.
    """
    try:
        given = v.map_leaves(operand, x)
        fold = _Fold("scan", f, given, axis, given)
    except InvalidArgument as error:
        raise InvalidArgument(f"{error.message}. {_NOT_A_LOOP}", where=error.where) from None
    moved = tuple(fold.shape[k] for k in fold.order)
    back = tuple(fold.order.index(k) for k in range(len(moved)))
    totals = tree_reduction.scan(fold.operation, fold.xs, _FAN_IN)
    return _tensors(given, [node.transpose(node.reshape(total, moved), back) for total in totals])


def filter_mask(pred: object, x: object) -> tuple[AnyTensor, Any]:
    """The pure half of `filter`: `pred` of each element, and `x` broadcast to that shape."""
    given = v.map_leaves(node_of, x)
    shape = _shape("filter", list(v.leaves(given)))
    mask = _apply("filter", pred, (v.map_leaves(Tensor, given),), shape)
    if isinstance(mask, tuple):
        raise InvalidArgument(f"filter: pred must give one truth value, not {_structure(mask)}")
    return mask, v.map_leaves(lambda leaf: Tensor(node.broadcast(leaf, shape)), given)


def _apply(name: str, f: object, xs: tuple[object, ...], shape: Shape | None) -> Any:
    """Translates `f` and maps it over `xs`. With a `shape`, no argument is passed whole."""
    f, given = _function(name, f), v.map_leaves(operand, xs)
    flat = list(v.leaves(given))

    def translate_at(float_dtype: DType) -> tuple[Translation, Sequence[Any]]:
        def argument(x: Any) -> Argument:
            rank = None if shape is not None or is_weak(x) else x.ndim
            return Argument(_type(x, float_dtype), rank)

        return translate(f, v.map_leaves(argument, given), float_dtype)

    translation, captured = translate_at(float_dtype := _float_dtype(flat))
    if (final_dtype := _float_dtype(flat, captured)) != float_dtype:
        translation, captured = translate_at(float_dtype := final_dtype)
    _warn(translation)
    for k, dtype in translation.narrowed:
        converted(flat[k], dtype)  # Raises if a Python int does not fit.
    elements = [x for k, x in enumerate(flat) if k not in translation.tensor_args]
    tables = _tables([*(flat[k] for k in translation.tensor_args), *captured], float_dtype)
    shape = _shape(name, elements) if shape is None else shape
    return _tensors(translation.result, _run(translation, shape, elements, tables))


class _Fold:
    """The operands of a `reduce` or a `scan`, with `f` translated at a fixed point of its types.

    Attributes:
        xs: The operands in those types, each viewed as `(outer, reduced, inner)`.
        order: The axes of `shape`, permuted so that the reduced ones are adjacent.
        rest: The shape without the reduced axes.
    """

    def __init__(self, name: str, f: object, x: Any, axis: Axes | None, start: Any) -> None:
        flat = list(v.leaves(x))
        if not flat:
            raise InvalidArgument(f"{name}: the tuple holds no tensor")
        float_dtype = _float_dtype([*flat, *v.leaves(start)])
        types = [
            _join(name, _type(a, float_dtype), _type(b, float_dtype))
            for a, b in zip(flat, v.leaves(start), strict=True)
        ]
        dtypes, tried = [type_.dtype for type_ in types], []
        while dtypes not in tried:
            tried.append(dtypes)
            element = v.with_leaves(x, [Argument(ScalarType(dtype)) for dtype in dtypes])
            translation, captured = translate(_function(name, f), (element, element), float_dtype)
            takes, gives = _structure(x), _structure(translation.result)
            if takes != gives:
                raise InvalidArgument(f"{name}: f must give what it takes, {takes}, not {gives}")
            taken = [ScalarType(p.dtype) for p in translation.program.functions[0].parameters]
            triples = zip(taken, taken[len(flat) :], v.leaves(translation.result), strict=False)
            dtypes = [_join(name, _join(name, a, b), c).dtype for a, b, c in triples]
        translation = translation._replace(program=translation.program.for_combinator(name))
        _warn(translation)
        self.translation, self.tables = translation, _tables(captured, float_dtype)
        self.shape = shape = _shape(name, flat)
        axes = axes_or_all(name, axis, len(shape))
        before = list(range(axes[0] if axes else 0))
        after = [k for k in range(len(shape)) if k not in before and k not in axes]
        self.order, self.rest = (*before, *axes, *after), tuple(shape[k] for k in before + after)
        shape_3d = tuple(math.prod(shape[k] for k in group) for group in (before, axes, after))
        operands = (node.broadcast(_node(*pair), shape) for pair in zip(flat, dtypes, strict=True))
        self.xs = tuple(node.reshape(node.transpose(x, self.order), shape_3d) for x in operands)

    def operation(self, left: Values, right: Values) -> Values:
        operands: list[AnyTensor] = [Tensor(x) for x in (*left, *right)]
        results = _run(self.translation, left[0].shape, operands, self.tables)
        return tuple(node.cast(new, old.dtype) for new, old in zip(results, left, strict=True))


def _warn(translation: Translation) -> None:
    for where, (name, dtype) in translation.narrow_accumulators.items():
        warn_narrow(where, name, dtype)


def _function(name: str, f: object) -> object:
    if not callable(f):
        raise InvalidArgument(f"{name}: expected a function, not a {type(f).__name__}")
    return f


def _float_dtype(*choices: Sequence[Any]) -> DType:
    """The dtype that `float` means. The first of `choices` with float tensors decides."""
    dtypes = ({x.dtype for x in xs if not is_weak(x) and is_float(x.dtype)} for xs in choices)
    return promote(*next(filter(None, dtypes), {F64}))


def _type(x: Any, float_dtype: DType) -> ScalarType:
    if isinstance(x, complex) or (isinstance(x, Tensor) and is_complex(x.dtype)):
        raise InvalidArgument(
            "a kernel has no complex numbers: pass the real and imaginary parts as two floats"
        )
    if isinstance(x, int):
        return ScalarType(BOOL) if isinstance(x, bool) else ScalarType(I64, True, v.INTEGERS)
    is_python_float = isinstance(x, float) or is_weak_float(x)
    return v.weak_float(float_dtype) if is_python_float else ScalarType(x.dtype)


def _join(name: str, a: ScalarType, b: ScalarType) -> ScalarType:
    type_ = v.join_types(a, b)
    if isinstance(type_, Conflict):
        raise InvalidArgument(f"{name}: the total is both {a.dtype} and {b.dtype}: {type_.advice}")
    assert isinstance(type_, ScalarType)
    return type_


def _shape(name: str, xs: Sequence[Any]) -> Shape:
    return node.common_shape(name, [getattr(x, "shape", ()) for x in xs])


def _node(x: Any, dtype: DType) -> Node:
    if isinstance(x, float) and not is_float(dtype):
        return node.cast(converted(x, F64), dtype)
    return converted(x, dtype)


def _tables(xs: Sequence[Any], float_dtype: DType) -> list[Node]:
    dtype = v.weak_float(float_dtype).dtype
    nodes = (node.cast(x._node, dtype) if is_weak_float(x) else node_of(x) for x in xs)
    return [node.reshape(x, x.shape or (1,)) for x in nodes]


def _run(
    translation: Translation, shape: Shape, xs: Sequence[Any], tables: list[Node]
) -> list[Node]:
    dtypes = (parameter.dtype for parameter in translation.program.functions[0].parameters)
    operands = [_node(x, dtype) for x, dtype in zip(xs, dtypes, strict=False)]
    return node.run(translation.program, shape, operands, tables)


def _tensors(tree: Any, nodes: Sequence[Node]) -> Any:
    return v.with_leaves(tree, [Tensor(x) for x in nodes])


def _structure(tree: Any) -> str:
    """The tuple structure of a tree as text, for comparisons and messages."""
    if not isinstance(tree, tuple):
        return "a number"
    return str(v.map_leaves(lambda _: "number", tree)).replace("'", "")
