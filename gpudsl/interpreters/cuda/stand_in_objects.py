"""The simulated CUDA driver's statuses and structs, and the objects behind its handles."""
# ruff: noqa: N815

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.interpreters import simulator


class Result(IntEnum):
    """`CUresult`."""

    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_INVALID_DEVICE = 101
    CUDA_ERROR_INVALID_IMAGE = 200
    CUDA_ERROR_INVALID_CONTEXT = 201
    CUDA_ERROR_INVALID_HANDLE = 400
    CUDA_ERROR_NOT_FOUND = 500
    CUDA_ERROR_ILLEGAL_ADDRESS = 700
    CUDA_ERROR_NOT_SUPPORTED = 801


class CUDAError(RuntimeError):
    """Both of cupy's `CUDARuntimeError` and `CUDADriverError`."""

    def __init__(self, status: int, text: str = "") -> None:
        super().__init__(text or f"CUDA error {status}")
        self.status = status


def host_bytes(address: int, size: int, owner: object = None) -> Array:
    """The memory at `address`, which keeps `owner` alive."""
    interface = {"data": (address or 1, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


class Queue:
    """A stream's work. While it is `_held`, work runs only once something waits for it."""

    def __init__(self) -> None:
        self._held, self._pending = False, deque[Callable[[], object]]()

    def _enqueue(self, work: Callable[[], object]) -> None:
        if self._held:
            self._pending.append(work)
        else:
            work()

    def _mark(self) -> Callable[[], None]:
        """An event: a function that waits for the work now queued."""
        reached: list[bool] = []
        self._enqueue(partial(reached.append, True))
        return partial(self._drain, reached)

    def _drain(self, until: list[bool] | None = None) -> None:
        while self._pending and not until:
            self._pending.popleft()()


@dataclass
class Module:
    """A loaded cubin, and the handles of the functions taken from it."""

    program: simulator.Program
    source: str
    functions: list[int] = field(default_factory=list)


@dataclass
class Function:
    """A kernel of a module."""

    kernel: simulator.Kernel
    stack_bytes: int


@dataclass
class Launch:
    """`parameters` is laid out as on the device. `sizes` has those of its buffers."""

    function: int
    blocks: int
    threads: int
    parameters: Array
    sizes: list[int]
    is_updatable: bool = False


@dataclass
class Graph:
    """The handles of its nodes, in order."""

    nodes: list[int] = field(default_factory=list)
    is_instantiated: bool = False


@dataclass
class Instance:
    """An executable graph."""

    launches: list[Launch]
    is_uploaded: bool = False


@dataclass
class Event:
    """`wait` returns once the work before its last record has run."""

    wait: Callable[[], None] = lambda: None


@dataclass(slots=True)
class KernelNodeParams:
    """`CUDA_KERNEL_NODE_PARAMS`."""

    func: int = 0
    gridDimX: int = 0
    gridDimY: int = 0
    gridDimZ: int = 0
    blockDimX: int = 0
    blockDimY: int = 0
    blockDimZ: int = 0
    kernelParams: int = 0


@dataclass(slots=True)
class AttributeValue:
    """`CUkernelNodeAttrValue`."""

    deviceUpdatableKernelNode: Any = field(
        default_factory=lambda: SimpleNamespace(deviceUpdatable=0, devNode=0)
    )
