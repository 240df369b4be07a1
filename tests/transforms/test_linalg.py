"""The derivatives and the batching of complex functions, transforms and factorisations."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import fft, linalg, testing
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.transform_errors import normal

FUNCTIONS = {
    "solve": lambda a: linalg.solve(a[:3], a.mT),
    "determinants": lambda a: (linalg.det(a[1:]), linalg.slogdet(a[:3])),
    "cholesky": lambda a: linalg.cholesky(a.mT.conj() @ a, upper=True),
    "qr": lambda a: (linalg.qr(a), linalg.qr(a.mT), linalg.qr(a, mode="complete").R),
    "eigh": lambda a: (linalg.eigh(a[1:]), linalg.eigvalsh(a[:3])),
    "eig": lambda a: (linalg.eig(a[1:]), linalg.eigvals(a[:3])),
    "svd": lambda a: (linalg.svd(a, full_matrices=False), linalg.svd(a.mT, full_matrices=False)),
    "pinv": lambda a: (linalg.pinv(a), linalg.matrix_norm(a, ord="nuc"), linalg.vector_norm(a)),
    "fft": lambda a: (fft.fft2(a), fft.irfft(a), fft.irfft(a, n=5), fft.rfftn(a.real)),
    "elementwise": lambda a: (gd.exp(a * 1j) / a, abs(a) * gd.angle(a), gd.sign(a).prod(0)),
}


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_agree_with_finite_differences(name, dtype):
    order = 2 if name in ("eigh", "cholesky", "solve") and dtype is float else 1
    report = testing.check_grads(FUNCTIONS[name], normal(dtype, 4, 3), on="cpu", order=order)
    assert report.ok, report
    assert not report.inconclusive, report


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_gives_what_each_call_does(name):
    f, a = FUNCTIONS[name], normal(complex, 4, 2, 3)
    mapped = value(gd.jit(gd.vmap(f, in_axes=1), on="cpu")(a))
    for x, y in zip(
        *map(gd.tree.leaves, (mapped, value(gd.jit(f, on="cpu")(a[:, 1])))), strict=True
    ):
        np.testing.assert_allclose(x[1], y, 1e-12, 1e-14, strict=True)


def gradient(f, a):
    return value(gd.jit(gd.grad(f), on="cpu")(a))


def test_the_convention_for_complex_values_is_jaxs():
    assert gradient(lambda z: abs(z) ** 2, np.complex128(3 + 4j)) == pytest.approx(6 - 8j)
    square = gd.jit(gd.grad(lambda z: z * z, holomorphic=True), on="cpu")
    assert value(square(np.complex128(3 + 4j))) == 6 + 8j


@pytest.mark.parametrize("a", [np.eye(3), np.eye(3) + 1])
def test_repeated_values_give_the_derivative_where_there_is_one(a):
    weights = normal(float, 3, 3)

    def cube(a):
        values, vectors = linalg.eigh((a + a.T) / 2)
        return (vectors * values**3 @ vectors.T * weights).sum()

    def rebuilt(a):
        u, values, vh = linalg.svd(a)
        return (u * values @ vh * weights).sum()

    exact = gradient(lambda a: (linalg.matrix_power((a + a.T) / 2, 3) * weights).sum(), a)
    np.testing.assert_allclose(gradient(cube, a), exact, 0, 1e-5)
    np.testing.assert_allclose(gradient(rebuilt, a), weights, 0, 1e-6)
    np.testing.assert_allclose(gradient(lambda a: linalg.svdvals(a).sum(), a), np.eye(3), 0, 1e-14)


def test_the_determinant_of_a_singular_matrix_has_its_cofactors():
    np.testing.assert_allclose(
        gradient(linalg.det, np.array([[1.0, 2], [2, 4]])), [[4, -2], [-2, 1]]
    )


def test_a_matrix_that_where_drops_has_no_slope_even_if_it_holds_nan():
    def f(a):
        return gd.where(gd.asarray([True, False]), linalg.inv(a).sum((1, 2)), 0).sum()

    got = gradient(f, np.array([np.eye(2), np.full((2, 2), np.nan)]))
    np.testing.assert_array_equal(got, [-np.ones((2, 2)), np.zeros((2, 2))])
