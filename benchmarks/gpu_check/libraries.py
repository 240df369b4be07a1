"""Runs and times a workload on a GPU with gpudsl or a peer. Each library has its own process."""

import math
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks import namespaces
from benchmarks.gpu_check.workers import Skipped
from benchmarks.gpu_functions import copy
from benchmarks.gpu_workloads import Case

OURS = "gpudsl"
# The libraries share the card's memory, and none may compute float32 as TF32.
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "NVIDIA_TF32_OVERRIDE": "0",
    "CUPY_TF32": "0",
}


class Library(NamedTuple):
    """How to use one library on its device.

    Attributes:
        compile: Turns a workload's function into one of resident arrays, which need not wait.
        wait: Returns once the device has computed this result and all before it.
        release: Frees cached memory, for the other processes.
    """

    description: str
    upload: Callable[[np.ndarray], Any]
    compile: Callable[[Callable[..., Any]], Callable[..., Any]]
    wait: Callable[[Any], object]
    download: Callable[[Any], np.ndarray]
    release: Callable[[], object] = lambda: None


class Loaded(NamedTuple):
    """A workload's first runs.

    Attributes:
        sample: The elements of its result that `Case.reference` gives too.
        nbytes: Of its inputs and its result.
    """

    sample: np.ndarray
    nbytes: int
    first_call_seconds: float


def unwrap(outcome: Any) -> Any:
    """The value of a `GPUResult`. A failure is raised as itself."""
    import gpudsl as gd

    if isinstance(outcome, gd.GPUFailed):
        raise outcome.failure()
    return outcome.unwrap()


def _gpudsl(on: str, use_cpu: bool) -> Library:
    import gpudsl as gd

    def run(program: gd.GPU[Any]) -> Any:
        return unwrap(gd.run(program, on))

    def compile_(f: Callable[..., Any]) -> Callable[..., Any]:
        jitted = gd.jit(partial(f, namespaces.of_gpudsl()), on=on)
        return lambda *inputs: run(jitted.program(*inputs))

    has_float64 = not isinstance(gd.run(gd.upload(np.zeros(1)), on), gd.GPUFailed)

    def upload(x: np.ndarray) -> Any:
        if x.dtype == np.float64 and not has_float64:
            raise Skipped(f"{on} has no float64")
        return run(gd.upload(x, copy=False))

    return Library(
        f"{on} on {run(gd.list_devices())[0].name}",
        upload,
        compile_,
        lambda y: run(gd.download(y[(0,) * y.ndim])),
        lambda y: run(gd.download(y)),
    )


def _cupy(on: str, use_cpu: bool) -> Library:
    import cupy

    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    return Library(
        f"{cupy.__version__} on {name}",
        cupy.asarray,
        lambda f: cupy.copy if f is copy else partial(f, namespaces.of_numpy(cupy)),
        lambda _: cupy.cuda.runtime.deviceSynchronize(),
        cupy.asnumpy,
        cupy.get_default_memory_pool().free_all_blocks,
    )


def _jax(on: str, use_cpu: bool) -> Library:
    import jax

    device = jax.devices("cpu" if use_cpu else None)[0]
    if device.platform == "cpu" and not use_cpu:
        raise RuntimeError("it has no GPU")
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.config.update("jax_enable_x64", True)
    return Library(
        f"{jax.__version__} on {device.device_kind}",
        lambda x: jax.device_put(x, device),
        lambda f: jax.jit(partial(f, namespaces.of_jax())),
        jax.block_until_ready,
        np.asarray,
    )


def _torch(on: str, use_cpu: bool, *, compiled: bool = False) -> Library:
    import torch

    if use_cpu:
        device = name = "cpu"
    elif torch.cuda.is_available():
        device, name = "cuda", torch.cuda.get_device_name()
    elif torch.backends.mps.is_available():
        device = name = "mps"
    else:
        raise RuntimeError("it has no GPU")
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def compile_(f: Callable[..., Any]) -> Callable[..., Any]:
        if f is copy:
            return torch.clone
        if compiled:
            f = torch.compile(f, dynamic=False, fullgraph=True)
        return partial(f, namespaces.of_torch())

    backend = getattr(torch, device)
    return Library(
        f"{torch.__version__} on {name}",
        lambda x: torch.from_numpy(x).to(device),
        compile_,
        lambda _: backend.synchronize(),
        lambda y: y.cpu().numpy(),
        getattr(backend, "empty_cache", lambda: None),
    )


PEERS: dict[str, Callable[[str, bool], Library]] = {
    "cupy": _cupy,
    "jax.jit": _jax,
    "torch": _torch,
    "torch.compile": partial(_torch, compiled=True),
}


@cache
def _library(name: str, on: str, use_cpu: bool) -> Library:
    return {OURS: _gpudsl, **PEERS}[name](on, use_cpu)


class _Timer:
    """Times the workload that was loaded last."""

    def __init__(self, call: Callable[[], Any], wait: Callable[[Any], object]) -> None:
        self._call, self._wait = call, wait
        self._estimate: float | None = None

    def mean_seconds(self, calls: int) -> float:
        """Queues the calls, and waits once."""
        start = time.perf_counter()
        for _ in range(calls - 1):
            self._call()
        self._wait(self._call())
        return (time.perf_counter() - start) / calls

    def turn(self, seconds: float) -> float:
        self.mean_seconds(1)  # Takes the device over from the last process.
        calls = math.ceil(seconds / (self._estimate or self.mean_seconds(3)))
        self._estimate = self.mean_seconds(calls)
        return self._estimate


_timers: list[_Timer] = []  # At most one, so that one workload's arrays are resident at a time.


def describe(name: str, on: str, use_cpu: bool) -> str:
    """Opens the library, and gives its version and device."""
    return _library(name, on, use_cpu).description


def load(name: str, on: str, use_cpu: bool, case: Case) -> Loaded:
    """Uploads, compiles and runs a workload, and keeps it for `time_turn`."""
    library, inputs = _library(name, on, use_cpu), case.workload.inputs()
    _timers.clear()
    library.release()
    f = library.compile(case.workload.function)
    if case.round_trip:

        def call() -> Any:
            return library.download(f(*map(library.upload, inputs)))

        timer, fetch = _Timer(call, lambda _: None), np.asarray
    else:
        call = partial(f, *map(library.upload, inputs))
        timer, fetch = _Timer(call, library.wait), library.download
    first_call_seconds = timer.mean_seconds(1)
    result = fetch(call())  # Not the first result: a later call may reuse memory.
    _timers.append(timer)
    return Loaded(case.sample(result), sum(x.nbytes for x in [*inputs, result]), first_call_seconds)


def time_turn(seconds: float) -> float:
    """The mean time of a call, over a batch that lasts about `seconds`."""
    return _timers[0].turn(seconds)
