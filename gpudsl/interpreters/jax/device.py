"""One of JAX's devices: its buffers, and its failures as typed errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from gpudsl.base.cache import Cache, compiled_graphs
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import BOOL, U8
from gpudsl.base.errors import OutOfMemory
from gpudsl.graph.graph import Graph
from gpudsl.interpreters.jax.partitions import PartitionedGraph, compiler
from gpudsl.interpreters.jax.settings import tracing_settings
from gpudsl.passes.capabilities import refuse_lacking
from gpudsl.reports.cost import boundary_bytes, count_flops
from gpudsl.reports.plan import Plan, PlannedKernel
from gpudsl.runtime.interpreter import Device, Executable

_NO_MESH = jax.sharding.AbstractMesh((), ())
# For all sessions.
PROGRAMS: Cache[PartitionedGraph] = compiled_graphs(lambda program: program.steps)


class XLADevice(Device):
    """A buffer is a `jax.Array`. It never changes, so an output may be one of the inputs."""

    def __init__(self, device: Any, cache: bool) -> None:
        self._device = device
        self._cache = cache

    def upload(self, array: Array) -> jax.Array:
        # A copy, since XLA may keep the memory itself and an output may be that very buffer.
        own = array.view(U8) != 0 if array.dtype == BOOL else array.copy()
        with _calling_jax():
            return jax.device_put(own, self._device).block_until_ready()  # type: ignore[no-any-return]

    def download(self, buffer: Any) -> Array:
        with _calling_jax():
            return np.array(buffer)

    def compile(self, graph: Graph) -> Executable:
        program = self._program(graph)

        def run(inputs: Sequence[Any], scalars: Sequence[np.generic]) -> list[Any]:
            with _calling_jax():
                return program(inputs, scalars)

        return Executable(run, program.workspace_bytes)

    def explain(self, graph: Graph) -> Plan:
        """One kernel for each XLA program, with its optimised HLO as the source."""
        program = self._program(graph)
        kernels = tuple(
            PlannedKernel(f"{partition.steps} steps", "xla", partition.compiled.as_text() or "")
            for partition in program.partitions
        )
        peak = boundary_bytes(graph) + program.workspace_bytes
        return Plan("jax", kernels, peak, count_flops(graph))

    def _program(self, graph: Graph) -> PartitionedGraph:
        def build() -> PartitionedGraph:
            refuse_lacking(graph, "jax", (), debug=False)
            with _calling_jax():
                return PartitionedGraph(graph, compiler(self._device))

        return PROGRAMS.get((graph, self._device), build) if self._cache else build()


@contextmanager
def _calling_jax() -> Iterator[None]:
    """For this thread only, and as if outside any trace or mesh of the caller's."""
    try:
        with (
            jax.core.eval_context(),
            jax.sharding.use_abstract_mesh(_NO_MESH),
            tracing_settings(),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
        ):
            yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            raise OutOfMemory(f"running on jax: {str(error).splitlines()[0]}") from None
        raise
