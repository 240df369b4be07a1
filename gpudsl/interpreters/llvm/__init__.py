"""`llvm`: fused, vectorised, threaded native code, with no C compiler."""

from gpudsl.base.errors import InvalidArgument
from gpudsl.compiler.pipeline import Policy, as_policy
from gpudsl.graph.graph import Graph
from gpudsl.interpreters.compiling import Options
from gpudsl.interpreters.llvm import machine, native
from gpudsl.interpreters.llvm.device import LLVMDevice
from gpudsl.interpreters.llvm.generator import LLVMGenerator
from gpudsl.reports.plan import Plan
from gpudsl.runtime.cores import own_cores
from gpudsl.runtime.interpreter import DeviceInfo, HostDevice, Interpreter
from gpudsl.tensor.arguments import integer

_MOST_THREADS = 1024


class LLVM(Interpreter):
    """Compiles graphs for the processor that it runs on.

    Args:
        threads: By default, the cores that the process may use. Results do not depend on it.
        fast_math: Lets a product and the sum that takes it be rounded once.
        debug: Lets `gd.debug_print` print.
        cache: False compiles afresh for every run.
        memory_limit: The most bytes that one session may have live.
        policy: `prefer_specialist` uses the tiled matmul and attention, `general` never does,
            and `cross_check` runs both and fails with `KernelFailed` if they disagree.
        float64: False refuses float64 as Metal does, naming the line that brought it in.
        lapack: False factorises large matrices without that library, even if SciPy is installed.

    Raises:
        InvalidArgument: For an option that is out of range.
    """

    name = "llvm"
    multi_result_calls = complex_numbers = True
    _views = "all"

    def __init__(
        self,
        *,
        threads: int | None = None,
        fast_math: bool = False,
        debug: bool = False,
        cache: bool = True,
        memory_limit: int | None = None,
        policy: Policy = "prefer_specialist",
        float64: bool = True,
        lapack: bool = True,
    ) -> None:
        super().__init__(cache=cache, memory_limit=memory_limit, float64=float64)
        if threads is not None:
            threads = integer("threads", threads)
            if not 1 <= threads <= _MOST_THREADS:
                raise InvalidArgument(f"threads must be from 1 to {_MOST_THREADS}, not {threads}")
        self.threads = threads
        self.fast_math = bool(fast_math)
        self.debug = bool(debug)
        self.policy = as_policy(policy)
        self.lapack = bool(lapack)

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(0, self.name, machine.host().cpu, unified_memory=True)]

    def open(self, device: int) -> HostDevice:
        generator = self._generator(LLVM.name, machine.host())
        return LLVMDevice(generator, (generator.options, generator.lapack), cache=self.cache)

    def explain(self, graph: Graph, arch: str | None) -> Plan:
        return self._generator(self.name, machine.named(arch)).explain(graph)

    def _generator(self, name: str, target: machine.Machine) -> LLVMGenerator:
        lapack = self.lapack and native.has_lapack()
        return LLVMGenerator(name, self._options(target), lapack=lapack)

    def _options(self, target: machine.Machine) -> Options[machine.Machine]:
        threads = self.threads or own_cores(machine.usable_cores())
        return Options(target, threads, self.fast_math, self.debug, self.policy)
