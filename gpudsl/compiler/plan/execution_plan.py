"""The execution plan: a compiled graph as plain data, which is all that a runtime reads.

A plan holds the text of its kernels, their launches and arguments, the control flow among the
launches, and the layout of the temporaries. The disk cache and bundles store it as JSON.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.loops import ir
from gpudsl.compiler.plan.memory import Workspace
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.graph.graph import Path, TensorType
from gpudsl.graph.primitives import Constant, Parameter
from gpudsl.passes.bounds_checks import FaultSite

# A bundle whose plan has another version is compiled again from its graph. Raise this when a
# record in a plan changes, or the calling convention of kernels or of the native runtime, or the
# numbering of the scalars that float64 legalisation adds.
VERSION = 2


class KernelSource(NamedTuple):
    """A kernel's text. It holds no sizes, so it serves many shapes.

    Attributes:
        name: Derived from a hash of the text.
        buffers: On a GPU, the index in `PlannedLaunch.arguments` of each buffer parameter.
        fields: On a GPU, that index and the size in bytes of each field of the constants struct.
        definitions: On a GPU, the text of the user's foreign functions that it calls.
    """

    name: str
    text: str
    buffers: tuple[int, ...] = ()
    fields: tuple[tuple[int, int], ...] = ()
    definitions: tuple[str, ...] = ()


class PlannedLaunch(NamedTuple):
    """One launch of a generated kernel, or of a vendor's library.

    Attributes:
        kernel: The name of a `KernelSource`, or the library's calls.
        steps: The steps of the user's graph that it computes, in whole or in part.
        nbytes: An estimate of its memory traffic.
        loops: Its loop nest as text. Only a plan that is made for `explain` has it.
        arguments: The kernel's parameters, which index `buffers` and `scalars`.
    """

    kernel: str | LibraryRoutine
    buffers: tuple[Slot, ...]
    scalars: tuple[Parameter | Constant, ...]
    summary: str
    emitter: str
    steps: tuple[Path, ...]
    nbytes: int
    loops: str
    arguments: tuple[ir.Argument, ...] = ()
    tasks: int = 1
    threads: int = 1


class Repeat(NamedTuple):
    """A loop: while `flag` is true, runs `body` and then swaps each pair of `double_buffers`.

    `trips` is the trip count, where that is known. A fault may end the loop sooner.
    """

    flag: Slot
    trips: int | None
    body: Order
    double_buffers: tuple[tuple[int, int], ...]


class Choose(NamedTuple):
    """A branch: runs the first of `sides` if `flag` is true, and else the second."""

    flag: Slot
    sides: tuple[Order, ...]


Order: TypeAlias = tuple[int | Repeat | Choose, ...]  # An int indexes `ExecutionPlan.launches`.


class ExecutionPlan(NamedTuple):
    """A graph as kernels and launches.

    Attributes:
        kernels: Each distinct kernel, once.
        order: When each launch runs.
        double_buffers: The temporaries that loops swap after each iteration.
        flags: The temporaries that may hold the condition of a loop or a branch.
        outputs: Those of the graph. If the graph can fail, one more follows: the fault.
        fault_sites: What each number of a fault means.
    """

    kernels: tuple[KernelSource, ...]
    launches: tuple[PlannedLaunch, ...]
    order: Order
    workspace: Workspace
    double_buffers: tuple[int, ...]
    flags: tuple[int, ...]
    outputs: tuple[TensorType, ...]
    fault_sites: tuple[FaultSite, ...] = ()

    def without_text(self) -> ExecutionPlan:
        """The plan without its kernels' text, which is most of its size."""
        return self._replace(kernels=tuple(kernel._replace(text="") for kernel in self.kernels))
