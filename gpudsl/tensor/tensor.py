"""`Tensor`: an immutable, lazy array, with NumPy's operators and methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeAlias, TypeVar, TypeVarTuple

import numpy as np

from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph.node import Node
from gpudsl.tensor import indexing
from gpudsl.tensor import signatures as like
from gpudsl.tensor.device import LazyDevice, check_device
from gpudsl.tensor.namespace import namespace
from gpudsl.tensor.signatures import typed

if TYPE_CHECKING:
    from gpudsl.tensor.arguments import Axes, ShapeLike

D = TypeVar("D", bound=np.generic)
Dims = TypeVarTuple("Dims")


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    """The method for an elementwise function. Weak numbers stay weak, as Python's own do."""

    def method(*xs: Any) -> Any:
        result = getattr(elementwise, name)(*(xs[::-1] if reflected else xs))
        if result._node.dtype.itemsize == 8 and all(map(operands.is_weak, xs)):
            return Tensor(result._node, weak=True)
        return result

    return method


def _method(name: str) -> Callable[..., Any]:
    """The method for a function whose first argument is the tensor."""

    def method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(namespace(), name)(self, *args, **kwargs)

    method.__doc__ = f"`gd.{name}(self, ...)`."
    return method


def _refused(message: str) -> Callable[..., NoReturn]:
    def method(*_: Any, **__: Any) -> NoReturn:
        raise InvalidArgument(message)

    return method


def _not_known(what: str, instead: str) -> Callable[..., NoReturn]:
    return _refused(f"{what} needs the tensor's value, which is not computed: {instead}")


_DOWNLOAD = "write `value = yield from gd.download(x)`, or return it from a jit function"
_STATIC = "give a jit function such an argument as an int or a tuple, or name it in static="


