"""The simulated CUDA driver's structs, and the objects behind its handles."""
# ruff: noqa: N815

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.interpreters import simulator
from gpudsl.interpreters.cuda.stand_in_races import Clock, History


def host_bytes(address: int, size: int, owner: object = None) -> Array:
    """The memory at `address`, which keeps `owner` alive."""
    interface = {"data": (address or 1, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


@dataclass
class Module:
    """A loaded cubin, and the handles of the functions taken from it."""

    program: simulator.Program
    source: str
    functions: list[int] = field(default_factory=list)
    history: History = field(default_factory=lambda: History("a module"))


@dataclass
class Function:
    """A kernel of a module."""

    kernel: simulator.Kernel
    stack_bytes: int
    module: Module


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
    """An executable graph. `clock` is that of its last launch, which CUDA makes the next follow."""

    launches: list[Launch]
    is_uploaded: bool = False
    clock: Clock = field(default_factory=dict)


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
