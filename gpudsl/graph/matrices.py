"""Formulas on batches of real or complex matrices, which the factorisations share."""

import math

import numpy as np

from gpudsl.base.dtypes import BOOL, F32, I32, I64, DType, is_complex
from gpudsl.graph import node
from gpudsl.graph.expressions import Expr, call, concatenate, full, iota, where
from gpudsl.graph.graph import Shape

# A vector's phase is that of its first element with this share of the largest magnitude. With the
# largest itself, rounding would choose between the equal elements that symmetric problems have.
LEADING_SHARE = 0.9


def epsilon(x: Expr) -> float:
    """The machine epsilon of its dtype."""
    return float(np.finfo(x.dtype).eps)


def row_numbers(x: Expr) -> Expr:
    """A column that counts the rows."""
    return iota(x.shape[-2], I32)[:, None]


def column_numbers(x: Expr) -> Expr:
    """A row that counts the columns."""
    return iota(x.shape[-1], I32)[None]


def identity(shape: Shape, dtype: DType) -> Expr:
    """Matrices with ones on the diagonal."""
    return (iota(shape[-2], I32)[:, None] == iota(shape[-1], I32)).astype(dtype).broadcast(*shape)


def take(x: Expr, positions: Expr, axis: int) -> Expr:
    """`x` at a vector of positions on a negative `axis`, or at one, which stays with length 1."""
    positions = positions if positions.shape else positions[None]
    return Expr(node.gather(x.node, positions.astype(I64).node, len(x.shape) + axis))


def flattened(x: Expr) -> Expr:
    """Each matrix as one row."""
    return x.reshape(*x.shape[:-2], 1, x.shape[-2] * x.shape[-1])


def diagonal(x: Expr) -> Expr:
    """The diagonal of each matrix, as a row."""
    return flattened(x)[..., :: x.shape[-1] + 1][..., : min(x.shape[-2:])]


def hermitian(x: Expr) -> Expr:
    """The Hermitian matrices with the lower triangles of `x`."""
    rows, columns = row_numbers(x), column_numbers(x)
    mirrored = where(rows < columns, x.adjoint, x)
    return where(rows == columns, x.real, mirrored) if is_complex(x.dtype) else mirrored


def magnitude(x: Expr) -> Expr:
    """The larger of the absolute values of the parts: a cheap norm that cannot overflow."""
    return call("maximum", abs(x.real), abs(x.imag)) if is_complex(x.dtype) else abs(x)


def squared(x: Expr) -> Expr:
    """The square of the absolute value."""
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x


def phase(x: Expr) -> Expr:
    """`x / abs(x)`, and 1 for 0."""
    return where(x == 0, 1, call("sign", x)) if is_complex(x.dtype) else where(x < 0, -1, x.like(1))


def is_not_finite(x: Expr, *axes: int) -> Expr:
    """Whether there is a NaN or an infinity along `axes`, by default in each matrix."""
    return ~(magnitude(x) < math.inf).reduce("min", *(axes or (-2, -1)))


def poisoned(is_bad: Expr, x: Expr) -> Expr:
    """`x`, with NaN in each part where `is_bad` holds."""
    nan = complex(math.nan, math.nan) if is_complex(x.dtype) else math.nan
    return where(is_bad, Expr(node.constant(np.array(nan, x.dtype))), x)


def power_of_two_near(size: Expr) -> Expr:
    """The power of two at or below each `size`, but such that it and its reciprocal are normal."""
    info, bits = np.finfo(size.dtype), I32 if size.dtype == F32 else I64
    size = call("minimum", call("maximum", size, float(info.tiny)), 1 / float(info.tiny))
    exponent = Expr(node.bitcast(size.node, bits)) & -(1 << info.nmant)
    return Expr(node.bitcast(exponent.node, size.dtype))


def equilibrated(x: Expr) -> tuple[Expr, Expr, Expr]:
    """`x` over a scale that brings it near 1; that scale; and which matrices are not finite.

    Those become zeros, so that no iteration meets NaN.
    """
    size = magnitude(x).reduce("max", -2, -1)
    is_finite = size < math.inf
    scale = power_of_two_near(where(is_finite, size, 1))
    return where(is_finite, x * (1 / scale), 0), scale, ~is_finite


def column_norms(x: Expr) -> Expr:
    """The Euclidean norm of each column, with no underflow or overflow on the way."""
    scale = power_of_two_near(magnitude(x).reduce("max", -2))
    return call("sqrt", squared(x * (1 / scale)).sum(-2)) * scale


def is_leading(vectors: Expr) -> Expr:
    """Marks the element that gives each column its phase."""
    sizes = squared(vectors)
    is_large = sizes >= LEADING_SHARE**2 * sizes.reduce("max", -2)
    return row_numbers(vectors) == where(is_large, row_numbers(vectors), vectors.shape[-2]).reduce(
        "min", -2
    )


def in_phase(vectors: Expr) -> tuple[Expr, Expr]:
    """Columns whose leading elements are real and positive, and the phases that they had."""
    leading = is_leading(vectors)
    phases = phase(where(leading, vectors, 0).sum(-2))
    turned = vectors * phases.conj() + 0.0  # Which zeros are negative is left to chance otherwise.
    return where(leading, turned.real, turned) if is_complex(turned.dtype) else turned, phases


def sorted_columns(keys: Expr, *matrices: Expr) -> list[Expr]:
    """The columns of `matrices`, in the ascending order of the row of `keys`. Ties keep theirs."""
    before = keys.transposed
    rows, columns = row_numbers(before), column_numbers(keys)
    precedes = (before < keys) | ((before == keys) & (rows < columns))
    goes_to = (precedes.astype(I32).sum(-2).transposed == columns)[..., None, :, :]
    return [where(goes_to, x[..., None], 0).sum(-2)[..., 0, :] for x in matrices]


def any_at_all(flags: Expr) -> Expr:
    """Whether any element is true, as a scalar."""
    return flags.reduce("max", *range(len(flags.shape))).reshape()


def for_each_matrix(x: Expr, value: bool) -> Expr:
    """A 1 x 1 matrix of `value` for each matrix of `x`."""
    return full(value, (*x.shape[:-2], 1, 1), BOOL)


def widened_phases(x: Expr, matrix: Expr) -> Expr:
    """The phases of the row `x`, and then ones, for each column of `matrix`."""
    missing = (*x.shape[:-1], matrix.shape[-1] - x.shape[-1])
    return concatenate([phase(x), full(1, missing, x.dtype)], -1)
