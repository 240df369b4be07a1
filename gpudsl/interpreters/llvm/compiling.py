"""From a graph to machine code, through the caches in memory and on disk."""

from collections.abc import Mapping
from typing import NamedTuple

from gpudsl.base.cache import Cache
from gpudsl.base.disk_cache import Store
from gpudsl.compiler.loops import ir
from gpudsl.compiler.pipeline import Lowered, Policy, lower
from gpudsl.compiler.plan.execution_plan import Blueprint, blueprint_of
from gpudsl.compiler.schedule.cpu.schedule import cpu_schedule
from gpudsl.graph.graph import Graph
from gpudsl.interpreters.llvm.code import Code, name_of
from gpudsl.interpreters.llvm.executable import NativePlan
from gpudsl.interpreters.llvm.machine import Machine
from gpudsl.interpreters.llvm.printer import print_routine
from gpudsl.reports.plan import boundary_bytes, count_flops

_LITTLE_WORK = 1 << 23  # In additions. Even hasty code does it in about a millisecond.
# Machine code by the name of its text, which holds no sizes. A kernel takes a few pages.
KERNELS: Cache[Code] = Cache(2048)


class Options(NamedTuple):
    """All that decides the plan for a graph."""

    machine: Machine
    threads: int
    fast_math: bool
    policy: Policy
    debug: bool = False


def generate(graph: Graph, options: Options) -> tuple[Lowered[ir.Routine], list[str]]:
    """The launches for `graph`, and the text of each one's kernel."""
    processor = options.machine.processor(options.threads)
    schedule = cpu_schedule(processor, fast_math=options.fast_math, debug=options.debug)
    lowered = lower(graph, schedule, options.policy)
    routines = {id(routine): routine for _, routine in lowered.launches}
    texts = {key: print_routine(routine, options.machine) for key, routine in routines.items()}
    return lowered, [texts[id(routine)] for _, routine in lowered.launches]


def drawn_up(graph: Graph, options: Options) -> tuple[Blueprint, dict[str, str]]:
    """The blueprint for `graph`, and the text of each kernel by its name."""
    lowered, texts = generate(graph, options)
    names = {text: name_of(text) for text in set(texts)}
    named = [names[text] for text in texts]
    return blueprint_of(lowered, named), dict(zip(named, texts, strict=True))


def compiled(
    graph: Graph, options: Options, kept: Cache[Code], store: Store
) -> tuple[NativePlan, bool]:
    """The plan for `graph`, and whether it was all on disk."""
    machine, work = options.machine, count_flops(graph, by_cost=True) + boundary_bytes(graph) // 4
    hasty = work <= _LITTLE_WORK and machine.may_hurry and not options.fast_math

    def load(name: str, texts: Mapping[str, str]) -> Code | None:
        code = kept.find((machine, name)) or Code.stored(name, machine, store)
        if code is None and name in texts:
            code = Code.made(texts[name], machine, store, hasty=hasty)
        if code and not hasty:
            code.improve()
        return code and kept.put((machine, name), code)

    def linked(blueprint: Blueprint, texts: Mapping[str, str]) -> NativePlan | None:
        names = dict.fromkeys(str(each.kernel) for each in blueprint.stages)
        found = {name: code for name in names if (code := load(name, texts))}
        is_whole = len(found) == len(names)
        return NativePlan(graph, blueprint, found, options.threads) if is_whole else None

    entry = store.name(graph, options)
    if (blueprint := store.record(entry, Blueprint)) and (plan := linked(blueprint, {})):
        return plan, True
    blueprint, texts = drawn_up(graph, options)
    plan = linked(blueprint, texts)
    assert plan is not None
    store.keep(entry, blueprint)
    return plan, False
