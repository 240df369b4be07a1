"""`upload`: puts an array, or each array of a tree, on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpudsl.base import trees
from gpudsl.base.cancellation import checkpoint
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import DType, as_dtype, is_float, is_integer
from gpudsl.base.errors import GPUError, InvalidArgument, InvalidShape
from gpudsl.base.location import caller
from gpudsl.effects.program import GPU, Effect, errors_as_failures
from gpudsl.graph import node
from gpudsl.graph.freeze import freeze
from gpudsl.runtime.borrowing import borrow, reachable
from gpudsl.runtime.connection import Connection
from gpudsl.runtime.residents import Resident
from gpudsl.runtime.session import Session
from gpudsl.runtime.versions import Snapshot
from gpudsl.tensor.arguments import ShapeLike, infer_shape
from gpudsl.tensor.host import (
    ARRAY_PROTOCOLS,
    cuda_device,
    element_types,
    host_array,
    is_array_like,
    is_scalar_list,
)
from gpudsl.tensor.tensor import AnyTensor, Tensor

D = TypeVar("D", bound=np.generic)
K = TypeVar("K")
_Of: TypeAlias = Tensor[D, *tuple[Any, ...]]


class _Record(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class PackMode(Enum):
    """How `upload` stores data. The tensor's dtype does not change, and storage never widens.

    Floats round to nearest even. Integers keep their low bits and their signedness.
    """

    EXACT = "exact"
    PREFER_F32 = "float32"
    PREFER_F16 = "float16"
    PREFER_I32 = "int32"
    PREFER_I16 = "int16"
    PREFER_I8 = "int8"


_Packing: TypeAlias = Callable[[DType], PackMode]


def _can_pack(dtype: DType, mode: PackMode) -> bool:
    if mode is PackMode.EXACT:
        return True
    return is_float(dtype) if is_float(np.dtype(mode.value)) else is_integer(dtype)


def _storage_for(dtype: DType, pack: _Packing) -> DType:
    """The dtype in which elements of `dtype` are stored."""
    if (mode := pack(dtype)) is PackMode.EXACT:
        return dtype
    if not _can_pack(dtype, mode):
        raise InvalidArgument(f"{mode} cannot pack {dtype} data")
    narrow = np.dtype(mode.value)
    return np.dtype(f"{dtype.kind}{narrow.itemsize}") if narrow.itemsize < dtype.itemsize else dtype


@overload
def upload(
    array: NDArray[D] | D,
    *,
    dtype: None = None,
    shape: ShapeLike | None = None,
    pack: PackMode = ...,
    copy: bool = True,
) -> GPU[_Of[D]]: ...
@overload
def upload(  # type: ignore[overload-overlap]
    array: dict[K, NDArray[D]],
    *,
    dtype: None = None,
    shape: None = None,
    pack: PackMode = ...,
    copy: bool = True,
) -> GPU[dict[K, _Of[D]]]: ...
@overload
def upload(
    array: _Record | dict[Any, Any] | Sequence[_Record | dict[Any, Any]],
    *,
    dtype: DTypeLike | None = None,
    shape: None = None,
    pack: PackMode = ...,
    copy: bool = True,
) -> GPU[Any]: ...
@overload
def upload(
    array: object,
    *,
    dtype: type[D] | np.dtype[D],
    shape: ShapeLike | None = None,
    pack: PackMode = ...,
    copy: bool = True,
) -> GPU[_Of[D]]: ...
@overload
def upload(
    array: object,
    *,
    dtype: DTypeLike | None = None,
    shape: ShapeLike | None = None,
    pack: PackMode = ...,
    copy: bool = True,
) -> GPU[_Of[Any]]: ...
@errors_as_failures
def upload(
    array: object,
    *,
    dtype: Any = None,
    shape: ShapeLike | None = None,
    pack: PackMode = PackMode.EXACT,
    copy: bool = True,
) -> GPU[Any]:
    """The program that puts an array on the device, or each array of a tree.

    A dict or a dataclass is a tree, and so is a list or a tuple that cannot be read as one array.
    In a tree, what `jit` would take as an array becomes a tensor, and any other leaf is kept.

    Args:
        array: An array in any layout, nested lists, a scalar, or anything with `__array__` or
            DLPack. It is read now, so later changes to it do not affect the program.
            An array on a CUDA device is copied there, and never passes through the host.
        dtype: Converts the data, as `astype` does.
        shape: Reads the data, in row-major order, as this shape. The sizes must match.
        pack: Stores the data in a narrower type. In a tree, it applies to the arrays of its kind.
        copy: False lends the array instead. It must not change while the program or its
            tensor is in use.
    """
    if isinstance(array, Tensor):
        raise InvalidArgument("upload takes host data: use gd.compute for a tensor")
    if not isinstance(pack, PackMode):
        raise InvalidArgument(f"pack must be a PackMode, not {pack!r}")
    if not _is_container_type(type(array)):
        try:
            return _upload_array(array, dtype, shape, lambda _: pack, copy)
        except (InvalidArgument, InvalidShape) as error:
            kinds = element_types(array) if isinstance(array, list | tuple) else set()
            # Ragged numbers are a mistake, but ragged arrays are a tree.
            is_ragged = isinstance(error, InvalidShape) and shape is None
            if not any(_is_container_type(x) or (is_ragged and _is_array_type(x)) for x in kinds):
                raise
    if shape is not None:
        raise InvalidArgument("upload: shape= is for one array, and this is a tree")
    return _upload_tree(array, dtype, pack, copy)


def _is_array_type(kind: type) -> bool:
    return not issubclass(kind, np.generic) and any(hasattr(kind, x) for x in ARRAY_PROTOCOLS)


def _is_container_type(kind: type) -> bool:
    is_container = issubclass(kind, dict) or hasattr(kind, "__dataclass_fields__")
    return is_container and not (_is_array_type(kind) or issubclass(kind, trees.Effectful))


def _is_array(leaf: object) -> bool:
    if type(leaf) is list:
        return is_scalar_list(leaf) and str not in element_types(leaf)
    return is_array_like(leaf) and not isinstance(leaf, Tensor | trees.Effectful | str)


def _upload_tree(tree: object, dtype: Any, pack: PackMode, copy: bool) -> Effect:
    def mode_for(dtype: DType) -> PackMode:
        return pack if _can_pack(dtype, pack) else PackMode.EXACT

    leaves, structure = trees.flatten(tree, _is_array)
    slots: dict[int, int] = {}  # An array that occurs twice is uploaded once.
    actions: list[Callable[[Session], AnyTensor]] = []
    for leaf in filter(_is_array, leaves):
        if slots.setdefault(id(leaf), len(actions)) == len(actions):
            try:
                actions.append(_upload_array(leaf, dtype, None, mode_for, copy).action)
            except GPUError as error:
                path = next(k for k, x in trees.by_path(tree, _is_array).items() if x is leaf)
                raise type(error)(f"upload: at {path}: {error.message}") from None
    sources = [(slots[id(x)], None) if id(x) in slots else (None, x) for x in leaves]

    def send(session: Session) -> Any:
        tensors = []
        for action in actions:
            checkpoint()
            tensors.append(action(session))
        return trees.unflatten(structure, (x if k is None else tensors[k] for k, x in sources))

    return Effect(send, caller())


def _upload_array(
    array: object, dtype: Any, shape: ShapeLike | None, pack: _Packing, copy: bool
) -> Effect:
    if (device := cuda_device(array := reachable(array))) is None:
        data, tensor_dtype = _from_host(array, dtype, shape, pack, copy)
    else:
        data, tensor_dtype = _from_cuda(borrow(array, device, copy=copy), dtype, shape, pack)
    where = caller()

    def send(session: Session) -> AnyTensor:
        resident = session._run(lambda connection: connection.upload(data, snapshot))
        leaf = node.leaf(resident, tensor_dtype)
        leaf.where = where
        return Tensor(leaf)

    snapshot = Snapshot(send) if copy else None
    return Effect(send, where)


def _from_host(
    array: object, dtype: Any, shape: ShapeLike | None, pack: _Packing, copy: bool
) -> tuple[Array | Resident, DType]:
    data = host_array(array, dtype, copy=copy)
    if shape is not None:
        node.check_size(shape := infer_shape("upload", shape, data.shape), data.dtype)
        data = data.reshape(shape)
    return host_array(data, _storage_for(data.dtype, pack), copy=False), data.dtype


def _from_cuda(
    source: Resident, dtype: Any, shape: ShapeLike | None, pack: _Packing
) -> tuple[Array | Resident, DType]:
    x = node.cast(node.leaf(source), source.dtype if dtype is None else as_dtype(dtype))
    if shape is not None:
        x = node.reshape(x, infer_shape("upload", shape, x.shape))
    stored = node.cast(x, _storage_for(x.dtype, pack))
    if stored.op is not source:  # Converts on the device that holds it.
        assert isinstance(source.home, Connection)
        (stored,) = source.home.compute(freeze([stored], lift_floats=False))
    assert isinstance(stored.op, Resident)
    return stored.op, x.dtype
