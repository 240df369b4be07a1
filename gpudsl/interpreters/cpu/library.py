"""The composites that the oracle hands to NumPy's `fft` and `linalg`, in double precision.

Their results are then given the signs, the order and the NaNs that docs/linalg.md specifies.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import C128, is_complex
from gpudsl.graph.primitives import Call
from gpudsl.interpreters.cpu.scalars import wide

_LEADING_SHARE = 0.9


def _adjoint(a: Array) -> Array:
    return a.mT.conj()


def _phases(x: Array) -> Array:
    return np.where(x == 0, 1, np.sign(x))


def _replaced(a: Array, is_bad: Array) -> Array:
    """`a` in double precision, with an identity in place of each matrix that `is_bad`."""
    return np.where(is_bad[..., None, None], np.eye(*a.shape[-2:]), wide(a))


def _poisoned(x: Array, is_bad: Array) -> Array:
    """`x`, with NaN wherever `is_bad`, which has its leading axes."""
    nan = complex(np.nan, np.nan) if is_complex(x.dtype) else np.nan
    return np.where(is_bad.reshape(is_bad.shape + (1,) * (x.ndim - is_bad.ndim)), nan, x + 0)


def _is_not_finite(a: Array) -> Array:
    return np.asarray(~np.isfinite(a).all((-2, -1)))


def _of_finite(f: Callable[..., Sequence[Array]]) -> Callable[..., list[Array]]:
    """`f`, which never sees a matrix that is not finite. All results for such a one are NaN."""

    def guarded(a: Array, **attributes: bool) -> list[Array]:
        is_bad = _is_not_finite(a)
        return [_poisoned(np.asarray(x), is_bad) for x in f(_replaced(a, is_bad), **attributes)]

    return guarded


def _is_singular(a: Array, epsilon: float) -> Array:
    """Whether a pivot is lost in the rounding of its terms. NumPy does not give its pivots."""
    a, n = a.reshape(-1, *a.shape[-2:]).copy(), a.shape[-1]
    every, is_lost = np.arange(len(a)), np.zeros(len(a), bool)
    for k in range(n):
        a[:, k:, k : k + 1] -= a[:, k:, :k] @ a[:, :k, k : k + 1]
        best = k + abs(a[:, k:, k]).argmax(-1)
        a[every, k], a[every, best] = a[every, best], a[every, k]
        is_lost |= abs(a[:, k, k]) <= (epsilon * abs(a[:, k, :k]) * abs(a[:, :k, k])).sum(-1)
        a[:, k : k + 1, k + 1 :] -= a[:, k : k + 1, :k] @ a[:, :k, k + 1 :]
        a[:, k + 1 :, k] /= np.where(is_lost, np.inf, a[:, k, k])[:, None]
    return is_lost


def _solve(a: Array, b: Array) -> list[Array]:
    is_bad, epsilon = _is_not_finite(a), float(np.finfo(a.dtype).eps)
    a = _replaced(a, is_bad)
    is_singular = _is_singular(a, epsilon).reshape(is_bad.shape) | (np.linalg.slogdet(a).sign == 0)
    x = np.linalg.solve(_replaced(a, is_singular), wide(b))
    is_lost = (is_bad | is_singular)[..., None] | ~np.isfinite(b).all(-2)
    return [_poisoned(x.mT, is_lost).mT, is_singular]


def _cholesky(a: Array) -> list[Array]:
    is_bad = _is_not_finite(np.tril(a))
    factors, has_failed = _replaced(np.tril(a), is_bad), np.zeros(is_bad.shape, bool)
    try:
        factors = np.linalg.cholesky(factors)
    except np.linalg.LinAlgError:  # It does not say which.
        for place in np.ndindex(is_bad.shape):
            try:
                factors[place] = np.linalg.cholesky(factors[place])
            except np.linalg.LinAlgError:
                has_failed[place] = True
    return [np.tril(_poisoned(factors, is_bad | has_failed)), has_failed]


def _qr(a: Array, *, complete: bool) -> list[Array]:
    q, r = _of_finite(lambda x: np.linalg.qr(x, "complete" if complete else "reduced"))(a)
    phases = np.ones_like(q[..., :1, :])
    phases[..., 0, : min(a.shape[-2:])] = _phases(np.diagonal(r, 0, -2, -1))
    return [q * phases + 0, np.triu(r * _adjoint(phases) + 0)]


def _in_phase(vectors: Array) -> tuple[Array, Array]:
    """Columns whose leading elements are real and positive, and the phases that they had."""
    sizes = abs(vectors)
    leading = (sizes >= _LEADING_SHARE * sizes.max(-2, keepdims=True)).argmax(-2, keepdims=True)
    phases = _phases(np.take_along_axis(vectors, leading, -2))
    turned = vectors * phases.conj()
    np.put_along_axis(turned, leading, np.take_along_axis(sizes, leading, -2), -2)
    return turned, phases


@_of_finite
def _eigh_of_triangle(a: Array, *, vectors: bool) -> list[Array]:
    if not vectors:
        return [np.linalg.eigvalsh(a)]
    values, basis = np.linalg.eigh(a)
    return [values, _in_phase(basis)[0]]


def _eigh(a: Array, *, vectors: bool) -> list[Array]:
    lower = np.where(np.eye(a.shape[-1], dtype=bool), a.real, np.tril(a))
    return _eigh_of_triangle(lower, vectors=vectors)


@_of_finite
def _svd(a: Array, *, vectors: bool, complete: bool) -> list[Array]:
    if not vectors:
        return [np.linalg.svdvals(a)]
    (u, values, vh), count = np.linalg.svd(a, complete), min(a.shape[-2:])
    (u, phases), (v, _) = _in_phase(u), _in_phase(_adjoint(vh))
    v[..., :count] = _adjoint(vh)[..., :count] * phases[..., :count].conj()
    return [values, u, _adjoint(v)]


@_of_finite
def _eig(a: Array, *, vectors: bool) -> list[Array]:
    if not vectors:
        return [np.sort(np.linalg.eigvals(a).astype(C128))]
    values, basis = (x.astype(C128) for x in np.linalg.eig(a))
    order = values.argsort(kind="stable")
    basis = np.take_along_axis(basis, order[..., None, :], -1)
    return [np.take_along_axis(values, order, -1), _in_phase(basis)[0]]


def compute(op: Call, xs: Sequence[Array]) -> list[Array]:
    """The results of a call whose name is in `LIBRARY`, before they are rounded."""
    return list(map(np.asarray, LIBRARY[op.name](*xs, **dict(op.attributes))))


LIBRARY: dict[str, Callable[..., Sequence[Any]]] = {
    "fft": lambda z: [np.fft.fft(wide(z))],
    "rfft": lambda x: [np.fft.rfft(wide(x))],
    "irfft": lambda z, length: [np.fft.irfft(wide(z), length, norm="forward")],
    "solve": _solve,
    "det": _of_finite(lambda a: [np.linalg.det(a)]),
    "slogdet": _of_finite(np.linalg.slogdet),
    "cholesky": _cholesky,
    "qr": _qr,
    "eigh": _eigh,
    "svd": _svd,
    "eig": _eig,
}
