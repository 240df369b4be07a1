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
        y = perturb(y, bound + finfo.smallest_subnormal * a.shape[-1])
        # The algorithm decides which terms an infinity reaches, and which it makes NaN.
        is_unsafe = ~(abs(a).sum(-1, keepdims=True) * a.shape[-1] <= finfo.max)
        return [np.where(is_unsafe, (np.nan, np.inf, -np.inf, y)[seed % 4], y)]
    read = np.tril(a) if op.name in ("cholesky", "eigh") else a
    norms = np.hypot.reduce(abs(read).reshape(*a.shape[:-2], 1, -1), -1, keepdims=True)
    bound, batch = finfo.eps * norms + finfo.smallest_subnormal, a.ndim - 2
    ys = compute(op, [perturb(a, np.where(np.isfinite(bound), bound, 0)), *xs[1:]])
    if op.name == "solve" and seed % 4 > 1:
        least = np.linalg.svdvals(np.where(np.isfinite(norms), a, 0))[..., -1:, None]
        may_be_singular = (least <= bound * a.shape[-1] ** 0.5) & np.isfinite(norms)
        ys[0] = np.where(
            may_be_singular, ys[0] + abs(ys[0]).max(-2, keepdims=True) / finfo.eps**0.5, ys[0]
        )
        ys[1] = ys[1] | may_be_singular[..., 0, 0] & (seed % 4 == 3)
    if dict(op.attributes).get("complete"):
        _turn_spare_columns(
            ys[0] if op.name == "qr" else ys[1] if a.shape[-2] > a.shape[-1] else ys[2].mT,
            min(a.shape[-2:]),
            random,
        )
    error = finfo.eps * sum(a.shape[-2:]) ** 0.5

    def rounded(y: Array) -> Array:
        sizes = abs(y).max(tuple(range(batch, y.ndim)), keepdims=True)
        return perturb(y, error * (sizes + (op.name == "slogdet")) + finfo.smallest_subnormal)

    return [y if y.dtype == bool else rounded(y) for y in ys]


def _turn_spare_columns(basis: Array, count: int, random: np.random.Generator) -> None:
    """Those after the first `count` may be any orthonormal basis of what is left."""
    shape = (basis.shape[-1] - count,) * 2
    x, y = random.standard_normal((2, *shape))
    unitary = np.linalg.qr(x + 1j * y if basis.dtype.kind == "c" else x).Q
    basis[..., count:] = basis[..., count:] @ (unitary * random.choice([-1, 1], shape[0]))
