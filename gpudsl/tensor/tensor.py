"""`Tensor`: an immutable, lazy array.

The array functions build tensors, so they import this module and it cannot import them. A method
that is one of those functions, such as `sum` or `+`, is declared here and defined in methods.py.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, TypeVarTuple

import numpy as np

from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph.node import Node, reshape
from gpudsl.tensor import dlpack
from gpudsl.tensor.arguments import Axes, LazyDevice, ShapeLike, check_device, infer_shape
from gpudsl.tensor.axes import matrix_transposed, permuted
from gpudsl.tensor.refusals import DOWNLOAD, STATIC, needs_value, refused

if TYPE_CHECKING:
    from gpudsl.tensor import signatures as like

D = TypeVar("D", bound=np.generic)
Dims = TypeVarTuple("Dims")


class Tensor(Generic[D, *Dims]):
    """A node of a symbolic graph. Building one runs nothing.

    Tensors come from `upload`, `asarray`, functions such as `zeros`, and the arguments of `jit`
    functions. A method such as `x.sum(...)` is the function `gd.sum(x, ...)`. The type
    parameters are the dtype and one name for each axis, as in `Tensor[float32, Batch, In]`.
    """

    __slots__ = ("__weakref__", "_node", "_weak")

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

    def __dlpack_device__(self) -> tuple[int, int]:
        """The device on which a computed tensor is offered: a CUDA device, or else the host."""
        return dlpack.computed(self._node).dlpack_device()

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports a computed tensor, on `cuda`, `llvm` and `cpu` with no copy. Do not change it."""
        return dlpack.export(self._node, stream, max_version, dl_device, copy)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidShape("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor[D, *tuple[Any, ...]]]:
        return map(self.__getitem__, range(len(self)))

    def reshape(self, *shape: ShapeLike, copy: bool | None = None) -> Tensor[D, *tuple[Any, ...]]:
        """`gd.reshape`, with the lengths as one tuple or as several arguments."""
        lengths: Any = shape[0] if len(shape) == 1 else shape
        return Tensor(reshape(self._node, infer_shape("reshape", lengths, self.shape)))

    def transpose(self, *axes: Axes | None) -> Tensor[D, *tuple[Any, ...]]:
        """`gd.permute_dims`, with the axes as one tuple or as several arguments."""
        order: Any = axes[0] if len(axes) == 1 else axes or None
        return Tensor(permuted(self._node, order))

    def copy(self) -> Tensor[D, *Dims]:
        """The tensor itself, since it is immutable."""
        return self

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Tensor[D, *Dims]:
        return self

    if TYPE_CHECKING:
        T: like.Reversed
        mT: like.MatrixTransposed  # noqa: N815
    else:

        @property
        def T(self):  # noqa: N802
            """The tensor with its axes reversed."""
            return Tensor(permuted(self._node, None))

        @property
        def mT(self):  # noqa: N802
            """The tensor with its last two axes swapped."""
            return Tensor(matrix_transposed(self._node))

    if not TYPE_CHECKING:  # Hidden, so that type checkers reject these too.
        __hash__ = None  # `==` is elementwise.
        __bool__ = needs_value(
            "bool(x), `if`, `and` or `or`",
            f"use gd.where, & and |; {DOWNLOAD}",
            "use gd.where or gd.cond for `if`, gd.while_loop for `while`, & and | for `and` and "
            "`or`, and gd.minimum and gd.maximum for `min` and `max`",
        )
        __float__ = needs_value(
            "float(x)",
            f"{DOWNLOAD}; or {STATIC}",
            f"write `x.astype(gd.float32)`, and gd's functions in place of math's; or {STATIC}",
        )
        __int__ = needs_value(
            "int(x)", f"{DOWNLOAD}; or {STATIC}", f"write `x.astype(gd.int64)`; or {STATIC}"
        )
        __complex__ = needs_value("complex(x)", DOWNLOAD)
        __index__ = needs_value(
            "a length, axis or index",
            f"for `range(n)`, write `gd.fori_loop(0, n, body, init)`; {DOWNLOAD}; or {STATIC}",
            "for `range(i)`, write a nested loop, `gd.fori_loop(0, i, body, init)`; "
            f"a shape cannot change from pass to pass of a loop; {STATIC}",
        )
        __array__ = needs_value(
            "np.asarray(x)",
            DOWNLOAD,
            "use gd's functions, such as `gd.take(table, i)` and `gd.stack([x, y])`, "
            "or return it from the jit function",
        )
        item = needs_value("x.item()", DOWNLOAD, "use the tensor itself, or return it")
        tolist = needs_value("x.tolist()", DOWNLOAD, "use the tensor itself, or return it")
        __setitem__ = refused("tensors are immutable: write `x = x.at[index].set(value)`")
        sort = refused("tensors are immutable: write `x = gd.sort(x)`")
        fill = refused("tensors are immutable: write `x = gd.full_like(x, value)`")

    if TYPE_CHECKING:  # The static types of what methods.py defines.
        at: like.At
        """Pure updates: `x.at[index].set(v)`, and `add`, `multiply`, `min` and `max` likewise."""

        real: like.Part
        imag: like.Part

        def __array_namespace__(self, /, *, api_version: str | None = None) -> Any: ...
        def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *xs: Any, **kw: Any) -> Any: ...
        def __array_function__(self, function: Any, types: Any, args: Any, kw: Any, /) -> Any: ...
        def __getitem__(self, key: object) -> Tensor[D, *tuple[Any, ...]]: ...
        def __rmatmul__(self, other: np.ndarray[Any, Any] | list[Any]) -> AnyTensor: ...

        __matmul__ = like.matmul
        __eq__ = like.comparison  # type: ignore[assignment]
        __ne__ = like.comparison  # type: ignore[assignment]
        __lt__ = like.comparison
        __le__ = like.comparison
        __gt__ = like.comparison
        __ge__ = like.comparison
        __neg__ = like.unary
        __pos__ = like.unary
        __abs__ = like.real_valued
        __invert__ = like.unary
        __add__ = __radd__ = like.arithmetic
        __sub__ = __rsub__ = like.arithmetic
        __mul__ = __rmul__ = like.arithmetic
        __truediv__ = __rtruediv__ = like.division
        __floordiv__ = __rfloordiv__ = like.arithmetic
        __mod__ = __rmod__ = like.arithmetic
        __pow__ = __rpow__ = like.arithmetic
        __and__ = __rand__ = like.arithmetic
        __or__ = __ror__ = like.arithmetic
        __xor__ = __rxor__ = like.arithmetic
        __lshift__ = __rlshift__ = like.arithmetic
        __rshift__ = __rrshift__ = like.arithmetic
        all = like.quantifier
        any = like.quantifier
        argmax = like.position
        argmin = like.position
        argsort = like.argsort
        astype = like.astype
        clip = like.clip
        conj = conjugate = like.unary
        cumprod = like.cumsum
        cumsum = like.cumsum
        diagonal = like.diagonal
        dot = like.dot
        flatten = like.ravel
        max = like.extreme
        mean = like.total
        min = like.extreme
        prod = like.total
        ravel = like.ravel
        repeat = like.repeat
        round = like.round
        searchsorted = like.searchsorted
        squeeze = like.expand_dims
        std = like.var
        sum = like.total
        swapaxes = like.swapaxes
        take = like.take
        trace = like.trace
        var = like.var
        view = like.bitcast


AnyTensor: TypeAlias = Tensor[Any, *tuple[Any, ...]]
Tensor0: TypeAlias = Tensor[D, *tuple[()]]
Tensor1: TypeAlias = Tensor[D, Any]
Tensor2: TypeAlias = Tensor[D, Any, Any]
Tensor3: TypeAlias = Tensor[D, Any, Any, Any]
Tensor4: TypeAlias = Tensor[D, Any, Any, Any, Any]
