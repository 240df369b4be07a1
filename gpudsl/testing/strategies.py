"""Hypothesis strategies for tensors and graphs. They need the `testing` extra."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import gpudsl as gd
from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import F32, DType, as_dtype, is_bfloat16, is_float, real_dtypes
from gpudsl.graph.graph import Shape
from gpudsl.tensor.tensor import AnyTensor

__all__ = ["Expression", "arrays", "dtypes", "graphs", "programs", "shapes", "tensors"]

_UNARY = ("negative", "abs", "sqrt", "exp", "tanh", "sin", "floor", "matrix_transpose")
_BINARY = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "less", "matmul")
_ALONG_AN_AXIS = ("sum", "mean", "max", "argmin", "cumulative_sum", "sort", "flip")
_MAX_ELEMENTS = 4096


def dtypes() -> st.SearchStrategy[DType]:
    """All thirteen dtypes. They shrink towards float32."""
    return st.sampled_from(list(dict.fromkeys([F32, *real_dtypes()])))


def shapes(max_rank: int = 3, max_side: int = 9, min_side: int = 0) -> st.SearchStrategy[Shape]:
    """Shapes of rank 0 up to `max_rank`."""
    return st.lists(st.integers(min_side, max_side), max_size=max_rank).map(tuple)


@st.composite
def arrays(draw: st.DrawFn, dtype: Any = None, shape: Any = None, *, finite: bool = False) -> Array:
    """NumPy arrays. `dtype` and `shape` are each a value or a strategy.

    With `finite`, floats lie within 100 of zero. Otherwise they may be anything.
    """
    dtype, shape = (
        draw(default) if x is None else draw(x) if isinstance(x, st.SearchStrategy) else x
        for x, default in ((dtype, dtypes()), (shape, shapes()))
    )
    dtype = as_dtype(dtype)
    elements = {"min_value": -100, "max_value": 100} if finite and is_float(dtype) else None
    drawn = F32 if is_bfloat16(dtype) else dtype
    return cast(draw(hnp.arrays(drawn, shape, elements=elements)), dtype)


def tensors(
    dtype: Any = None, shape: Any = None, *, finite: bool = False
) -> st.SearchStrategy[AnyTensor]:
    """Constant tensors, with the arguments of `arrays`."""
    return arrays(dtype, shape, finite=finite).map(gd.asarray)


class _Operation(NamedTuple):
    name: str
    operands: tuple[int, ...]
    options: dict[str, Any]

    def apply(self, values: Sequence[Any]) -> Any:
        return getattr(gd, self.name)(*(values[k] for k in self.operands), **self.options)


class Expression:
    """A function of tensors, and arguments for it. It prints as Python.

    Attributes:
        inputs: NumPy arrays.
    """

    def __init__(self, inputs: list[Array], lines: list[_Operation]) -> None:
        self.inputs, self._lines = inputs, lines

    def __call__(self, *tensors: Any) -> Any:
        values = list(tensors)
        for line in self._lines:
            values.append(line.apply(values))
        return values[-1]

    @property
    def program(self) -> gd.GPU[Array]:
        """Uploads the inputs, applies the function, and downloads the result."""
        return gd.traverse(gd.upload, self.inputs).flat_map(lambda xs: gd.download(self(*xs)))

    def __repr__(self) -> str:
        lines = [f"np.{x!r}" for x in self.inputs]
        for name, operands, options in self._lines:
            given = [*(f"v{k}" for k in operands), *(f"{k}={x!r}" for k, x in options.items())]
            lines.append(f"gd.{name}({', '.join(given)})")
        return "".join(f"\nv{k} = {line}" for k, line in enumerate(lines))


@st.composite
def graphs(
    draw: st.DrawFn, dtype: Any = None, *, max_operations: int = 8, finite: bool = True
) -> Expression:
    """Elementwise work, reductions, scans, sorts, views and products, on up to three inputs."""
    lengths = st.sampled_from(draw(st.lists(st.integers(1, 17), min_size=1, max_size=2)))
    shape = st.lists(lengths, min_size=1, max_size=2).map(tuple)
    inputs = draw(st.lists(arrays(dtype, shape, finite=finite), min_size=1, max_size=3))
    values, lines = list(map(gd.asarray, inputs)), []
    names = [*_UNARY, *_BINARY, *_ALONG_AN_AXIS]
    for name in draw(st.lists(st.sampled_from(names), min_size=1, max_size=max_operations)):
        count = 2 if name in _BINARY else 1
        operands = tuple(len(values) - draw(st.integers(1, len(values))) for _ in range(count))
        options = {"axis": draw(st.integers(-1, 0))} if name in _ALONG_AN_AXIS else {}
        try:
            result = (line := _Operation(name, operands, options)).apply(values)
        except gd.GPUError:  # It does not suit these shapes or dtypes.
            continue
        if math.prod(result.shape) <= _MAX_ELEMENTS:
            values.append(result)
            lines.append(line)
    return Expression(inputs, lines)


def programs(
    dtype: Any = None, *, max_operations: int = 8, finite: bool = True
) -> st.SearchStrategy[gd.GPU[Array]]:
    """The `program` of each of `graphs`."""
    return graphs(dtype, max_operations=max_operations, finite=finite).map(lambda x: x.program)
