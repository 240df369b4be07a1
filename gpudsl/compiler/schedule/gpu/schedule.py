"""The GPU schedule: its limits, and its emitters in order of preference, for one device."""

from functools import partial
from typing import TypeAlias

from gpudsl.compiler.fusion.kernel import Kernel
from gpudsl.compiler.fusion.loop_kernel import LoopKernel
from gpudsl.compiler.hardware import CodegenTarget, Limits
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.lower.library_calls import LibraryKernel
from gpudsl.compiler.schedule.gpu import (
    attention,
    convolution,
    fourier,
    library,
    products,
    small_matrices,
    solvers,
    sorts,
)
from gpudsl.compiler.schedule.gpu.atomic_scatters import emit_atomic_scatter
from gpudsl.compiler.schedule.gpu.combine import EXCHANGE_WORDS
from gpudsl.compiler.schedule.gpu.general import emit_general
from gpudsl.compiler.schedule.gpu.loop_kernels import emit_loop
from gpudsl.compiler.schedule.gpu.scans import emit_scan
from gpudsl.compiler.schedule.gpu.split_reductions import choose_chunk
from gpudsl.compiler.schedule.interface import Schedule

Scheduled: TypeAlias = Routine | library.LibraryRoutine

_BYTES_PER_OPERATION = 8  # Of arguments: most operations bring at most one scalar or offset.
_SERIAL_WORK = 1 << 15  # A block does this much in about the time that a launch takes.
_STORE_COST = 80  # GPUs do about ten operations for each byte that they can move.
_LAUNCH_WORK = 1 << 22  # Some tens of milliseconds, far below any watchdog's limit.
_UNROLLED_TERMS = 16  # What the outer loop does not change then stays in registers.
_BY_PREFERENCE = fourier, small_matrices, solvers, attention, convolution, library, products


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
        gpu=target,
    )
    return Schedule(
        limits,
        partial(choose_chunk, target=target),
        partial(_emit, target=target),
        {
            **sorts.emitters(target),
            LibraryKernel: solvers.emit_job,
            LoopKernel: partial(emit_loop, target=target),
        },
        tuple(x for module in _BY_PREFERENCE for x in module.specialists(target)),
    )


def _emit(kernel: Kernel, target: CodegenTarget) -> Routine:
    """The routine for any fused kernel, under any policy."""
    found = emit_scan(kernel, target) or emit_atomic_scatter(kernel, target)
    return found or emit_general(kernel, target)
