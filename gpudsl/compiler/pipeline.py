"""Runs the passes in order, from a graph to scheduled launches."""

from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from gpudsl.compiler.cross_check import with_cross_check
from gpudsl.compiler.fusion.draft import Launch
from gpudsl.compiler.fusion.fuse import fuse
from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.fusion.prepare import prepare
from gpudsl.compiler.fusion.tidy import tidy
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.memory import Workspace, lay_out
from gpudsl.graph.graph import Graph, Step

Policy: TypeAlias = Literal["prefer_specialist", "general", "cross_check"]


class Specialist(NamedTuple):
    """An emitter for one kind of `Call`. It claims steps, and may still decline their kernels."""

    claims: Callable[[Step], bool]
    emit: Callable[[Kernel], Routine | None]


class Schedule(NamedTuple):
    """All that is particular to a kind of device."""

    limits: Limits
    general: Callable[[Kernel], Routine]
    specialists: tuple[Specialist, ...]


class Lowered(NamedTuple):
    """A graph as launches.

    Attributes:
        graph: What they compute. Under `cross_check` it has one more output for each of `checked`:
            a bool that says the specialist for that `Call` disagreed with the general emitter.
        launches: With the routine for each. Equal kernels share one routine object.
    """

    graph: Graph
    checked: list[Step]
    launches: list[tuple[Launch, Routine]]
    workspace: Workspace


def lower(graph: Graph, schedule: Schedule, policy: Policy) -> Lowered:
    """Fuses and schedules `graph`. The same arguments always give the same routines."""
    specialists = () if policy == "general" else schedule.specialists

    def claims(step: Step) -> bool:
        return any(each.claims(step) for each in specialists)

    @cache
    def emit(fused: Kernel) -> tuple[Kernel, Routine]:
        kernel = tidy(fused)
        offers = (each.emit(kernel) for each in specialists)
        return kernel, next(filter(None, offers), None) or schedule.general(kernel)

    checked: list[Step] = []
    if policy == "cross_check":
        graph, checked = with_cross_check(graph, claims)
    fused = fuse(prepare(graph, schedule.limits, claims), schedule.limits)
    launches = []
    for launch in fused.launches:
        kernel, routine = emit(launch.kernel)
        launches.append((launch._replace(kernel=kernel), routine))
    return Lowered(graph, checked, launches, lay_out(fused))
