"""How each library runs a workload, at its best, in a process of its own."""

import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.workloads import WORKLOADS, Workload


def _gpudsl(workload: Workload) -> Callable[[], Any]:
    """NumPy arrays in and out."""
    import gpudsl as gd

    f, inputs = gd.jit(partial(workload.function, gd), on="llvm"), workload.inputs()
    return lambda: f(*inputs).unwrap()


def _jax(workload: Workload) -> Callable[[], Any]:
    """Inputs and result stay in JAX's own format."""
    import jax
    import jax.numpy as jnp

    f, inputs = jax.jit(partial(workload.function, jnp)), jax.device_put(workload.inputs())
    return lambda: f(*inputs).block_until_ready()


def _numpy(workload: Workload) -> Callable[[], Any]:
    return partial(workload.function, np, *workload.inputs())


CONTENDERS = {"llvm": _gpudsl, "jax.jit": _jax, "numpy": _numpy}


def serve(name: str, pipe: Connection) -> None:
    answer(lambda workload: CONTENDERS[name](WORKLOADS[workload]), pipe)


def answer(prepare: Callable[[str], Callable[[], Any]], pipe: Connection) -> None:
    """Answers a workload's name with its result, and a number of seconds with times of calls."""
    call: Callable[[], Any] = list
    while (request := pipe.recv()) is not None:
        if isinstance(request, str):
            call = prepare(request)
            pipe.send(np.asarray(call()))
            continue
        call()  # Wakes its threads and refills the caches.
        times: list[float] = []
        while sum(times) < request:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        pipe.send(times)
