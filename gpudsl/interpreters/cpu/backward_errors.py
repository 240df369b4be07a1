"""The results that a stable algorithm may give for a Fourier transform or a factorisation.

A factorisation is exact for a nearby matrix. So the matrix is perturbed and factorised again, which
moves an ill-conditioned result, or a factor that is not unique, as far as rounding could.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.graph.primitives import Call
from gpudsl.interpreters.cpu.library import compute
from gpudsl.interpreters.cpu.scalars import wide

_TRANSFORM_ERROR = 2  # In epsilons of the largest element of the result's row.
_CANCELLED = 16  # A term within so many of those errors may be zero, but for earlier ones.
_DOUBLE_EPSILON = 2.0**-52


def perturbed_results(
    op: Call,
    xs: Sequence[Array],
    finfo: Any,
    perturb: Callable[[Array, Array], Array],
    random: np.random.Generator,
    seed: int,
) -> list[Array]:
    """The results of a call in the oracle's library. `perturb(x, bound)` moves an array."""
    a = wide(xs[0])
    if op.name.endswith("fft"):
        (y,) = compute(op, xs)
        bound = _TRANSFORM_ERROR * finfo.eps * abs(y).max(-1, keepdims=True)
        is_zero = (abs(y) <= _CANCELLED * bound) & (seed % 4 == 1)  # Terms often cancel exactly.
        y = np.where(is_zero, 0, perturb(y, bound + finfo.smallest_subnormal * a.shape[-1]))
        # The algorithm decides which terms an infinity reaches, and which it makes NaN.
        is_unsafe = ~(abs(a).sum(-1, keepdims=True) * a.shape[-1] <= finfo.max)
        return [np.where(is_unsafe, (np.nan, np.inf, -np.inf, y)[seed % 4], y)]
    read = np.tril(a) if op.name in ("cholesky", "eigh") else a
    norms = np.hypot.reduce(abs(read).reshape(*a.shape[:-2], 1, -1), -1, keepdims=True)
    bound, batch = finfo.eps * norms + finfo.smallest_subnormal, a.ndim - 2
    ys = compute(op, [perturb(a, np.where(np.isfinite(bound), bound, 0)), *xs[1:]])
    if op.name in ("solve", "slogdet") and seed % 4 > 1:
        least = np.linalg.svdvals(np.where(np.isfinite(norms), a, 0))[..., -1:, None]
        is_lost = (least <= bound * a.shape[-1] ** 0.5) & np.isfinite(norms)  # It may be singular.
        if op.name == "solve":
            far = ys[0] + abs(ys[0]).max(-2, keepdims=True) / finfo.eps**0.5
            ys = [np.where(is_lost, far, ys[0]), ys[1] | is_lost[..., 0, 0] & (seed % 4 == 3)]
        else:
            ys = [np.where(is_lost[..., 0, 0], x, y) for x, y in zip((0, -np.inf), ys, strict=True)]
    if dict(op.attributes).get("complete"):
        _turn_spare_columns(
            ys[0] if op.name == "qr" else ys[1] if a.shape[-2] > a.shape[-1] else ys[2].mT,
            min(a.shape[-2:]),
            random,
        )
    error = finfo.eps * sum(a.shape[-2:]) ** 0.5

    def rounded(y: Array) -> Array:
        sizes = abs(y).max(tuple(range(batch, y.ndim)), keepdims=True)
        if op.name == "det":  # NumPy takes the exponential of a sum of logarithms.
            sizes = sizes * (1 + abs(np.log(sizes + (sizes == 0))) * _DOUBLE_EPSILON / finfo.eps)
        return perturb(y, error * (sizes + (op.name == "slogdet")) + finfo.smallest_subnormal)

    return [y if y.dtype == bool else rounded(y) for y in ys]


def _turn_spare_columns(basis: Array, count: int, random: np.random.Generator) -> None:
    """Those after the first `count` may be any orthonormal basis of what is left."""
    shape = (basis.shape[-1] - count,) * 2
    x, y = random.standard_normal((2, *shape))
    unitary = np.linalg.qr(x + 1j * y if basis.dtype.kind == "c" else x).Q
    basis[..., count:] = basis[..., count:] @ (unitary * random.choice([-1, 1], shape[0]))
