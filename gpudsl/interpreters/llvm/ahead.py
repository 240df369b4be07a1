"""Compiles for a bundle, and links what a bundle holds."""

from gpudsl.base import records
from gpudsl.compiler.plan import execution_plan
from gpudsl.graph.graph import Graph
from gpudsl.interpreters.llvm import machine, native, runtime
from gpudsl.interpreters.llvm.code import Code
from gpudsl.interpreters.llvm.compiling import Options, drawn_up
from gpudsl.interpreters.llvm.executable import NativePlan
from gpudsl.runtime.prebuilt import Built, BuiltGraph

ARCHITECTURES = tuple(machine.ARCHITECTURES)
_THREADS = 8  # What work is cut up for. It suits more and fewer, and is the same on any machine.


def emit(graph: Graph, arch: str | None) -> Built:
    """For a named architecture, or else for this very processor."""
    target = machine.host() if arch is None else machine.named(arch)
    plan, texts = drawn_up(graph, Options(target, _THREADS, False, "prefer_specialist"))
    texts["runtime"] = runtime.runtime_text(target)
    return Built(
        "llvm",
        arch or target.cpu,
        target._asdict(),
        records.dumped(plan),
        execution_plan.VERSION,
        [each.emitter for each in plan.stages],
        {f"{name}.ll": text for name, text in texts.items()},
        {f"{name}.o": native.object_code(text, target) for name, text in texts.items()},
        {"LLVM": native.VERSION},
    )


def linked(graph: BuiltGraph, options: Options) -> NativePlan | None:
    """None unless what was built suits this processor and these options."""
    built, usual = graph.built, options._replace(fast_math=False, debug=False)
    if (built.target, built.plan_version) != ("llvm", execution_plan.VERSION):
        return None
    if options != usual._replace(policy="prefer_specialist"):
        return None
    if not options.machine.can_run(machine.Machine(**built.profile)):
        return None
    plan = records.typed(execution_plan.Blueprint, records.parsed(built.plan))
    runtime.offer(built.binaries["runtime.o"])
    names = {str(each.kernel) for each in plan.stages}
    kernels = {name: Code(built.binaries[f"{name}.o"]) for name in names}
    return NativePlan(graph, plan, kernels, options.threads)
