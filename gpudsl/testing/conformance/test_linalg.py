"""The `linalg` extension: residuals, exact values, the rules for signs, and bad matrices."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import linalg
from gpudsl.testing.conformance.transform_errors import factorised, normal, residuals

mpmath = pytest.importorskip("mpmath")

MOST_EPSILONS = 24


def assert_in_phase(vectors):
    sizes = abs(vectors)
    first = (sizes >= 0.9 * sizes.max(-2, keepdims=True)).argmax(-2, keepdims=True)
    leading = np.take_along_axis(vectors, first, -2)
    assert (leading.real > 0).all()
    assert not leading.imag.any()


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (gd.float32, (19, 5, 4)),
        (gd.complex64, (2, 3, 2, 3)),
        (gd.float32, (2, 21, 17)),
        (gd.complex128, (13, 14)),
    ],
)
def test_factors_multiply_back_and_follow_the_rules_for_signs(subject, dtype, shape):
    a, square = normal(dtype, *shape), normal(dtype, *shape[:-2], shape[-1], shape[-1], seed=1)
    square[..., 0, 0] = 0  # It needs pivoting.
    found = subject(factorised, a, square)
    for name, error in residuals(a, square, found).items():
        assert error <= MOST_EPSILONS, name
    (_, r), (values, vectors), (u, s, _) = found["qr"], found["eigh"], found["svd"]
    for upper in (r, found["cholesky"].mT):
        diagonal = np.diagonal(upper, 0, -2, -1)
        assert not np.tril(upper, -1).any()
        np.testing.assert_array_equal(diagonal, abs(diagonal.real))
    assert (np.diff(values) >= 0).all()
    assert (np.diff(s) <= 0).all()
    assert_in_phase(vectors)
    assert_in_phase(u)
    first = (0,) * (a.ndim - 2)
    exact = complex(mpmath.det(mpmath.matrix(square[first].tolist())))
    sign, size = (x[first] for x in found["slogdet"])
    assert sign * np.exp(size) == pytest.approx(exact, 1000 * float(np.finfo(dtype).eps))


def test_known_spectra_at_any_scale_and_with_repeats(subject):
    n, scales = 6, np.float32([1, 1e-30, 1e30])[:, None]
    laplacian = 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
    a = np.float32([*(laplacian * x for x in scales), np.ones((n, n)), np.zeros((n, n))])
    exact = [*(4 * np.sin(np.arange(1, n + 1) * np.pi / (2 * n + 2)) ** 2 * scales)]
    exact = np.array([*exact, [0] * (n - 1) + [n], [0] * n])
    values, singular, ranks = subject(
        lambda a: (linalg.eigvalsh(a), linalg.svdvals(a), linalg.matrix_rank(a)), a
    )
    for got in (values, singular[:, ::-1]):
        assert (abs(got - exact) <= 1e-6 * exact[:, -1:]).all()
    assert ranks.tolist() == [n, n, n, 1, 0]


@pytest.mark.parametrize("n", [3, 20])
def test_a_matrix_with_no_factor_is_named_and_one_with_nan_gives_nan(subject, n):
    def f(a):
        return linalg.inv(a), linalg.cholesky(a)[..., -1, :], linalg.svdvals(a), linalg.det(a)

    a = np.tile(np.eye(n, dtype=np.float32), (2, 2, 1, 1))
    a[0, 1, 1, 0], a[1, 1, 2, 2] = np.nan, np.inf
    for got in subject(f, a):
        assert np.isnan(got[:, 1]).all()
        assert np.isfinite(got[:, 0]).all()
    a[1, 0, :3, :3] = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    with pytest.raises(gd.InvalidArgument, match=r"inv: matrix \(1, 0\) of the batch is singular"):
        subject(f, a)
    a[1, 0, :3, :3] = np.diag([1, -1, 1])
    with pytest.raises(gd.InvalidArgument, match=r"\(1, 0\) of the batch is not positive definite"):
        subject(f, a)


def test_general_eigenproblems_are_solved_or_refused(subject):
    a = normal(np.float32, 2, 5, 5)
    a[0] = np.roll(np.eye(5), 1, 0)
    result = gd.jit(linalg.eig, on=subject.target)(a)
    if isinstance(result, gd.GPUFailed):
        assert subject.name not in ("cpu", "llvm", "jax", "cuda-sim")
        assert isinstance(result.failure(), gd.Unsupported)
        return
    values, vectors = result.unwrap()
    np.testing.assert_allclose(
        values[0], np.exp(2j * np.pi * np.array([3, 2, 4, 1, 0]) / 5), 0, 2e-6
    )
    np.testing.assert_allclose(a @ vectors, vectors * values[:, None], 0, 1e-5)
    np.testing.assert_allclose((abs(vectors) ** 2).sum(-2), 1, 2e-6)
    assert_in_phase(vectors)


def test_gradients_at_repeated_values_and_under_vmap(subject):
    def f(a):
        of_values = gd.grad(lambda a: (linalg.eigvalsh((a + a.T) / 2) ** 3).sum())(a)
        return of_values, gd.grad(lambda a: linalg.slogdet(a).logabsdet)(a)

    a = np.float32([np.eye(3), np.eye(3) + 1, np.diag([2, 2, 5])])
    cubes, logarithms = subject(gd.vmap(f), a)
    np.testing.assert_allclose(cubes, 3 * a @ a, 0, 5e-5)
    np.testing.assert_allclose(logarithms @ a, np.tile(np.eye(3), (3, 1, 1)), 0, 1e-6)
