"""Flattens the arguments of a call into its signature and its run-time values.

The signature is what a trace is specialised on, and so its cache key: the tree structure, the
shape and dtype of each array, and the value of each static leaf.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpudsl.base import trees
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import F64, DType, as_dtype
from gpudsl.base.errors import InvalidArgument
from gpudsl.graph.graph import Shape
from gpudsl.graph.node import Source, check_size
from gpudsl.tensor.arguments import shape_of
from gpudsl.tensor.host import cuda_device, host_array, is_array_like, is_scalar_list
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.tracing.dims import Dim
from gpudsl.tracing.guards import Wrapper

_FUNCTIONS: tuple[type, ...] = (
    FunctionType,
    BuiltinFunctionType,
    MethodType,
    functools.partial,
    Wrapper,
)
_NUMPY_FUNCTIONS: tuple[type, ...] = (np.ufunc, type(np.sum))

# Leaves of these types are never array data.
STATIC_TYPES: tuple[type, ...] = (
    str,
    NoneType,
    Enum,
    type,
    np.dtype,
    *_FUNCTIONS,
    *_NUMPY_FUNCTIONS,
)

_LEAF_TYPES = frozenset({Tensor, np.ndarray, float, int, bool, *np.sctypeDict.values()})

# Converts array-like data. The runtime's readers also take arrays that are on a GPU.
ArrayReader: TypeAlias = Callable[[object], Array | Source]


@dataclass(frozen=True, init=False)
class Spec:
    """Stands for an array of this shape and dtype, where no data is needed.

    For `build`, a length may be a `Dim`.
    """

    shape: tuple[int | Any, ...]  # `Any` is a `Dim`. Code that uses none need not narrow the type.
    dtype: DType

    def __init__(self, shape: Any, dtype: Any) -> None:
        lengths: Any = (shape,) if isinstance(shape, Dim) else shape
        given = enumerate(lengths if isinstance(lengths, tuple | list) else ())
        if dims := {axis: x for axis, x in given if isinstance(x, Dim)}:
            lengths = tuple(x.lengths[-1] if isinstance(x, Dim) else x for x in lengths)
        largest = shape_of("Spec", lengths)
        object.__setattr__(self, "shape", tuple(dims.get(*pair) for pair in enumerate(largest)))
        object.__setattr__(self, "dtype", as_dtype(dtype))
        check_size(largest, self.dtype)


class Dynamic(NamedTuple):
    """The abstract value of a run-time argument. `storage` is narrower than `dtype` if packed."""

    shape: Shape
    dtype: DType
    storage: DType
    is_scalar: bool = False
    is_weak: bool = False


class _Identity(weakref.ref[Any]):
    """A key that stands for one object, hashable or not, and does not keep it alive."""

    __slots__ = ("_id",)

    def __init__(self, value: object) -> None:
        self._id = id(value)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and self() is other() and self._id == other._id


class Static:
    """An argument whose value is in the signature. 1, 1.0 and True differ, as do 0.0 and -0.0.

    Attributes:
        key: Equal for arguments that can share a trace.
        mortal: The parts that `key` refers to weakly: those that are equal only to themselves.
    """

    __slots__ = ("_leaves", "_structure", "key", "mortal")

    def __init__(self, value: Any) -> None:
        self._leaves, self._structure = trees.flatten(value)
        self.mortal: list[object] = []
        self.key = (self._structure, *(trees.exact_key(x, self._key_of) for x in self._leaves))

    def _key_of(self, x: Any) -> Hashable:
        if type(x) is MethodType:
            return self._key_of(x.__func__), self._identity(x.__self__) or x
        if type(x) is functools.partial:  # One that is made anew for each call finds its trace.
            parts = Static((x.func, x.args, x.keywords))
            try:
                hash(parts.key)
            except TypeError:
                return self._identity(x)
            self.mortal += parts.mortal
            return parts.key
        kind: Any = type(x)
        return (self._identity(x) if kind.__eq__ is object.__eq__ else None) or x

    def _identity(self, x: object) -> _Identity | None:
        if not type(x).__weakrefoffset__:
            return None
        self.mortal.append(x)
        return _Identity(x)

    @property
    def value(self) -> Any:
        """The argument as it was at the call, even if its containers have changed since."""
        return trees.unflatten(self._structure, self._leaves)

    def checked_key(self) -> Hashable:
        """`key`, or `InvalidArgument` if it cannot be hashed."""
        try:
            hash(self.key)
        except TypeError as error:
            raise InvalidArgument(f"a static argument must be hashable: {error}") from None
        return self.key


class Arguments(NamedTuple):
    """A call's flattened `(args, kwargs)`. `kinds` and `values` have an entry for each leaf."""

    structure: trees.Structure
    kinds: tuple[Dynamic | Static, ...]
    values: list[Any]
    any_lazy: bool

    @property
    def signature(self) -> Hashable:
        """Equal for calls that can share a trace. It keeps no function alive."""
        if Static not in map(type, self.kinds):
            return self.structure, *self.kinds
        return self.structure, *[x.checked_key() if type(x) is Static else x for x in self.kinds]

    @property
    def statics(self) -> list[Any]:
        """The value of each static leaf."""
        return [kind.value for kind in self.kinds if isinstance(kind, Static)]

    @property
    def mortal(self) -> list[object]:
        """The objects without which no call can have this signature again."""
        return [x for kind in self.kinds if isinstance(kind, Static) for x in kind.mortal]

    def with_forced(self, values: list[Any]) -> Arguments:
        """The same call once its lazy tensors have been computed, which fixes their `storage`."""
        kinds = tuple(
            _abstract(value) if isinstance(value, Tensor) else kind
            for value, kind in zip(values, self.kinds, strict=True)
        )
        return Arguments(self.structure, kinds, values, any_lazy=False)


