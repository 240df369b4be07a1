"""The GPU schedule: its limits, and its emitters in order of preference, for one device."""

from functools import partial
from typing import TypeAlias

from gpudsl.compiler.fusion.loop_kernel import LoopKernel
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.lower.sort_ops import MergeRuns
from gpudsl.compiler.schedule.attention import attention_specialists
from gpudsl.compiler.schedule.gpu import library, matrix_units
from gpudsl.compiler.schedule.gpu.attention import emit_attention, heads_for
from gpudsl.compiler.schedule.gpu.combine import EXCHANGE_WORDS
from gpudsl.compiler.schedule.gpu.context import CodegenTarget
from gpudsl.compiler.schedule.gpu.general import emit_general
from gpudsl.compiler.schedule.gpu.loop_kernels import emit_loop
from gpudsl.compiler.schedule.gpu.merge import emit_merge
from gpudsl.compiler.schedule.gpu.split_reductions import choose_chunk, split_k
from gpudsl.compiler.schedule.interface import Schedule, Specialist
from gpudsl.compiler.schedule.matmul import lower_library_matmul, lower_matmul

Scheduled: TypeAlias = Routine | library.LibraryRoutine

_BYTES_PER_OPERATION = 8  # Of arguments: most operations bring at most one scalar or offset.
_SERIAL_WORK = 1 << 15  # A block does this much in about the time that a launch takes.
_STORE_COST = 80  # GPUs do about ten operations for each byte that they can move.
_LAUNCH_WORK = 1 << 22  # Some tens of milliseconds, far below any watchdog's limit.
_UNROLLED_TERMS = 16  # What the outer loop does not change then stays in registers.


def gpu_schedule(target: CodegenTarget) -> Schedule[Scheduled]:
    """The schedule for `target`."""
    spec = target.spec
    limits = Limits(
        operations=min(Limits.operations, spec.argument_bytes // _BYTES_PER_OPERATION),
        buffers=min(Limits.buffers, spec.buffers),
        # A table's room is rounded up to a power of two.
        table_bytes=(spec.shared_bytes - 4 * EXCHANGE_WORDS) // 2,
        rows=spec.units,
        serial_work=_SERIAL_WORK,
        store_cost=_STORE_COST,
        unrolled_terms=_UNROLLED_TERMS,
        long_tasks=False,
        launch_work=_LAUNCH_WORK,
        prints=target.debug,
        fast_math=target.fast_math,
        counter_bytes=4,
        alignment=spec.alignment,
    )
    specialists: list[Specialist[Scheduled]] = []
    if heads := heads_for(spec):
        specialists += attention_specialists(heads, partial(emit_attention, target=target))
    fused = partial(lower_matmul, partial(split_k, target=target))
    if spec.matrix_unit == "mma":
        unit = matrix_units.TensorCores
        emit = partial(unit.emit, target=target)
        specialists.append(
            Specialist(matrix_units.claims_halves, fused, emit, unchecked_terms=unit.run)
        )
    if spec.matrix_unit == "simdgroup":
        emit = partial(matrix_units.SimdgroupMatrices.emit, target=target)
        specialists.append(Specialist(matrix_units.claims_tiled, fused, emit))
    if spec.blas:
        blas = Specialist(library.claims_large, lower_library_matmul, library.emit_library)
        specialists.append(blas._replace(unchecked_terms=library.TERMS_IN_A_CALL))
    emit = partial(matrix_units.ThreadTiles.emit, target=target)
    specialists.append(Specialist(matrix_units.claims_tiled, fused, emit))
    return Schedule(
        limits,
        partial(choose_chunk, target=target),
        partial(emit_general, target=target),
        {
            MergeRuns: partial(emit_merge, target=target),
            LoopKernel: partial(emit_loop, target=target),
        },
        tuple(specialists),
    )
