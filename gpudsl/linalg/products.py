"""Products, powers and diagonals, in the forms that the Array API's extension gives them."""

from typing import Any, SupportsIndex

from gpudsl.base.errors import InvalidShape
from gpudsl.graph import node
from gpudsl.linalg.operands import matrices
from gpudsl.linalg.systems import inverse
from gpudsl.tensor import contractions, diagonals
from gpudsl.tensor.arguments import axis_of, integer
from gpudsl.tensor.creation import eye
from gpudsl.tensor.joining import stack
from gpudsl.tensor.manipulation import broadcast_to, moveaxis
from gpudsl.tensor.operands import tensor_of
from gpudsl.tensor.tensor import AnyTensor


def cross(x1: Any, x2: Any, /, *, axis: SupportsIndex = -1) -> AnyTensor:
    """The cross products of the vectors of three along `axis`. The other axes broadcast."""
    given = tensor_of(x1), tensor_of(x2)
    a, b = (moveaxis(x, axis_of("cross", axis, x.ndim), 0) for x in given)
    if len(a) != 3 or len(b) != 3:
        raise InvalidShape(
            f"cross: axis {axis} of {given[0].shape} and {given[1].shape} must have length 3"
        )
    node.common_shape("cross", [a.shape[1:], b.shape[1:]])
    return stack([a[j] * b[k] - a[k] * b[j] for j, k in ((1, 2), (2, 0), (0, 1))], axis)


def outer(x1: Any, x2: Any, /) -> AnyTensor:
    """The outer product of two vectors."""
    a, b = tensor_of(x1), tensor_of(x2)
    if (a.ndim, b.ndim) != (1, 1):
        raise InvalidShape(f"outer: takes two vectors, not shapes {a.shape} and {b.shape}")
    return contractions.outer(a, b)


def diagonal(x: Any, /, *, offset: SupportsIndex = 0) -> AnyTensor:
    """A diagonal of each matrix, which is above the main one if `offset` is positive."""
    return diagonals.diagonal(matrices("diagonal", x), offset, -2, -1)


def trace(x: Any, /, *, offset: SupportsIndex = 0, dtype: Any = None) -> AnyTensor:
    """The `sum` of a diagonal of each matrix."""
    return diagonals.trace(matrices("trace", x), offset, -2, -1, dtype)


def matrix_power(x: Any, n: SupportsIndex, /) -> AnyTensor:
    """Each matrix to the whole power `n`, by repeated squaring. A negative one inverts it first."""
    a, exponent = matrices("matrix_power", x, square=True), integer("matrix_power: n", n)
    if not exponent:
        return broadcast_to(eye(a.shape[-1], dtype=a.dtype), a.shape)
    result = a = inverse("matrix_power", a) if exponent < 0 else a
    for bit in f"{abs(exponent):b}"[1:]:
        result = result @ result @ a if bit == "1" else result @ result
    return result
