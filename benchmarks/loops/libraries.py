"""The process of each library that runs the kernels."""

from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from benchmarks import namespaces
from benchmarks.comparison import first_call
from benchmarks.contenders import serve_requests
from benchmarks.loops import applied, classic
from benchmarks.loops.cases import as_arrays

KERNELS = classic.KERNELS | applied.KERNELS


def _gpudsl(name: str) -> Callable[[], Any]:
    """NumPy arrays in and out."""
    import gpudsl as gd

    f, arrays = KERNELS[name].bind(gd, KERNELS[name].make_args())
    jitted = gd.jit(f, on="llvm")
    return lambda: jitted(*arrays).unwrap()


def _jax(name: str) -> Callable[[], Any]:
    """Inputs and results stay JAX arrays, so no conversion is timed."""
    import jax

    jax.config.update("jax_enable_x64", True)
    f, arrays = KERNELS[name].bind(namespaces.of_jax(), KERNELS[name].make_args())
    jitted, arrays = jax.jit(f), jax.block_until_ready(jax.device_put(arrays))
    return lambda: jax.block_until_ready(jitted(*arrays))


def _numba(name: str, *, parallel: bool) -> Callable[[], Any] | None:
    """None if the kernel has no plain loops, or if `parallel` finds none to share out."""
    import numba

    from benchmarks.loops import applied_numba, classic_numba

    f = getattr(classic_numba if name in classic.KERNELS else applied_numba, name, None)
    if f is None or (parallel and "prange" not in f.__code__.co_names):
        return None
    jitted = numba.njit(f, fastmath=True, error_model="numpy", parallel=parallel)
    return partial(jitted, *KERNELS[name].make_args())


LIBRARIES = {
    "llvm": _gpudsl,
    "jax.jit": _jax,
    "numba": partial(_numba, parallel=False),
    "numba-parallel": partial(_numba, parallel=True),
}


def serve(library: str, pipe: Connection) -> None:
    """Answers a kernel's name with its result and the seconds of its first call, or with None."""
    serve_requests(LIBRARIES[library], pipe, partial(first_call, as_numpy=as_arrays))
