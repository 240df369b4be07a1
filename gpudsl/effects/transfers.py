"""The programs that move data to and from a device."""

from __future__ import annotations

from enum import Enum
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import DType, as_dtype, is_float, is_integer
from gpudsl.base.errors import InvalidArgument
from gpudsl.base.location import caller
from gpudsl.effects.evaluation import make_resident, to_host
from gpudsl.effects.program import GPU, Effect, errors_as_failures
from gpudsl.graph import node
from gpudsl.graph.freeze import freeze
from gpudsl.runtime.borrowing import borrow, reachable
from gpudsl.runtime.connection import Connection
from gpudsl.runtime.residents import Resident
from gpudsl.runtime.session import Session
from gpudsl.runtime.versions import Snapshot
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import ShapeLike, check_device, infer_shape
from gpudsl.tensor.host import cuda_device, host_array, lent_array
from gpudsl.tensor.operands import constant_node, node_as, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor

A = TypeVar("A")
D = TypeVar("D", bound=np.generic)
D2 = TypeVar("D2", bound=np.generic)
D3 = TypeVar("D3", bound=np.generic)
_Of: TypeAlias = Tensor[D, *tuple[Any, ...]]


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


def _storage_for(dtype: DType, mode: PackMode) -> DType:
    """The dtype in which elements of `dtype` are stored."""
    if not isinstance(mode, PackMode):
        raise InvalidArgument(f"pack must be a PackMode, not {mode!r}")
    if mode is PackMode.EXACT:
        return dtype
    narrow = np.dtype(mode.value)
    if not (is_float(dtype) if is_float(narrow) else is_integer(dtype)):
        raise InvalidArgument(f"{mode} cannot pack {dtype} data")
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
) -> GPU[AnyTensor]:
    """The program that puts an array on the device.

    Args:
        array: An array in any layout, nested lists, a scalar, or anything with `__array__` or
            DLPack. It is read now, so later changes to it do not affect the program.
            An array on a CUDA device is copied there, and never passes through the host.
        dtype: Converts the data, as `astype` does.
        shape: Reads the data, in row-major order, as this shape. The sizes must match.
        pack: Stores the data in a narrower type.
        copy: False lends the array instead. It must not change while the program or its
            tensor is in use.
    """
    if isinstance(array, Tensor):
        raise InvalidArgument("upload takes host data: use gd.compute for a tensor")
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
    array: object, dtype: Any, shape: ShapeLike | None, pack: PackMode, copy: bool
) -> tuple[Array | Resident, DType]:
    data = host_array(array, dtype, copy=copy)
    if shape is not None:
        node.check_size(shape := infer_shape("upload", shape, data.shape), data.dtype)
        data = data.reshape(shape)
    return host_array(data, _storage_for(data.dtype, pack), copy=False), data.dtype


def _from_cuda(
    source: Resident, dtype: Any, shape: ShapeLike | None, pack: PackMode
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


@typed(like.asarray)
def asarray(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> AnyTensor:
    """A constant holding a snapshot of an array, on the host or on the CUDA device that has it.

    A tensor is passed through, and lists that hold tensors are stacked. `copy=False` lends the
    array, which must then not change, and is an error if it would have to be converted.
    """
    check_device("asarray", device)
    lend = copy is not None and not copy
    obj = obj if lend else reachable(obj)
    if (cuda := cuda_device(obj)) is not None:
        obj = Tensor(node.leaf(borrow(obj, cuda, copy=not lend)))
    if not lend:
        return Tensor(node_as(obj, dtype))
    x = node_of(obj) if isinstance(obj, Tensor) else constant_node(lent_array(obj))
    if dtype is not None and as_dtype(dtype) != x.dtype:
        raise InvalidArgument(f"asarray: copy=False cannot make {x.dtype} into {as_dtype(dtype)}")
    return Tensor(x)


@typed(like.from_dlpack)
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> AnyTensor:
    """`asarray` of an array that has `__dlpack__`."""
    check_device("from_dlpack", device)
    if not hasattr(x, "__dlpack__"):
        raise InvalidArgument(f"from_dlpack: a {type(x).__name__} has no __dlpack__: use asarray")
    return asarray(x, copy=copy)


@overload
def download(tree: _Of[D]) -> GPU[NDArray[D]]: ...
@overload
def download(tree: tuple[_Of[D], _Of[D2]]) -> GPU[tuple[NDArray[D], NDArray[D2]]]: ...
@overload
def download(
    tree: tuple[_Of[D], _Of[D2], _Of[D3]],
) -> GPU[tuple[NDArray[D], NDArray[D2], NDArray[D3]]]: ...
@overload
def download(tree: object) -> GPU[Any]: ...
def download(tree: object) -> GPU[Any]:
    """The program that gives `tree` with a NumPy array of your own in place of each tensor."""
    return Effect(lambda session: to_host(session, tree), caller())


def compute(tree: A) -> GPU[A]:
    """The program that gives `tree` with its tensors evaluated and resident on the device."""
    return Effect(lambda session: make_resident(session, tree), caller())