def source_of(tensor: AnyTensor) -> Source | None:
    """Where the tensor's elements are, or None if it is lazy."""
    source = tensor._node.op
    return source if isinstance(source, Source) else None


def read_host_array(data: object) -> Array:
    """The default `ArrayReader`. It copies only if it must convert."""
    if cuda_device(data) is not None:
        raise InvalidArgument(
            f"this {type(data).__name__} is on a CUDA device, and this function cannot read it "
            "there: copy it to the host, or for to_jax make it a JAX array with jnp.from_dlpack"
        )
    return host_array(data, copy=False)


def flatten_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], read: ArrayReader = read_host_array
) -> Arguments:
    """Classifies each leaf of a call as an array, a run-time scalar or a static value."""
    if kwargs or not _LEAF_TYPES.issuperset(map(type, args)):
        values, structure = trees.flatten((args, kwargs), is_leaf)
    else:
        values, structure = list(args), _flat_structure(len(args))
    kinds: list[Dynamic | Static] = []
    any_lazy = False
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            any_lazy |= not isinstance(value._node.op, Source)
            kinds.append(_abstract(value))
        elif isinstance(value, Spec):
            if dim := next((x for x in value.shape if isinstance(x, Dim)), None):
                raise InvalidArgument(
                    f"only gd.build takes a Spec with a Dim: give one length in place of {dim!r}"
                )
            kinds.append(Dynamic(value.shape, value.dtype, value.dtype))
        elif isinstance(value, Dim):
            raise InvalidArgument(f"{value!r} is not an argument: it is a length in a Spec's shape")
        elif isinstance(value, np.generic) and not isinstance(value, str | np.complexfloating):
            dtype = as_dtype(value.dtype)
            kinds.append(Dynamic((), dtype, dtype, is_scalar=True))
        elif isinstance(value, float):
            values[index] = np.float64(value)
            kinds.append(Dynamic((), F64, F64, is_scalar=True, is_weak=True))
        elif isinstance(value, (Static, int, *STATIC_TYPES)):
            kinds.append(value if isinstance(value, Static) else Static(value))
        elif isinstance(value, np.ndarray | list | complex) or is_array_like(value):
            array = values[index] = read(value)
            is_weak = type(value) is complex
            kinds.append(Dynamic(array.shape, array.dtype, array.dtype, is_weak=is_weak))
        else:
            raise InvalidArgument(
                f"a {type(value).__name__} object is not array data: "
                "name its parameter in static= to make it part of the signature"
            )
    return Arguments(structure, tuple(kinds), values, any_lazy)


def _abstract(tensor: AnyTensor) -> Dynamic:
    x = tensor._node
    return Dynamic(x.shape, x.dtype, x.op.dtype if isinstance(x.op, Source) else x.dtype)


@functools.lru_cache(maxsize=64)
def _flat_structure(count: int) -> trees.Structure:
    """That of a call with this many leaves, all by position."""
    return trees.flatten(((None,) * count, {}))[1]


def is_leaf(value: object) -> bool:
    """Whether a container among the arguments of a call is one argument, and not a tree."""
    return is_scalar_list(value) if type(value) is list else type(value) is Spec
