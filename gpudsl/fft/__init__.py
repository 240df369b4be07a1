"""The Array API's `fft` extension: discrete Fourier transforms of any length, in O(n log n).

As in NumPy, `n` or `s` crops an axis or pads it with zeros first, and `norm` says which direction
divides by the length: "backward", "forward", or "ortho" for its root in both. Integers become
float64, and half floats float32.
"""

from gpudsl.fft.frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from gpudsl.fft.transforms import (
    fft,
    fft2,
    fftn,
    hfft,
    ifft,
    ifft2,
    ifftn,
    ihfft,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]
