"""A lowered graph as plain data: all that a runtime needs to launch kernels that exist already."""

from collections.abc import Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import DType
from gpudsl.compiler.fusion.launches import Slot
from gpudsl.compiler.loops import ir
from gpudsl.compiler.pipeline import Lowered
from gpudsl.compiler.plan.linker import Order
from gpudsl.compiler.plan.memory import Workspace
from gpudsl.compiler.schedule.gpu.library import LibraryRoutine
from gpudsl.graph.graph import Path, Shape
from gpudsl.graph.primitives import Constant, Parameter

# Bundles keep blueprints, and one of another version is planned again from its graph. Raise this
# when the records change, or how kernels or the native runtime are called, or how faults and
# narrowed scalars are numbered.
VERSION = 1


class Stage(NamedTuple):
    """A launch of the kernel with this name, or of a library. It moves about `nbytes`."""

    kernel: str | LibraryRoutine
    buffers: tuple[Slot, ...]
    scalars: tuple[Parameter | Constant, ...]
    summary: str
    emitter: str
    steps: tuple[Path, ...]
    nbytes: int
    arguments: tuple[ir.Argument, ...] = ()
    tasks: int = 1
    threads: int = 1


class Blueprint(NamedTuple):
    """The fields are those of `Lowered`. If the graph can fail, the last output is the fault."""

    stages: tuple[Stage, ...]
    order: Order
    workspace: Workspace
    swapped: tuple[int, ...]
    flags: tuple[int, ...]
    outputs: tuple[tuple[Shape, DType], ...]


def blueprint_of(lowered: Lowered[ir.Routine | LibraryRoutine], names: Sequence[str]) -> Blueprint:
    """`names` has that of each launch's kernel."""
    stages = []
    for ((kernel, buffers, scalars, steps), made), name in zip(
        lowered.launches, names, strict=True
    ):
        rest = buffers, scalars, kernel.summary(), made.emitter, steps, kernel.footprint()
        if isinstance(made, LibraryRoutine):
            stages.append(Stage(made, *rest))
        else:
            stages.append(Stage(name, *rest, made.arguments, made.tasks, made.threads))
    return Blueprint(
        tuple(stages),
        lowered.order,
        lowered.workspace,
        tuple(lowered.swapped),
        tuple(sorted(lowered.flags)),
        tuple(lowered.graph.steps[at][2:] for at in lowered.graph.outputs),
    )
