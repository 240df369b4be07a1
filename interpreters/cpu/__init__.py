"""`cpu`: the oracle."""

import platform
from functools import partial

from gpudsl.effects.interpreter import DeviceInfo, Executable, HostDevice, Interpreter
from gpudsl.graph.errors import InvalidArgument
from gpudsl.graph.graph import Graph
from gpudsl.graph.plan import Plan, PlannedKernel, boundary_bytes, count_flops
from gpudsl.graph.primitives import Call, Map, Reduce

from .oracle import evaluate


class CPU(Interpreter):
    """NumPy, step by step on the graph as written. Other interpreters are checked against it."""

    name = "cpu"

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(0, self.name, f"NumPy on {platform.machine()}", unified_memory=True)]

    def open(self, device: int) -> HostDevice:
        return _Host()

    def explain(self, graph: Graph, arch: str | None) -> Plan:
        if arch is not None:
            raise InvalidArgument(f"cpu generates no code, so arch={arch!r} means nothing to it")
        kernels, live, peak = [], {}, 0
        for at, step, finished in graph.walk():
            if isinstance(step.op, Map | Reduce | Call):
                kernels.append(PlannedKernel(graph.line(at), "numpy", graph.line(at)))
                live[at] = 0 if at in graph.outputs else step.nbytes
                peak = max(peak, sum(live.values()))
            for each in finished:
                live.pop(each, None)
        return Plan(self.name, tuple(kernels), boundary_bytes(graph) + peak, count_flops(graph))


class _Host(HostDevice):
    def compile(self, graph: Graph) -> Executable:
        return Executable(partial(evaluate, graph))
