"""Cholesky, QR, eigenvalue and singular value decompositions.

An eigenvector, and a column of `U`, is scaled so that its first element with at least 0.9 of the
largest magnitude is real and positive.
"""

from typing import Any, Literal, NamedTuple

from gpudsl.base.dtypes import DType, complex_dtype, real_dtype
from gpudsl.linalg.operands import factorised, inexact, matrices, unless_flagged
from gpudsl.tensor.arguments import flag, one_of
from gpudsl.tensor.creation import eye, zeros
from gpudsl.tensor.manipulation import broadcast_to
from gpudsl.tensor.tensor import AnyTensor


class QRResult(NamedTuple):
    """The result of `qr`."""

    Q: AnyTensor
    R: AnyTensor


class EighResult(NamedTuple):
    """The result of `eigh`."""

    eigenvalues: AnyTensor
    eigenvectors: AnyTensor


class EigResult(NamedTuple):
    """The result of `eig`."""

    eigenvalues: AnyTensor
    eigenvectors: AnyTensor


class SVDResult(NamedTuple):
    """The result of `svd`."""

    U: AnyTensor
    S: AnyTensor
    Vh: AnyTensor


def _identities(a: AnyTensor, rows: int, columns: int, dtype: DType) -> AnyTensor:
    """The basis that an empty matrix has."""
    return broadcast_to(eye(rows, columns, dtype=dtype), (*a.shape[:-2], rows, columns))


def cholesky(x: Any, /, *, upper: bool = False) -> AnyTensor:
    """The lower triangular `L` with `L @ L.mT.conj() == x`, or with `upper` its adjoint.

    It reads only that triangle of `x`. A matrix that is not positive definite is `InvalidArgument`.
    """
    a, upper = inexact(matrices("cholesky", x, square=True)), flag("cholesky: upper", upper)
    if not a.size:
        return a
    factor, failed = factorised("cholesky", a.mT if upper else a)
    return unless_flagged(
        "cholesky", factor.mT if upper else factor, failed, "not positive definite"
    )


def qr(x: Any, /, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Orthonormal columns `Q`, and an upper triangular `R` whose diagonal is not negative.

    `Q` has as many columns as the shorter side of `x`, or with "complete" it is square.
    """
    a = inexact(matrices("qr", x))
    *batch, rows, columns = a.shape
    complete = one_of("qr: mode", mode, ("reduced", "complete")) == "complete" and rows > columns
    if a.size:
        return QRResult(*factorised("qr", a, complete=complete))
    kept = rows if complete else min(rows, columns)
    return QRResult(_identities(a, rows, kept, a.dtype), zeros((*batch, kept, columns), a.dtype))


def _eigen(name: str, x: Any, triangle: str, *, vectors: bool) -> list[AnyTensor]:
    a, is_hermitian = inexact(matrices(name, x, square=True)), name.endswith("h")
    a = a.mT.conj() if one_of(f"{name}: UPLO", triangle, ("L", "U")) == "U" else a
    if a.size:
        return factorised("eigh" if is_hermitian else "eig", a, vectors=vectors)
    dtype = real_dtype(a.dtype) if is_hermitian else complex_dtype(a.dtype)
    return [zeros(a.shape[:-1], dtype), a if is_hermitian else a.astype(dtype)]


def eigh(x: Any, /, UPLO: Literal["L", "U"] = "L") -> EighResult:  # noqa: N803
    """The ascending eigenvalues of Hermitian matrices, and an orthonormal column for each.

    It reads only the lower triangle, or the upper one.
    """
    return EighResult(*_eigen("eigh", x, UPLO, vectors=True))


def eigvalsh(x: Any, /, UPLO: Literal["L", "U"] = "L") -> AnyTensor:  # noqa: N803
    """The eigenvalues that `eigh` gives."""
    return _eigen("eigvalsh", x, UPLO, vectors=False)[0]


def eig(x: Any, /) -> EigResult:
    """The eigenvalues of square matrices, in the order of `sort`, and a unit column for each.

    Both are complex. Without LAPACK or cuSOLVER, a compiling interpreter gives `Unsupported`.
    """
    return EigResult(*_eigen("eig", x, "L", vectors=True))


def eigvals(x: Any, /) -> AnyTensor:
    """The eigenvalues that `eig` gives."""
    return _eigen("eigvals", x, "L", vectors=False)[0]


def svd(x: Any, /, full_matrices: bool = True) -> SVDResult:
    """Unitary `U` and `Vh`, and the descending singular values `S`, with `U * S @ Vh == x`.

    Without `full_matrices`, `U` has only a column and `Vh` only a row for each singular value.
    """
    a = inexact(matrices("svd", x))
    rows, columns = a.shape[-2:]
    complete = flag("svd: full_matrices", full_matrices) and rows != columns
    if a.size:
        values, u, vh = factorised("svd", a, vectors=True, complete=complete)
        return SVDResult(u, values, vh)
    left, right = (rows, columns) if complete else (min(rows, columns),) * 2
    u, vh = _identities(a, rows, left, a.dtype), _identities(a, right, columns, a.dtype)
    return SVDResult(u, svdvals(a), vh)


def svdvals(x: Any, /) -> AnyTensor:
    """The singular values that `svd` gives."""
    a = inexact(matrices("svdvals", x))
    if not a.size:
        return zeros((*a.shape[:-2], min(a.shape[-2:])), real_dtype(a.dtype))
    return factorised("svd", a, vectors=False, complete=False)[0]
