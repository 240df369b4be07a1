"""The process of each library that runs the workloads."""

from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import gpudsl as gd
from benchmarks.comparison import first_call
from benchmarks.contenders import serve_requests
from benchmarks.layers.cases import CASES


def _gpudsl(f: Callable[..., Any], arrays: Sequence[Any]) -> Callable[[], Any]:
    """NumPy arrays in and out."""
    jitted = gd.jit(f, on="llvm")
    return lambda: jitted(*arrays).unwrap()


def _torch(f: Callable[..., Any], arrays: Sequence[Any]) -> Callable[[], Any]:
    """Contiguous inputs are copied beforehand to torch's aligned memory, and others are shared."""
    import torch

    torch.set_grad_enabled(False)
    return partial(f, *(torch.tensor(x) if x.flags.forc else torch.from_numpy(x) for x in arrays))


def _jax(f: Callable[..., Any], arrays: Sequence[Any]) -> Callable[[], Any]:
    """Inputs and results stay JAX arrays, so no conversion is timed."""
    import jax

    jax.config.update("jax_enable_x64", True)
    jitted, arrays = jax.jit(f), jax.block_until_ready(jax.device_put(arrays))
    return lambda: jitted(*arrays).block_until_ready()


LIBRARIES = {
    "llvm": _gpudsl,
    "numpy": lambda f, arrays: partial(f, *arrays),
    "torch": _torch,
    "jax.jit": _jax,
}


def prepare(library: str, name: str) -> Callable[[], Any] | None:
    """The library's call for a workload, if it has one."""
    make_args, functions = CASES[name]
    return LIBRARIES[library](functions[library], make_args()) if library in functions else None


def serve(library: str, pipe: Connection) -> None:
    serve_requests(partial(prepare, library), pipe, first_call)
