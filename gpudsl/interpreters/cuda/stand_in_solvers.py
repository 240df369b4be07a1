"""Stand-ins for cuSOLVER and cuFFT, which are closed and so have no kernel text to simulate.

They compute with NumPy and SciPy, whose functions cupy's mirror. What they test is the calls: the
layout of each operand and result, and the order on the stream.
"""

import contextlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.interpreters.cuda.solvers import Solvers
from gpudsl.interpreters.cuda.stand_in_objects import host_bytes
from gpudsl.interpreters.cuda.stand_in_streams import Queue


def stand_in_solvers(current_stream: Callable[[], Queue]) -> Solvers | None:
    """The stand-ins, or without SciPy a device that has no such libraries."""
    if importlib.util.find_spec("scipy") is None:
        return None

    def array(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return host_bytes(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def submit(work: Callable[[], None], reads: Sequence[int], writes: Sequence[int]) -> None:
        queue = current_stream()
        with queue._device._lock:
            queue._submit("a call of cuSOLVER or cuFFT", work, reads=reads, writes=writes)

    return Solvers(np, "scipy.linalg", contextlib.nullcontext, array, submit)