class Tensor(Generic[D, *Dims]):
    """A node of a symbolic graph. Building one runs nothing.

    Tensors come from `upload`, `asarray`, functions such as `zeros`, and the arguments of `jit`
    functions. A method such as `x.sum(...)` is the function `gd.sum(x, ...)`. The type
    parameters are the dtype and one name for each axis, as in `Tensor[float32, Batch, In]`.
    """

    __slots__ = ("__weakref__", "_node", "_weak")
    __array_ufunc__ = None  # Makes `array + tensor` ours to answer.

    def __init__(self, node: Node, *, weak: bool = False) -> None:
        if not isinstance(node, Node):
            raise InvalidArgument("tensors are made by gd.upload and gd.asarray")
        self._node = node
        self._weak = weak

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._node.shape

    @property
    def dtype(self) -> np.dtype[D]:
        """The element type."""
        return self._node.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes in an element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes that the elements would take."""
        return self.size * self.itemsize

    @property
    def device(self) -> LazyDevice:
        """The one symbolic device. A program says where a tensor is computed."""
        return LazyDevice.ANY

    def to_device(self, device: LazyDevice, /, *, stream: None = None) -> Tensor[D, *Dims]:
        """The tensor itself, given the one device that there is."""
        check_device("to_device", device)
        if stream is not None:
            raise InvalidArgument(f"to_device: a lazy tensor is on no stream, not {stream!r}")
        return self

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        return namespace(api_version)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidShape("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor[D, *tuple[Any, ...]]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: object) -> Tensor[D, *tuple[Any, ...]]:
        return Tensor(indexing.index(self._node, key))

    @property
    def at(self) -> updates.Indexer[D, *Dims]:
        """Pure updates: `x.at[index].set(v)`, and `add`, `multiply`, `min` and `max` likewise."""
        return updates.Indexer(self)

    def copy(self) -> Tensor[D, *Dims]:
        """The tensor itself, since it is immutable."""
        return self

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Tensor[D, *Dims]:
        return self

    if not TYPE_CHECKING:  # Type checkers should go on rejecting these.
        __bool__ = _not_known("bool(x), `if`, `and` or `or`", f"use gd.where, & and |; {_DOWNLOAD}")
        __float__ = _not_known("float(x)", f"{_DOWNLOAD}; or {_STATIC}")
        __int__ = _not_known("int(x)", f"{_DOWNLOAD}; or {_STATIC}")
        __complex__ = _not_known("complex(x)", _DOWNLOAD)
        __index__ = _not_known("a length, axis or index", _STATIC)
        __array__ = _not_known("np.asarray(x)", _DOWNLOAD)
        __dlpack__ = __dlpack_device__ = _not_known("DLPack", _DOWNLOAD)
        item = _not_known("x.item()", _DOWNLOAD)
        tolist = _not_known("x.tolist()", _DOWNLOAD)
        __setitem__ = _refused("tensors are immutable: write `x = x.at[index].set(value)`")
        sort = _refused("tensors are immutable: write `x = gd.sort(x)`")
        fill = _refused("tensors are immutable: write `x = gd.full_like(x, value)`")

        def __array_function__(self, function, *_):
            name = function.__name__
            raise InvalidArgument(f"NumPy's {name} cannot take a tensor: use gd's, or {_DOWNLOAD}")

    # A method under `typed` must annotate `self`, or mypy ignores its type when reading its cache.
    @typed(like.comparison)
    def __eq__(self: Any, other: object) -> Any:  # type: ignore[override]
        return NotImplemented if other is None else elementwise.equal(self, other)

    @typed(like.comparison)
    def __ne__(self: Any, other: object) -> Any:  # type: ignore[override]
        return NotImplemented if other is None else elementwise.not_equal(self, other)

    __lt__ = typed(like.comparison)(_operator("less"))
    __le__ = typed(like.comparison)(_operator("less_equal"))
    __gt__ = typed(like.comparison)(_operator("greater"))
    __ge__ = typed(like.comparison)(_operator("greater_equal"))
    __neg__ = typed(like.unary)(_operator("negative"))
    __pos__ = typed(like.unary)(_operator("positive"))
    __abs__ = typed(like.unary)(_operator("abs"))
    __invert__ = typed(like.unary)(_operator("bitwise_invert"))
    __add__ = typed(like.arithmetic)(_operator("add"))
    __radd__ = typed(like.arithmetic)(_operator("add", reflected=True))
    __sub__ = typed(like.arithmetic)(_operator("subtract"))
    __rsub__ = typed(like.arithmetic)(_operator("subtract", reflected=True))
    __mul__ = typed(like.arithmetic)(_operator("multiply"))
    __rmul__ = typed(like.arithmetic)(_operator("multiply", reflected=True))
    __truediv__ = typed(like.division)(_operator("divide"))
    __rtruediv__ = typed(like.division)(_operator("divide", reflected=True))
    __floordiv__ = typed(like.arithmetic)(_operator("floor_divide"))
    __rfloordiv__ = typed(like.arithmetic)(_operator("floor_divide", reflected=True))
    __mod__ = typed(like.arithmetic)(_operator("remainder"))
    __rmod__ = typed(like.arithmetic)(_operator("remainder", reflected=True))
    __pow__ = typed(like.arithmetic)(_operator("pow"))
    __rpow__ = typed(like.arithmetic)(_operator("pow", reflected=True))
    __and__ = typed(like.arithmetic)(_operator("bitwise_and"))
    __rand__ = typed(like.arithmetic)(_operator("bitwise_and", reflected=True))
    __or__ = typed(like.arithmetic)(_operator("bitwise_or"))
    __ror__ = typed(like.arithmetic)(_operator("bitwise_or", reflected=True))
    __xor__ = typed(like.arithmetic)(_operator("bitwise_xor"))
    __rxor__ = typed(like.arithmetic)(_operator("bitwise_xor", reflected=True))
    __lshift__ = typed(like.arithmetic)(_operator("bitwise_left_shift"))
    __rlshift__ = typed(like.arithmetic)(_operator("bitwise_left_shift", reflected=True))
    __rshift__ = typed(like.arithmetic)(_operator("bitwise_right_shift"))
    __rrshift__ = typed(like.arithmetic)(_operator("bitwise_right_shift", reflected=True))

    @typed(like.matmul)
    def __matmul__(self: Any, other: Any) -> Any:
        return products.matmul(self, other)

    def __rmatmul__(self, other: np.ndarray[Any, Any] | list[Any]) -> Tensor[Any, *tuple[Any, ...]]:
        return products.matmul(other, self)

    def reshape(self, *shape: ShapeLike, copy: bool | None = None) -> Tensor[D, *tuple[Any, ...]]:
        """`gd.reshape`, with the lengths as one tuple or as several arguments."""
        lengths: Any = shape[0] if len(shape) == 1 else shape
        return manipulation.reshape(self, lengths)

    def transpose(self, *axes: Axes | None) -> Tensor[D, *tuple[Any, ...]]:
        """`gd.permute_dims`, with the axes as one tuple or as several arguments."""
        order: Any = axes[0] if len(axes) == 1 else axes or None
        return manipulation.permute_dims(self, order)

    if TYPE_CHECKING:
        T: like.Reversed
        mT: like.MatrixTransposed  # noqa: N815
    else:

        @property
        def T(self):  # noqa: N802
            """The tensor with its axes reversed."""
            return manipulation.permute_dims(self)

        @property
        def mT(self):  # noqa: N802
            """The tensor with its last two axes swapped."""
            return manipulation.matrix_transpose(self)

    all = typed(like.quantifier)(_method("all"))
    any = typed(like.quantifier)(_method("any"))
    argmax = typed(like.position)(_method("argmax"))
    argmin = typed(like.position)(_method("argmin"))
    argsort = typed(like.argsort)(_method("argsort"))
    astype = typed(like.astype)(_method("astype"))
    clip = typed(like.clip)(_method("clip"))
    conj = typed(like.unary)(_method("conj"))
    cumprod = typed(like.cumsum)(_method("cumprod"))
    cumsum = typed(like.cumsum)(_method("cumsum"))
    dot = typed(like.dot)(_method("dot"))
    flatten = typed(like.ravel)(_method("ravel"))
    max = typed(like.extreme)(_method("max"))
    mean = typed(like.total)(_method("mean"))
    min = typed(like.extreme)(_method("min"))
    prod = typed(like.total)(_method("prod"))
    ravel = typed(like.ravel)(_method("ravel"))
    repeat = typed(like.repeat)(_method("repeat"))
    round = typed(like.round)(_method("round"))
    searchsorted = typed(like.searchsorted)(_method("searchsorted"))
    squeeze = typed(like.expand_dims)(_method("squeeze"))
    std = typed(like.var)(_method("std"))
    sum = typed(like.total)(_method("sum"))
    swapaxes = typed(like.swapaxes)(_method("swapaxes"))
    take = typed(like.take)(_method("take"))
    var = typed(like.var)(_method("var"))


AnyTensor: TypeAlias = Tensor[Any, *tuple[Any, ...]]
Tensor0: TypeAlias = Tensor[D, *tuple[()]]
Tensor1: TypeAlias = Tensor[D, Any]
Tensor2: TypeAlias = Tensor[D, Any, Any]
Tensor3: TypeAlias = Tensor[D, Any, Any, Any]
Tensor4: TypeAlias = Tensor[D, Any, Any, Any, Any]

# These modules need the class, and its methods need them.
from gpudsl.tensor import elementwise, manipulation, operands, products, updates  # noqa: E402
