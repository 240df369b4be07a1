"""What `linalg` and `fft` add to their composites: shapes, types, options and bad arguments."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import fft, linalg
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.transform_errors import normal

A, TALL = normal(complex, 2, 3, 3), normal(float, 2, 4, 3)
POSITIVE = A @ A.mT.conj()
LIKE_NUMPY = [
    lambda xp: xp.linalg.solve(A, TALL[0, 0]),
    lambda xp: xp.linalg.solve(A[0], TALL.mT),
    lambda xp: xp.linalg.solve(A[:, None], TALL.mT),
    lambda xp: xp.linalg.inv(np.array([[1, 2], [3, 4]])),
    lambda xp: xp.linalg.inv(A[:0]),
    lambda xp: xp.linalg.det(A[:, :0, :0]),
    lambda xp: xp.linalg.det(A),
    lambda xp: xp.linalg.cholesky(POSITIVE + np.tril(A, -1), upper=True),
    lambda xp: xp.linalg.eigvalsh(A, UPLO="U"),
    lambda xp: xp.linalg.qr(TALL[:, :, :0], mode="complete").Q,
    lambda xp: xp.linalg.svd(TALL[:, :0]).Vh,
    lambda xp: xp.linalg.pinv(TALL.mT),
    lambda xp: xp.linalg.pinv(TALL, rtol=np.array([0.9, 0])),
    lambda xp: xp.linalg.matrix_rank(TALL, rtol=0.5),
    lambda xp: xp.stack([xp.linalg.matrix_power(A, n) for n in (0, 1, 6, -3)]),
    lambda xp: xp.linalg.cross(TALL, A[0, 0]),
    lambda xp: xp.linalg.outer(A[0, 0], TALL[0, 0]),
    lambda xp: xp.linalg.trace(TALL, offset=-1) + xp.linalg.diagonal(TALL, offset=1)[:, 0],
    lambda xp: xp.stack(
        [xp.linalg.vector_norm(A, axis=(0, 2), ord=p) for p in (0, 1, 2, 3, -1.5, np.inf, -np.inf)]
    ),
    lambda xp: xp.stack(
        [
            xp.linalg.matrix_norm(TALL, ord=p, keepdims=True)
            for p in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
        ]
    ),
    lambda xp: xp.linalg.norm(A, 1, (2, 0)),
    lambda xp: xp.fft.fftfreq(5, d=0.1),
    lambda xp: xp.fft.rfftfreq(6),
    lambda xp: xp.fft.irfft2(xp.fft.rfft2(TALL), s=(3, 5)),
    lambda xp: xp.fft.ifft2(xp.fft.fft2(np.eye(3, dtype=int)) ** 2),
]


@pytest.mark.parametrize("f", LIKE_NUMPY)
def test_as_in_numpy(f):
    got = value(gd.jit(lambda: f(gd), on="cpu")())
    np.testing.assert_allclose(got, f(np), 1e-11, 1e-13, strict=True)


def test_numpys_own_functions_take_tensors():
    got = gd.jit(lambda a: np.fft.ifft(np.linalg.inv(a)), on="cpu")(A)
    np.testing.assert_allclose(value(got), np.fft.ifft(np.linalg.inv(A)), 1e-12)


def test_norms_and_determinants_do_not_overflow_early():
    def f(x, d):
        return linalg.vector_norm(x), linalg.vector_norm(x * 1e-30 * 1e-30, ord=3), linalg.det(d)

    got = gd.jit(f)(np.float32([3e30, 4e30]), np.diag(np.complex64([1e30j, 1e30, 1e-30, 1e-30])))
    np.testing.assert_allclose(value(got), [5e30, 91 ** (1 / 3) * 1e-30, 1j], 1e-6)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda: linalg.inv(TALL), gd.InvalidShape, "square matrices"),
        (lambda: linalg.svd(TALL[0, 0]), gd.InvalidShape, "takes matrices"),
        (lambda: linalg.solve(A, A[:, 0]), gd.InvalidShape, r"write x2\[..., None\]"),
        (lambda: linalg.qr(A, mode="raw"), gd.InvalidArgument, "mode"),
        (lambda: linalg.matrix_norm(A, ord=3), gd.InvalidArgument, "ord must be"),
        (
            lambda: linalg.matrix_power(A * 0, -1),
            gd.InvalidArgument,
            "matrix 0 of the batch is singular",
        ),
        (lambda: gd.vmap(linalg.inv)(A * [[[1]], [[0]]]), gd.InvalidArgument, "singular.*lane 1"),
        (lambda: linalg.matrix_rank(A * np.nan), gd.InvalidArgument, "not finite"),
        (lambda: linalg.cross(TALL.mT, TALL.mT), gd.InvalidShape, "length 3"),
        (lambda: fft.fft(A, n=0), gd.GPUError, "fft"),
        (lambda: fft.fft(A, norm="unit"), gd.InvalidArgument, "norm"),
        (lambda: fft.rfft(A), gd.InvalidArgument, "complex"),
        (lambda: gd.nn.max_pool2d(A, 2), gd.InvalidArgument, "complex"),
        (lambda: gd.map(lambda z: z, A), gd.InvalidArgument, "real and imaginary parts"),
        (
            lambda: gd.reduce(lambda a, b: a * b, 1j, TALL),
            gd.InvalidArgument,
            "real and imaginary parts",
        ),
    ],
)
def test_bad_arguments(f, error, message):
    with pytest.raises(error, match=message):
        value(gd.jit(f, on="cpu")())
