"""The composites that the oracle hands to NumPy's `fft` and `linalg`, in double precision."""

from collections.abc import Callable, Sequence

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.interpreters.cpu.scalars import wide

LIBRARY: dict[str, Callable[..., Sequence[Array]]] = {
    "fft": lambda z: [np.fft.fft(wide(z))],
    "rfft": lambda x: [np.fft.rfft(wide(x))],
    "irfft": lambda z, length: [np.fft.irfft(wide(z), length, norm="forward")],
}
