"""From a graph to a driver's kernels, in one build, through the caches in memory and on disk."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpudsl.base.cache import Cache
from gpudsl.base.disk_cache import Store
from gpudsl.compiler.loops import ir
from gpudsl.compiler.pipeline import Lowered, Policy, lower
from gpudsl.compiler.plan.execution_plan import Blueprint, blueprint_of
from gpudsl.compiler.schedule.gpu.context import CodegenTarget
from gpudsl.compiler.schedule.gpu.schedule import Scheduled, gpu_schedule
from gpudsl.graph.graph import Graph
from gpudsl.interpreters.gpu.dialect import Dialect
from gpudsl.interpreters.gpu.driver import Driver
from gpudsl.interpreters.gpu.printer import Printed, print_routine, source
from gpudsl.passes.capabilities import refuse_lacking
from gpudsl.passes.float64 import without_float64

# Each driver's kernels by name. An entry is empty until the build that it is part of has finished.
KERNELS: Cache[list[Any]] = Cache(2048)


class Options(NamedTuple):
    """All that decides the plan for a graph, besides the language."""

    target: CodegenTarget
    policy: Policy


class Generated(NamedTuple):
    """A graph as text.

    Attributes:
        graph: What the device computes, which differs from what was asked if it has no float64.
        kernels: For each launch, unless it is a library's.
    """

    graph: Graph
    lowered: Lowered[Scheduled]
    kernels: list[Printed | None]


class Design(NamedTuple):
    """A blueprint, the kernels that it names, and whether they were made to do without float64."""

    blueprint: Blueprint
    kernels: tuple[Printed, ...]
    is_narrowed: bool


def generate(graph: Graph, options: Options, dialect: Dialect, backend: str) -> Generated:
    """Schedules and prints `graph`. It needs no device."""
    refuse_lacking(graph, backend, dialect.abilities, debug=options.target.debug)
    computed = graph if options.target.profile.float64 else without_float64(graph, backend).graph
    lowered = lower(computed, gpu_schedule(options.target), options.policy)
    if (computed.steps, computed.outputs) != (graph.steps, graph.outputs):
        # Its steps are not where the user's are.
        launches = [(launch._replace(steps=()), made) for launch, made in lowered.launches]
        lowered = lowered._replace(launches=launches)
    routines = {id(each): each for _, each in lowered.launches if isinstance(each, ir.Routine)}
    printed = {key: print_routine(routine, dialect) for key, routine in routines.items()}
    return Generated(computed, lowered, [printed.get(id(each)) for _, each in lowered.launches])


def drawn_up(graph: Graph, options: Options, dialect: Dialect, backend: str) -> Design:
    """The same as plain data."""
    _, lowered, kernels = generate(graph, options, dialect, backend)
    blueprint = blueprint_of(lowered, [each.name if each else "" for each in kernels])
    distinct = {each.name: each for each in kernels if each}
    return Design(blueprint, tuple(distinct.values()), not options.target.profile.float64)


def build(
    driver: Driver,
    kernels: Sequence[Printed],
    dialect: Dialect,
    kept: Cache[list[Any]],
    store: Store,
    *,
    debug: bool,
) -> dict[str, Any]:
    """The driver's function for each kernel's name. Those that are not `kept` share one build."""
    entries = {each.name: kept.get((driver, each.name, debug), list) for each in kernels}
    if missing := [name for name, entry in entries.items() if not entry]:
        text = source([each for each in kernels if each.name in missing], dialect)
        if store.capacity and (compiler := driver.compiler()):
            entry = store.name(text, driver.profile.arch, debug, compiler)
            made = driver.load(store.get(entry, lambda: driver.binary(text, debug=debug)), missing)
        else:
            made = driver.build(text, missing, debug=debug)
        for name, function in zip(missing, made, strict=True):
            entries[name][:] = [function]
    return {name: entry[0] for name, entry in entries.items()}
