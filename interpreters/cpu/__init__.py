"""`cpu`: the oracle."""

import platform
from functools import partial

from gpudsl.effects.interpreter import DeviceInfo, Executable, HostDevice, Interpreter
from gpudsl.graph.errors import InvalidArgument
from gpudsl.graph.graph import Graph
from gpudsl.graph.plan import Plan, PlannedKernel, boundary_bytes, count_flops
from gpudsl.graph.primitives import Call, Map, Reduce

from .oracle import evaluate

_WORK = (Map, Reduce, Call)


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
        lines = [
            graph.line(at) for at, step in enumerate(graph.steps) if isinstance(step.op, _WORK)
        ]
        kernels = tuple(PlannedKernel(line, "numpy", line) for line in lines)
        peak = boundary_bytes(graph) + _workspace_bytes(graph)
        return Plan(self.name, kernels, peak, count_flops(graph))


class _Host(HostDevice):
    def compile(self, graph: Graph) -> Executable:
        return Executable(partial(evaluate, graph), _workspace_bytes(graph))


def _workspace_bytes(graph: Graph) -> int:
    """The most that is live of the values between steps. NumPy's own scratch is left out."""
    sizes, outputs, live, peak = {}, set(graph.outputs), 0, 0
    for at, step, finished in graph.walk():
        sizes[at] = step.nbytes if isinstance(step.op, _WORK) and at not in outputs else 0
        live += sizes[at]
        peak = max(peak, live)
        live -= sum(map(sizes.pop, finished))
    return peak
