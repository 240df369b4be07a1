"""Constants from other libraries' arrays, and the programs that compute and download tensors."""

from __future__ import annotations

from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from gpudsl.base.dtypes import as_dtype
from gpudsl.base.errors import InvalidArgument
from gpudsl.base.location import caller
from gpudsl.effects.evaluation import make_resident, to_host
from gpudsl.effects.program import GPU, Effect
from gpudsl.graph import node
from gpudsl.runtime.borrowing import borrow, reachable
from gpudsl.tensor import signatures as like
from gpudsl.tensor.arguments import check_device
from gpudsl.tensor.host import (
    cuda_device,
    lent_array,
)
from gpudsl.tensor.operands import constant_node, node_as, node_of
from gpudsl.tensor.signatures import typed
from gpudsl.tensor.tensor import AnyTensor, Tensor

A = TypeVar("A")
D = TypeVar("D", bound=np.generic)
D2 = TypeVar("D2", bound=np.generic)
D3 = TypeVar("D3", bound=np.generic)
_Of: TypeAlias = Tensor[D, *tuple[Any, ...]]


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
