"""The errors of Fourier transforms and of factorisations, with no use of another library's.

Each is in epsilons of the dtype. A transform's is its largest against the exact one, over the
largest exact term. A factorisation's is its residual over the matrix, in the Frobenius norm.
"""

import numpy as np

import gpudsl as gd


def normal(dtype, *shape, seed=0):
    real, imag = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def _roots(turns, n):
    """`exp(-2j * pi * turns / n)` in the widest float, of integers that are reduced exactly."""
    angles = (turns % n).astype(np.longdouble) / n * (8 * np.arctan(np.longdouble(1)))
    return np.cos(angles) - 1j * np.sin(angles)


def fft_error(x, spectrum, terms=12):
    """That of some terms of the transform of each row, by the definition."""
    n = x.shape[-1]
    chosen = np.unique(np.linspace(0, spectrum.shape[-1] - 1, terms).astype(np.int64))
    table = _roots(np.arange(n), n)
    exact = np.stack([(x * table[k * np.arange(n) % n]).sum(-1) for k in chosen], -1)
    return float(
        abs(spectrum[..., chosen] - exact).max() / abs(exact).max() / np.finfo(x.dtype).eps
    )


def factorised(a, square):
    """Each factorisation of a batch `a`, and of a batch of `square` matrices of the same dtype."""
    positive = gd.tril(square @ square.mT.conj()) + gd.eye(square.shape[-1], dtype=square.dtype)
    return {
        "positive": positive,
        "solve": gd.linalg.solve(square, a.mT),
        "slogdet": gd.linalg.slogdet(square),
        "cholesky": gd.linalg.cholesky(positive),
        "qr": gd.linalg.qr(a, mode="complete"),
        "eigh": gd.linalg.eigh(positive),
        "svd": gd.linalg.svd(a, full_matrices=False),
    }


def residuals(a, square, found):
    """The error of each of the results of `factorised` but `slogdet`. A basis must be unitary."""
    eps = np.finfo(a.dtype).eps
    a, square, found = gd.tree.map(lambda x: x.astype(np.clongdouble), (a, square, found))

    def adjoint(x):
        return x.mT.conj()

    def norm(x):
        return np.sqrt((abs(x) ** 2).sum((-2, -1)))

    def error(x, y, *bases, size=None):
        eyes = [np.eye(q.shape[-1]) for q in bases]
        lost = [norm(adjoint(q) @ q - i) / norm(i) for q, i in zip(bases, eyes, strict=True)]
        return float(np.max([norm(x - y) / (norm(y) if size is None else size), *lost]) / eps)

    lower, x = np.tril(found["positive"], -1), found["solve"]
    positive = lower + adjoint(lower) + found["positive"].real * np.eye(lower.shape[-1])
    (q, r), (values, vectors), (u, s, vh) = found["qr"], found["eigh"], found["svd"]
    return {
        "solve": error(square @ x, a.mT, size=norm(square) * norm(x)),
        "cholesky": error(found["cholesky"] @ adjoint(found["cholesky"]), positive),
        "qr": error(q @ r, a, q),
        "eigh": error(vectors * values[..., None, :] @ adjoint(vectors), positive, vectors),
        "svd": error(u * s[..., None, :] @ vh, a, u, adjoint(vh)),
    }
