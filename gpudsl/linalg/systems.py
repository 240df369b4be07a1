"""Linear systems, inverses and determinants."""

import math
from typing import Any, NamedTuple

from gpudsl.base.dtypes import promote, real_dtype
from gpudsl.base.errors import InvalidShape
from gpudsl.graph import node
from gpudsl.graph.expressions import Expr
from gpudsl.linalg.decompositions import svd
from gpudsl.linalg.norms import relative_tolerance
from gpudsl.linalg.operands import factorised, inexact, matrices, unless_flagged
from gpudsl.tensor.creation import eye, ones, zeros
from gpudsl.tensor.elementwise import where
from gpudsl.tensor.manipulation import broadcast_to, moveaxis
from gpudsl.tensor.operands import tensor_of
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.transforms.autodiff.factorisations import pseudoinverse_tangent
from gpudsl.transforms.ops.markers import Layer


class SlogdetResult(NamedTuple):
    """The result of `slogdet`."""

    sign: AnyTensor
    logabsdet: AnyTensor


def solved(name: str, a: AnyTensor, b: AnyTensor) -> AnyTensor:
    """`solve` for matrices of one floating type. Right sides that share `a` factorise it once."""
    batch = node.common_shape(
        f"{name} of {a.shape} and {b.shape}, batch axes", [a.shape[:-2], b.shape[:-2]]
    )
    b = broadcast_to(b, (*batch, *b.shape[-2:]))
    if not b.size:
        return b
    own = (1,) * (b.ndim - a.ndim) + a.shape[:-2]
    shared = [axis for axis, length in enumerate(own) if length != batch[axis]]
    ends = range(b.ndim - len(shared), b.ndim)
    columns = moveaxis(b, shared, ends)
    x, singular = factorised(
        "solve", a, columns.reshape(*a.shape[:-1], math.prod(columns.shape[-1 - len(shared) :]))
    )
    return unless_flagged(
        name, moveaxis(x.reshape(columns.shape), ends, shared), singular, "singular"
    )


def solve(x1: Any, x2: Any, /) -> AnyTensor:
    """The `x` with `x1 @ x == x2`, by LU factorisation with partial pivoting.

    `x2` is one vector, or matrices whose batch broadcasts with that of `x1`. A singular matrix is
    `InvalidArgument`: one with a pivot that is no larger than its own rounding error.
    """
    a, b = matrices("solve", x1, square=True), tensor_of(x2)
    if not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        advice = ": for a batch of vectors, write x2[..., None]" if b.shape == a.shape[:-1] else ""
        raise InvalidShape(f"solve: a right side of shape {b.shape} does not fit {a.shape}{advice}")
    a, b = (inexact(x.astype(promote(a.dtype, b.dtype))) for x in (a, b))
    return solved("solve", a, b[:, None])[..., 0] if b.ndim == 1 else solved("solve", a, b)


def inverse(name: str, x: Any) -> AnyTensor:
    """`inv`, for the function `name`."""
    a = inexact(matrices(name, x, square=True))
    return solved(name, a, eye(a.shape[-1], dtype=a.dtype))


def inv(x: Any, /) -> AnyTensor:
    """The inverse. A singular matrix is `InvalidArgument`, as in `solve`."""
    return inverse("inv", x)


def det(x: Any, /) -> AnyTensor:
    """The determinant."""
    a = inexact(matrices("det", x, square=True))
    return factorised("det", a)[0] if a.size else ones(a.shape[:-2], a.dtype)


def slogdet(x: Any, /) -> SlogdetResult:
    """The sign of the determinant, which may be 0, and the logarithm of its absolute value."""
    a = inexact(matrices("slogdet", x, square=True))
    if not a.size:
        return SlogdetResult(det(a), zeros(a.shape[:-2], real_dtype(a.dtype)))
    return SlogdetResult(*factorised("slogdet", a))


def _pseudoinverse(a: AnyTensor, rtol: AnyTensor, axes: object) -> AnyTensor:
    u, values, vh = svd(a, full_matrices=False)
    values = values[..., None]
    weights = where(values <= rtol * values[..., :1, :], 0, 1 / values)
    return vh.mT.conj() @ (u.mT.conj() * weights)


def _tangent(
    y: AnyTensor, a: AnyTensor, _: AnyTensor, t: AnyTensor, __: AnyTensor, axes: object
) -> AnyTensor:
    return Tensor(pseudoinverse_tangent(*(Expr(x._node) for x in (a, y, t))).node)


def pinv(x: Any, /, *, rtol: Any = None) -> AnyTensor:
    """The pseudoinverse. Singular values up to `rtol` times the largest count as zero.

    `rtol` broadcasts with the batch. By default it is the longer side times the machine epsilon.
    """
    a = inexact(matrices("pinv", x))
    a, tolerance = relative_tolerance("pinv", a, rtol)
    if not a.size:
        return a.mT
    return Tensor(Layer(_pseudoinverse, _tangent, (-2, -1)).of(a._node, tolerance[..., None]._node))
