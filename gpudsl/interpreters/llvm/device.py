"""The processor as a device: loads a plan's kernels into this process, and links them."""

from functools import partial

from gpudsl.base.cache import Cache
from gpudsl.base.cancellation import checkpoint
from gpudsl.base.disk_cache import Store
from gpudsl.compiler.plan.execution_plan import ExecutionPlan
from gpudsl.graph.graph import Graph
from gpudsl.interpreters.compiling import CompilingDevice, MemoryCaches
from gpudsl.interpreters.llvm import runtime
from gpudsl.interpreters.llvm.code import Code, load_kernel
from gpudsl.interpreters.llvm.executable import NativeExecutable
from gpudsl.interpreters.llvm.generator import LLVMGenerator
from gpudsl.interpreters.llvm.machine import Machine
from gpudsl.reports.cost import boundary_bytes, count_flops
from gpudsl.runtime.interpreter import Executable, HostDevice, Prepacking
from gpudsl.runtime.prebuilt import BuiltGraph

_MOST_TIER0_WORK = 1 << 23  # In additions. Tier 0 code does it in about a millisecond.


class LLVMDevice(CompilingDevice[Machine], HostDevice):
    """Compiles each kernel on its own, and starts those of a small graph at tier 0."""

    caches = MemoryCaches()
    _generator: LLVMGenerator

    def link(
        self, graph: Graph, plan: ExecutionPlan, kernels: Cache[Code], store: Store
    ) -> NativeExecutable:
        machine, threads, fast_math, *_ = self._options
        work = count_flops(graph, by_cost=True) + boundary_bytes(graph) // 4
        tier0 = work <= _MOST_TIER0_WORK and machine.has_tier0 and not fast_math
        loaded = {}
        for kernel in plan.kernels:
            checkpoint()
            key = machine, kernel.name
            code = kernels.find(key) or load_kernel(kernel, machine, store, tier0=tier0)
            if not tier0:
                code.tier_up()
            loaded[kernel.name] = kernels.put(key, code)
        return NativeExecutable(graph, plan, loaded, threads)

    def _prepacking(self, executable: Executable) -> Prepacking | None:
        owner = getattr(executable.run, "__self__", None)  # A subclass may have wrapped it.
        return owner.prepacking(executable) if isinstance(owner, NativeExecutable) else None

    def link_bundle(self, graph: BuiltGraph, plan: ExecutionPlan) -> NativeExecutable | None:
        binaries = graph.built.binaries
        if not self._options.hardware.can_run(Machine(**graph.built.profile)):
            return None
        if not self._generator.lapack and any(x.emitter == "lapack" for x in plan.launches):
            return None
        runtime.offer(binaries["runtime.o"])
        objects = {kernel.name: binaries[f"{kernel.name}.o"] for kernel in plan.kernels}
        loaded = {name: self._bundled.get(x, partial(Code, x)) for name, x in objects.items()}
        return NativeExecutable(graph, plan, loaded, self._options.threads)
