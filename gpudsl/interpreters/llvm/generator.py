"""Generates execution plans whose kernels are LLVM IR."""

import hashlib

from gpudsl.compiler.loops import ir
from gpudsl.compiler.plan.execution_plan import KernelSource
from gpudsl.compiler.schedule.cpu.schedule import cpu_schedule
from gpudsl.compiler.schedule.interface import Schedule
from gpudsl.graph.graph import Graph
from gpudsl.interpreters.compiling import CodeGenerator, Options
from gpudsl.interpreters.llvm import machine, native, runtime
from gpudsl.interpreters.llvm.printer import print_routine
from gpudsl.runtime.prebuilt import Built

# The thread count that a bundle's work is partitioned for. It suits more and fewer, and a fixed
# one makes the bundle the same on any machine.
_BUNDLE_THREADS = 8


class LLVMGenerator(CodeGenerator[machine.Machine]):
    """The CPU schedule and the LLVM printer."""

    def schedule(self) -> Schedule[ir.Routine]:
        target, threads, fast_math, debug, *_ = self.options
        return cpu_schedule(target.processor(threads), fast_math=fast_math, debug=debug)

    def print_kernel(self, routine: ir.Routine) -> KernelSource:
        text = print_routine(routine, self.options.hardware)
        return KernelSource(f"k_{hashlib.sha256(text.encode()).hexdigest()[:32]}", text)


def build(graph: Graph, arch: str | None) -> Built:
    """Compiles `graph` and the runtime for a bundle. With no `arch`, it is for this processor."""
    target = machine.named(arch)
    generator = LLVMGenerator("llvm", Options(target, _BUNDLE_THREADS))
    plan = generator.plan_bundle(graph)
    texts = {x.name: x.text for x in plan.kernels} | {"runtime": runtime.runtime_text(target)}
    built = generator.bundled(plan, arch or target.cpu, {f"{k}.ll": x for k, x in texts.items()})
    binaries = {f"{name}.o": native.object_code(text, target) for name, text in texts.items()}
    return built._replace(binaries=binaries, toolchains={"LLVM": native.version()})
