"""Calls a pure function on placeholders, to get the graph for one signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from itertools import compress
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any, NamedTuple

import numpy as np

from gpudsl.base import trees
from gpudsl.base.dtypes import F64, DType, as_dtype
from gpudsl.base.errors import InvalidArgument
from gpudsl.effects.evaluation import settle, stored
from gpudsl.effects.program import GPU
from gpudsl.graph import node
from gpudsl.graph.freeze import Frozen, freeze
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Placeholder
from gpudsl.runtime.borrowing import borrow
from gpudsl.runtime.session import Session
from gpudsl.tensor.arguments import shape_of
from gpudsl.tensor.host import cuda_device, host_array, is_array_like, is_scalar_list
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor

TRACING = ContextVar("tracing", default=False)

# What belongs to the signature without being named in `static=`.
_CONSTANTS = (int, str, NoneType, Enum, type, np.dtype, FunctionType, BuiltinFunctionType)


@dataclass(frozen=True, init=False)
class Spec:
    """Stands for an array of this shape and dtype, where no data is needed."""

    shape: Shape
    dtype: DType

    def __init__(self, shape: Any, dtype: Any) -> None:
        object.__setattr__(self, "shape", shape_of("Spec", shape))
        object.__setattr__(self, "dtype", as_dtype(dtype))
        node.check_size(self.shape, self.dtype)


class _Dynamic(NamedTuple):
    """What the trace knows of a run-time argument."""

    shape: Shape
    dtype: DType
    storage: DType
    is_scalar: bool = False
    is_weak: bool = False


class Static:
    """An argument that belongs to the signature. `1`, `1.0` and `True` differ, as do the zeros."""

    __slots__ = ("_leaves", "_structure", "key")

    def __init__(self, value: Any) -> None:
        self._leaves, self._structure = trees.flatten(value)
        spelled = (
            (type(x), repr(x) if isinstance(x, float | np.floating) else x) for x in self._leaves
        )
        self.key = (self._structure, *spelled)

    @property
    def value(self) -> Any:
        """The argument as it was when the key was taken."""
        return trees.unflatten(self._structure, self._leaves)

    def __hash__(self) -> int:
        try:
            return hash(self.key)
        except TypeError as error:
            raise InvalidArgument(f"a static argument must be hashable: {error}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self.key == other.key


class Arguments(NamedTuple):
    """The arguments of one call. `values` has an entry for each leaf."""

    structure: trees.Structure
    kinds: tuple[_Dynamic | Static, ...]
    values: list[Any]
    any_lazy: bool

    @property
    def signature(self) -> Hashable:
        """Equal for calls that can share a trace."""
        return self.structure, self.kinds

    def settled(self, session: Session) -> Arguments:
        """With every tensor computed. Only then is it known how each is stored."""
        if not self.any_lazy:
            return self
        values = settle(session, self.values)
        kinds = tuple(
            _resident(value) if isinstance(value, Tensor) else kind
            for value, kind in zip(values, self.kinds, strict=True)
        )
        return Arguments(self.structure, kinds, values, any_lazy=False)


def _resident(tensor: AnyTensor) -> _Dynamic:
    return _Dynamic(tensor.shape, tensor.dtype, (stored(tensor) or tensor).dtype)


def _is_leaf(value: object) -> bool:
    return is_scalar_list(value) if type(value) is list else type(value) is Spec


def take_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], *, copy: bool) -> Arguments:
    """Sorts the leaves of a call into buffers, run-time scalars and parts of the signature."""
    values, structure = trees.flatten((args, kwargs), _is_leaf)
    kinds: list[_Dynamic | Static] = []
    any_lazy = False
    for at, value in enumerate(values):
        if isinstance(value, Tensor):
            any_lazy |= stored(value) is None
            kinds.append(_resident(value))
        elif isinstance(value, Spec):
            kinds.append(_Dynamic(value.shape, value.dtype, value.dtype))
        elif isinstance(value, np.generic) and not isinstance(value, str):
            dtype = as_dtype(value.dtype)
            kinds.append(_Dynamic((), dtype, dtype, is_scalar=True))
        elif isinstance(value, float):
            values[at] = np.float64(value)
            kinds.append(_Dynamic((), F64, F64, is_scalar=True, is_weak=True))
        elif isinstance(value, (Static, *_CONSTANTS)):
            kinds.append(value if isinstance(value, Static) else Static(value))
        elif isinstance(value, np.ndarray | list | complex) or is_array_like(value):
            device = cuda_device(value)
            array = values[at] = (
                host_array(value, copy=copy) if device is None else borrow(value, device, copy=copy)
            )
            kinds.append(_Dynamic(array.shape, array.dtype, array.dtype))
        else:
            raise InvalidArgument(
                f"a {type(value).__name__} object is not array data: "
                "name its parameter in static= to make it part of the signature"
            )
    return Arguments(structure, tuple(kinds), values, any_lazy)


OUTPUT = object()  # Among the leaves of a trace, it stands for a tensor.


class Trace(NamedTuple):
    """A function at one signature.

    Each input and scalar of `frozen` is the position of an argument's leaf, or else something
    that the function captured.
    """

    frozen: Frozen
    structure: trees.Structure
    leaves: list[Any]

    def bind(self, values: list[Any]) -> Frozen:
        """The work for a call with these leaves."""
        graph, inputs, scalars, lines = self.frozen
        inputs = [values[each] if type(each) is int else each for each in inputs]
        scalars = [values[each] if type(each) is int else each for each in scalars]
        return Frozen(graph, inputs, scalars, lines)

    def result(self, outputs: list[Any]) -> Any:
        """What the function returned, with `outputs` in place of its tensors."""
        if self.structure == (None,) and outputs:
            return outputs[0]
        rest = iter(outputs)
        leaves = [next(rest) if leaf is OUTPUT else leaf for leaf in self.leaves]
        return trees.unflatten(self.structure, leaves)


def trace(f: Callable[..., Any], arguments: Arguments) -> Trace:
    """Calls `f` once, with a placeholder for each run-time argument."""
    position: dict[Any, int] = {}
    leaves = []
    for at, kind in enumerate(arguments.kinds):
        if isinstance(kind, Static):
            leaves.append(kind.value)
        else:
            source = Placeholder(kind.shape, kind.storage, is_scalar=kind.is_scalar)
            position[source] = at
            leaves.append(Tensor(node.leaf(source, kind.dtype), weak=kind.is_weak))
    args, kwargs = trees.unflatten(arguments.structure, leaves)
    check_call(f, args, kwargs)
    token = TRACING.set(True)
    try:
        results, structure = trees.flatten(f(*args, **kwargs))
    finally:
        TRACING.reset(token)
    if any(isinstance(each, GPU) for each in results):
        raise InvalidArgument("a traced function must return tensors: use gd.run for a program")
    # An array in the result is a constant, so that each call gets a copy of its own.
    is_output = [isinstance(each, Tensor | np.ndarray) for each in results]
    graph, inputs, scalars, lines = freeze(
        list(map(node_of, compress(results, is_output))), lift_floats=False
    )
    inputs, scalars = ([position.get(each, each) for each in some] for some in (inputs, scalars))
    leaves = [OUTPUT if output else each for each, output in zip(results, is_output, strict=True)]
    return Trace(Frozen(graph, inputs, scalars, lines), structure, leaves)


def check_call(f: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Refuses a call that `f` would not accept."""
    if not callable(f):
        raise InvalidArgument(f"expected a function of tensors, not a {type(f).__name__}")
    try:
        inspect.signature(f, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidArgument(f"{getattr(f, '__name__', 'the function')}: {error}") from None
    except ValueError:
        pass  # A built-in that does not declare its parameters.
