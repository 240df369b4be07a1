"""The `fft` extension: transforms against their definition, and its conventions as NumPy's."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.transform_errors import fft_error, normal

MOST_EPSILONS = 8


@pytest.mark.parametrize(
    ("dtype", "shapes"),
    [
        (
            gd.complex64,
            [(3, 1), (2,), (5, 3), (17,), (19, 64), (2, 3, 13 * 11 * 7), (3, 101), (1 << 14,)],
        ),
        (gd.complex128, [(7,), (9, 120), (2, 67), (6000,)]),
    ],
)
def test_transforms_of_any_length_are_exact_to_rounding(subject, dtype, shapes):
    xs = [normal(dtype, *shape) for shape in shapes]
    for x, y in zip(xs, subject(lambda xs: list(map(gd.fft.fft, xs)), xs), strict=True):
        assert (y.shape, y.dtype) == (x.shape, dtype)
        assert fft_error(x, y) <= MOST_EPSILONS, x.shape


def test_a_prime_length_whose_square_passes_32_bits(subject):
    x = normal(np.complex64, 65_537)
    assert fft_error(x, subject(gd.fft.fft, x)) <= MOST_EPSILONS


def test_real_transforms_and_their_inverses(subject):
    def f(x):
        spectrum = gd.fft.rfft(x)
        return spectrum, gd.fft.irfft(spectrum, n=x.shape[-1])

    xs = [np.float32([1, 2, 3, 4, 5]), normal(np.float32, 5, 48), normal(np.float32, 2)]
    for x, (spectrum, back) in zip(xs, subject(lambda xs: list(map(f, xs)), xs), strict=True):
        assert spectrum.shape[-1] == x.shape[-1] // 2 + 1
        assert not spectrum[..., 0].imag.any()
        assert fft_error(x, spectrum) <= MOST_EPSILONS
        np.testing.assert_allclose(back, x, 0, 2e-6, strict=True)


def test_lengths_axes_and_norms_are_as_in_numpy(subject):
    def f(fft, z):
        return {
            "padded": fft.fft(z, n=8, axis=0, norm="ortho"),
            "cut": fft.ifft(z, n=4, norm="forward"),
            "all": fft.ifftn(z),
            "real": fft.rfftn(z.real, s=(4, 3), axes=(1, 0)),
            "back": fft.irfftn(z, axes=(0, 1)),
            "hermitian": fft.hfft(z, n=3),
            "its inverse": fft.ihfft(z.real[:, :4]),
            "shifted": fft.ifftshift(fft.fftshift(z), axes=0),
            "no rows": fft.fft(z[:0]),
        }

    z = normal(np.complex64, 3, 5)
    got = subject(lambda z: f(gd.fft, z), z)
    for name, expected in f(np.fft, z).items():
        np.testing.assert_allclose(got[name], expected, 0, 4e-6, err_msg=name, strict=True)


def test_a_spectrogram_and_its_gradient(subject):
    def power(xp, signal, window):
        spectra = xp.fft.rfft(xp.stack([signal[k : k + 32] for k in range(0, 65, 16)]) * window)
        return spectra.real**2 + spectra.imag**2

    def f(x, w):
        return power(gd, x, w), gd.grad(lambda x: power(gd, x, w).sum())(x)

    x, w, direction = normal(np.float32, 96), np.hanning(32), normal(np.float64, 96, seed=1)
    got, gradient = subject(f, x, w.astype(np.float32))
    np.testing.assert_allclose(got, power(np, x, w), 0, 1e-4)
    ahead, behind = (power(np, x + step * direction, w).sum() for step in (1, -1))
    assert gradient @ direction == pytest.approx((ahead - behind) / 2, 1e-5)  # It is quadratic.


def test_packed_float64_is_transformed_on_any_device(subject):
    x = normal(np.float64, 40)
    spectrum = gd.upload(x, pack=gd.PackMode.PREFER_F32).map(gd.fft.rfft)
    got = value(gd.run(spectrum.flat_map(gd.download), subject.target))
    np.testing.assert_allclose(got, np.fft.rfft(x), 0, 1e-5, strict=True)
