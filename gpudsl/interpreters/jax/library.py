"""The routines of `graph/factorisations.py` and the FFT, as XLA's own operations."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax
from jax import numpy as jnp
from jax.scipy.linalg import lu_solve


def _fft(z: Array) -> list[Array]:
    """XLA on a CPU may give an FFT a column-major operand, and then fail. A vector has no order."""
    rows = lax.optimization_barrier(z.reshape(-1)).reshape(z.shape)  # type: ignore[no-untyped-call]
    return [lax.fft(rows, lax.FftType.FFT, z.shape[-1:])]


def _getrf(a: Array) -> list[Array]:
    factors, pivots, _ = lax.linalg.lu(a)
    swaps = (pivots != jnp.arange(a.shape[-1])).sum(-1)
    return [factors, (swaps % 2 == 1)[..., None, None]]


def _gesv(a: Array, b: Array) -> list[Array]:
    factors, pivots, _ = lax.linalg.lu(a)
    return [factors, lu_solve((factors, pivots), b)]


def _heevd(a: Array, *, vectors: bool) -> list[Array]:
    basis, values = lax.linalg.eigh(a, symmetrize_input=False)
    return [values[..., None, :], basis][: 1 + vectors]


def _gesdd(a: Array, *, vectors: bool, complete: bool) -> list[Array]:
    if not vectors:
        return [lax.linalg.svd(a, compute_uv=False)[..., None, :]]
    u, values, vh = lax.linalg.svd(a, full_matrices=complete)
    return [values[..., None, :], u, vh.mT.conj()]


def _geev(a: Array, *, vectors: bool) -> list[Array]:
    options = {"compute_left_eigenvectors": False, "compute_right_eigenvectors": vectors}
    values, *basis = lax.linalg.eig(a, **options)  # type: ignore[arg-type]
    return [values[..., None, :], *basis]


LIBRARY: dict[str, Callable[..., Sequence[Any]]] = {
    "fft": _fft,
    "getrf": _getrf,
    "gesv": _gesv,
    "potrf": lambda a: [lax.linalg.cholesky(a, symmetrize_input=False)],
    "geqrf": lambda a, complete: lax.linalg.qr(a, full_matrices=complete),
    "heevd": _heevd,
    "gesdd": _gesdd,
    "geev": _geev,
}
