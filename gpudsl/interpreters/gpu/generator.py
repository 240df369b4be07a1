"""Generates execution plans whose kernels are text in a C-family dialect."""

from dataclasses import replace

from gpudsl.compiler.hardware import CodegenTarget, DeviceSpec
from gpudsl.compiler.loops import ir
from gpudsl.compiler.plan.execution_plan import ExecutionPlan, KernelSource
from gpudsl.compiler.plan.memory import stack_bytes
from gpudsl.compiler.schedule.gpu.schedule import Scheduled, gpu_schedule
from gpudsl.compiler.schedule.interface import Schedule
from gpudsl.graph.graph import Graph
from gpudsl.interpreters.compiling import CodeGenerator, Options
from gpudsl.interpreters.gpu.dialect import Dialect
from gpudsl.interpreters.gpu.printer import print_routine, translation_unit
from gpudsl.passes.capabilities import refuse_lacking
from gpudsl.passes.float64 import without_float64

DEFAULT_BLOCK_SIZE = 256


class GPUGenerator(CodeGenerator[DeviceSpec]):
    """The GPU schedule and the C-family printer."""

    def __init__(self, backend: str, options: Options[DeviceSpec], dialect: Dialect) -> None:
        super().__init__(backend, options)
        self.dialect = dialect

    def schedule(self) -> Schedule[Scheduled]:
        spec, threads, fast_math, debug, _, exact_threads = self.options
        # A third party's dialect may not spell all that its device has.
        spelled = self.dialect.operations
        if spec.matrix_unit == "mma" and "ldmatrix" not in spelled:
            spec = replace(spec, matrix_unit=None)
        atomics, warp_votes = "atomic add" in spelled, spec.warp == 32 and "ballot" in spelled
        target = CodegenTarget(spec, threads, fast_math, debug, atomics, warp_votes, exact_threads)
        return gpu_schedule(target)

    def print_kernel(self, routine: ir.Routine) -> KernelSource:
        private_bytes = sum(dtype.itemsize * size for dtype, size in routine.private)
        return print_routine(routine, self.dialect)._replace(private_bytes=private_bytes)

    def scratch_bytes(self, plan: ExecutionPlan) -> int:
        return plan.scratch_bytes + stack_bytes(plan, self.options.hardware)

    def legalise(self, graph: Graph) -> Graph:
        refuse_lacking(graph, self.backend, self.dialect.abilities, debug=self.options.debug)
        if self.options.hardware.float64:
            return graph
        return without_float64(graph, self.backend).graph

    def source(self, kernel: KernelSource) -> str:
        return translation_unit([kernel], self.dialect)

    def cache_key(self) -> object:
        # A third party's dialect is no part of gpudsl's source.
        *spellings, operations, helpers, abilities, barrier = self.dialect
        tables = dict(operations), dict(helpers), sorted(abilities)
        return super().cache_key(), spellings, barrier, *tables
