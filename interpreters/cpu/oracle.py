"""What a graph means. NumPy decides, except where docs/semantics.md does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpudsl.graph import primitives as p
from gpudsl.graph.casting import Array, cast
from gpudsl.graph.dtypes import BF16, BOOL, F32, F64, U8, is_float
from gpudsl.graph.errors import OutOfMemory
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.scalar_ops import SCALAR_OPS

_SERIAL_TERMS = 128  # A longer sum of products is split in halves.


def evaluate(graph: Graph, inputs: Sequence[Array], scalars: Sequence[np.generic]) -> list[Array]:
    """A new array for each output of `graph`."""
    values: dict[int, Array] = {}
    with np.errstate(all="ignore"):
        for at, step, finished in graph.walk():
            try:
                result = _step(step, [values[each] for each in step.operands], inputs, scalars)
                values[at] = cast(np.asarray(result), step.dtype)
            except MemoryError as error:
                raise OutOfMemory(f"running on cpu: {error}").at_step(at) from None
            for each in finished:
                del values[each]
    return [values[at].copy(order="C") for at in graph.outputs]


def _step(step: Step, xs: list[Array], inputs: Sequence[Array], scalars: Sequence[Any]) -> Any:
    """The value of a step, in its dtype or in one that is then rounded to it."""
    match step.op:
        case p.Input(index) if step.dtype == BOOL:  # NumPy's loops differ on bytes above 1.
            return inputs[index].view(U8) != 0
        case p.Input(index):
            return inputs[index]
        case p.Parameter(index):
            return scalars[index]
        case p.Constant() as constant:
            return constant.value(step.dtype)
        case p.Map(name):
            rule = _RULES.get(name) or SCALAR_OPS[name].ufunc
            assert rule is not None
            return rule(*(cast(x, F32) if x.dtype == BF16 else x for x in xs))
        case p.Reshape():
            return xs[0].reshape(step.shape)
        case p.Broadcast():
            return np.broadcast_to(xs[0], step.shape)
        case p.Transpose(axes):
            return xs[0].transpose(axes)
        case p.Slice(starts, steps):
            strided = xs[0][tuple(slice(a, None, by) for a, by in zip(starts, steps, strict=True))]
            return strided[tuple(map(slice, step.shape))]
        case p.Reduce(monoid, axes):
            return _REDUCTIONS[monoid](xs[0], axes)
        case p.Call("matmul"):
            return _matmul(*map(_wide, xs))
        case p.Call(_, body):
            return evaluate(body, xs, ())[0]


def _wide(x: Array) -> Array:
    return cast(x, F64) if is_float(x.dtype) else x


def _pow(x: Array, y: Array) -> Any:
    if is_float(x.dtype):
        # Given a single exponent, NumPy takes 0.5 to mean sqrt, which differs at -0 and -inf.
        return np.where((y == 0.5) & ((x == 0) | np.isinf(x)), abs(x), _wide(x) ** _wide(y))
    return np.where(y >= 0, x ** np.maximum(y, 0), np.where(abs(x) == 1, x ** (y & 1), 0))


def _minimum(x: Array, y: Array) -> Any:
    return np.where(x == y, np.where(np.signbit(x), x, y), np.minimum(x, y))


def _maximum(x: Array, y: Array) -> Any:
    return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))


_RULES: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "where": np.where,
    "pow": _pow,
    "minimum": _minimum,
    "maximum": _maximum,
    "exp": lambda x: np.exp(_wide(x)),
    "log": lambda x: np.log(_wide(x)),
    "tanh": lambda x: np.tanh(_wide(x)),
}


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    """NumPy sums pairwise only along a contiguous axis, so each axis is made one in turn."""
    x = _wide(x) + x.dtype.type(0)
    for axis in reversed(axes):
        rows = np.ascontiguousarray(np.moveaxis(x, axis, -1))
        x = np.expand_dims(rows.sum(axis=-1, dtype=x.dtype), axis)
    return x


def _min(x: Array, axes: tuple[int, ...]) -> Any:
    least = x.min(axes, keepdims=True)
    if not is_float(x.dtype):
        return least
    return np.where(least == 0, np.where(np.signbit(x).any(axes, keepdims=True), -0.0, 0.0), least)


def _matmul(a: Array, b: Array) -> Array:
    half = a.shape[-1] // 2
    if a.shape[-1] <= _SERIAL_TERMS or not is_float(a.dtype):
        return a @ b + 0  # type: ignore[no-any-return]
    return _matmul(a[..., :half], b[..., :half, :]) + _matmul(a[..., half:], b[..., half:, :])


_REDUCTIONS: dict[str, Callable[[Array, tuple[int, ...]], Any]] = {
    "sum": _sum,
    "min": _min,
    "max": lambda x, axes: -_min(-x, axes) if is_float(x.dtype) else x.max(axes, keepdims=True),
    "argmin": lambda x, axes: x.argmin(axes[0], keepdims=True),
    "argmax": lambda x, axes: x.argmax(axes[0], keepdims=True),
}
