"""`llvm`: fused, vectorised, threaded native code, with no C compiler."""

from gpudsl.base.cache import Cache, compiled_graphs
from gpudsl.base.disk_cache import NOWHERE, Store
from gpudsl.base.errors import InvalidArgument
from gpudsl.compiler.fusion.nest import render
from gpudsl.compiler.pipeline import Policy, as_policy
from gpudsl.graph.graph import Graph
from gpudsl.interpreters.llvm import ahead, machine
from gpudsl.interpreters.llvm.compiling import KERNELS, Options, compiled, generate
from gpudsl.interpreters.llvm.executable import NativePlan
from gpudsl.reports.plan import Plan, PlannedKernel, boundary_bytes, count_flops
from gpudsl.runtime.cores import own_cores
from gpudsl.runtime.interpreter import DeviceInfo, Executable, HostDevice, Interpreter
from gpudsl.runtime.prebuilt import BuiltGraph
from gpudsl.tensor.arguments import integer

_MOST_THREADS = 1024

_PLANS: Cache[NativePlan] = compiled_graphs(lambda plan: plan.steps)  # For all sessions.


class LLVM(Interpreter):
    """Compiles graphs for the processor that it runs on.

    Args:
        threads: By default, the cores that the process may use. Results do not depend on it.
        fast_math: Lets `+ - * /` be contracted and reassociated, and zeros lose their sign.
        debug: Lets `gd.debug_print` print.
        cache: False compiles afresh for every run.
        memory_limit: The most bytes that one session may have live.
        policy: `prefer_specialist` uses the tiled matmul and attention, `general` never does,
            and `cross_check` runs both and fails with `KernelFailed` if they disagree.

    Raises:
        InvalidArgument: For an option that is out of range.
    """

    name = "llvm"

    def __init__(
        self,
        *,
        threads: int | None = None,
        fast_math: bool = False,
        debug: bool = False,
        cache: bool = True,
        memory_limit: int | None = None,
        policy: Policy = "prefer_specialist",
    ) -> None:
        super().__init__(cache=cache, memory_limit=memory_limit)
        if threads is not None:
            threads = integer("threads", threads)
            if not 1 <= threads <= _MOST_THREADS:
                raise InvalidArgument(f"threads must be from 1 to {_MOST_THREADS}, not {threads}")
        self.threads = threads
        self.fast_math = bool(fast_math)
        self.debug = bool(debug)
        self.policy = as_policy(policy)

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(0, self.name, machine.host().cpu, unified_memory=True)]

    def open(self, device: int) -> HostDevice:
        return _Processor(self._options(machine.host()), self.cache)

    def explain(self, graph: Graph, arch: str | None) -> Plan:
        target = machine.host() if arch is None else machine.named(arch)
        lowered, texts = generate(graph, self._options(target))
        kernels = tuple(
            PlannedKernel(
                launch.kernel.summary(), routine.emitter, text, render(launch.kernel), launch.steps
            )
            for (launch, routine), text in zip(lowered.launches, texts, strict=True)
        )
        peak = boundary_bytes(graph) + lowered.workspace.size
        return Plan(self.name, kernels, peak, count_flops(graph))

    def _options(self, target: machine.Machine) -> Options:
        threads = self.threads or own_cores(machine.usable_cores())
        return Options(target, threads, self.fast_math, self.policy, self.debug)


class _Processor(HostDevice):
    def __init__(self, options: Options, cache: bool) -> None:
        self._options = options
        self._cache = cache

    def compile(self, graph: Graph) -> Executable:
        options = self._options
        if isinstance(graph, BuiltGraph):
            ready = ahead.linked(graph, options)
            return ready.executable(cached=True) if ready else self.compile(graph.plain)
        if not self._cache:
            plan, cached = compiled(graph, options, Cache(KERNELS.capacity), NOWHERE)
        elif known := _PLANS.find((graph, options)):
            plan, cached = known, True
        else:
            plan, cached = compiled(graph, options, KERNELS, Store.of_user())
            _PLANS.put((graph, options), plan)
        return plan.executable(cached=cached)
