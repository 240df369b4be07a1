"""Runs a workload on the CPU with each library, in the way that is fastest for that library."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks import namespaces
from benchmarks.other_workloads import OTHER_WORKLOADS
from benchmarks.workloads import WORKLOADS, Workload

ALL_WORKLOADS = WORKLOADS | OTHER_WORKLOADS


def _gpudsl(workload: Workload) -> Callable[[], Any]:
    """NumPy arrays in and out."""
    import gpudsl as gd

    f = gd.jit(partial(workload.function, namespaces.of_gpudsl()), on="llvm")
    inputs = workload.inputs()
    return lambda: f(*inputs).unwrap()


def _jax(workload: Workload) -> Callable[[], Any]:
    """Inputs and result stay JAX arrays, so no conversion is timed."""
    import jax

    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    f = jax.jit(partial(workload.function, namespaces.of_jax()))
    inputs = jax.device_put(workload.inputs())
    return lambda: f(*inputs).block_until_ready()


def _numpy(workload: Workload) -> Callable[[], Any]:
    return partial(workload.function, namespaces.of_numpy(), *workload.inputs())


def _torch(workload: Workload, *, compiled: bool = False) -> Callable[[], Any]:
    """Inputs are copied beforehand to torch's aligned memory."""
    import torch

    torch.set_grad_enabled(False)
    f, xp = workload.function, namespaces.of_torch()
    if compiled and "fori_loop" in f.__code__.co_names:  # Unrolled, it would take hours to compile.

        def loop(start: int, stop: int, body: Callable[..., Any], state: Any) -> Any:
            return namespaces.python_loop(start, stop, torch.compile(body, dynamic=False), state)

        xp = namespaces.of_torch(loop)
    elif compiled:
        f = torch.compile(f, dynamic=False, fullgraph=True)
    return partial(f, xp, *map(torch.tensor, workload.inputs()))


CONTENDERS = {
    "llvm": _gpudsl,
    "numpy": _numpy,
    "jax.jit": _jax,
    "torch": _torch,
    "torch.compile": partial(_torch, compiled=True),
}


def serve(name: str, pipe: Connection) -> None:
    with contextlib.suppress(EOFError):
        serve_requests(lambda workload: CONTENDERS[name](ALL_WORKLOADS[workload]), pipe)


def serve_requests(
    prepare: Callable[[str], Any],
    pipe: Connection,
    answer: Callable[[Any], Any] = lambda call: np.asarray(call()),
) -> None:
    """The loop of a library's process, which ends on None.

    Given a name, it prepares that workload and sends its result, or another `answer`. Given a
    number of seconds, it calls the workload for that long and sends the time of each call.
    """
    call: Callable[[], Any] = list
    while (request := pipe.recv()) is not None:
        if isinstance(request, str):
            call = prepare(request)
            pipe.send(answer(call))
            continue
        call()  # Wakes its threads and refills the caches.
        times: list[float] = []
        while sum(times) < request:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        pipe.send(times)
