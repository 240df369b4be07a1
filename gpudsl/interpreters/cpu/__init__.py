"""`cpu`: the oracle, a NumPy reference interpreter that shares no code with the compiler."""

import platform
from functools import partial

from gpudsl.base.errors import InvalidArgument
from gpudsl.graph.graph import Graph
from gpudsl.graph.primitives import Constant, Control, Input, Parameter, Result, Run, View
from gpudsl.interpreters.cpu.oracle import evaluate
from gpudsl.interpreters.cpu.scalars import Settings
from gpudsl.reports.cost import boundary_bytes, count_flops
from gpudsl.reports.plan import Plan, PlannedKernel
from gpudsl.runtime.interpreter import DeviceInfo, Executable, HostDevice, Interpreter

# Steps that take no memory of their own.
_FREE = Input | Parameter | Constant | View | Control | Run


class CPU(Interpreter):
    """NumPy, step by step on the graph as written. Other interpreters are checked against it.

    Args:
        debug: Lets `gd.debug_print` print.
        cache: Has no effect, since nothing is compiled.
        memory_limit: The most bytes that one session may have live.
        float64: False refuses float64 as Metal does, naming the line that brought it in.
    """

    name = "cpu"
    multi_result_calls = complex_numbers = True

    def __init__(
        self,
        *,
        debug: bool = False,
        cache: bool = True,
        memory_limit: int | None = None,
        float64: bool = True,
    ) -> None:
        super().__init__(cache=cache, memory_limit=memory_limit, float64=float64)
        self.debug = bool(debug)

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(0, self.name, f"NumPy on {platform.machine()}", unified_memory=True)]

    def open(self, device: int) -> HostDevice:
        return _Host(self._settings())

    def _settings(self) -> Settings:
        return Settings(self.debug)

    def explain(self, graph: Graph, arch: str | None) -> Plan:
        if arch is not None:
            raise InvalidArgument(f"cpu generates no code, so arch={arch!r} means nothing to it")
        work = (
            (path, owner.line(path[-1]))
            for path, (op, _, _, _), owner in graph.nested()
            if isinstance(op, Run) or not isinstance(op, _FREE | Result)
        )
        kernels = tuple(PlannedKernel(line, "numpy", line, steps=(path,)) for path, line in work)
        peak = boundary_bytes(graph) + _workspace_bytes(graph)
        return Plan(self.name, kernels, peak, count_flops(graph))


class _Host(HostDevice):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def compile(self, graph: Graph) -> Executable:
        run = partial(evaluate, graph, settings=self._settings)
        return Executable(run, _workspace_bytes(graph))


def _workspace_bytes(graph: Graph) -> int:
    """The peak size of the live intermediates. NumPy's own scratch is left out."""
    sizes, outputs, live, peak = {}, set(graph.outputs), 0, 0
    for step_id, step, dead in graph.walk():
        sizes[step_id] = 0 if isinstance(step.op, _FREE) or step_id in outputs else step.nbytes
        live += sizes[step_id]
        bodies = step.op.bodies if isinstance(step.op, Control) else ()
        inside = [_workspace_bytes(x) + sum(x.steps[k].nbytes for k in x.outputs) for x in bodies]
        peak = max(peak, live + max(inside, default=0))
        live -= sum(map(sizes.pop, dead))
    return peak
