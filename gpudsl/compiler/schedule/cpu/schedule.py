"""The CPU schedule: its limits, and its emitters in order of preference."""

from functools import partial

from gpudsl.compiler.fusion.launches import Blocked
from gpudsl.compiler.fusion.loop_kernel import LoopKernel
from gpudsl.compiler.hardware import Limits, Processor
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.lower.library_calls import LibraryKernel
from gpudsl.compiler.lower.sort_ops import Select, SortPass
from gpudsl.compiler.schedule.cpu import attention, lapack
from gpudsl.compiler.schedule.cpu.context import CpuTarget
from gpudsl.compiler.schedule.cpu.convolution import convolution_specialist
from gpudsl.compiler.schedule.cpu.fourier import fourier_specialist
from gpudsl.compiler.schedule.cpu.general import emit_blocked, emit_general
from gpudsl.compiler.schedule.cpu.loop_kernels import emit_loop
from gpudsl.compiler.schedule.cpu.matmul import matmul_specialist
from gpudsl.compiler.schedule.cpu.selection import emit_select
from gpudsl.compiler.schedule.cpu.small_matrices import small_matrices_specialist
from gpudsl.compiler.schedule.cpu.sorts import emit_sort
from gpudsl.compiler.schedule.cpu.split_reductions import choose_chunk
from gpudsl.compiler.schedule.cpu.transposed_convolution import transposed_specialist
from gpudsl.compiler.schedule.interface import Schedule


def cpu_schedule(processor: Processor, *, fast_math: bool, debug: bool) -> Schedule[Routine]:
    """The schedule for `processor`."""
    target = CpuTarget(processor, fast_math)
    limits = Limits(tile_bytes=processor.tile_bytes, prints=debug, fast_math=fast_math)
    convolutions = transposed_specialist(target), convolution_specialist(target)
    return Schedule(
        limits,
        partial(choose_chunk, limits=limits),
        partial(emit_general, target=target),
        {
            Blocked: partial(emit_blocked, target=target),
            LibraryKernel: partial(lapack.emit_lapack, threads=processor.threads),
            LoopKernel: partial(emit_loop, target=target),
            Select: partial(emit_select, target=target),
            SortPass: partial(emit_sort, target=target),
        },
        (
            fourier_specialist(target),
            small_matrices_specialist(target),
            *(lapack.specialists(processor.threads) if processor.lapack else ()),
            *attention.specialists(target),
            *convolutions,
            matmul_specialist(target),
        ),
    )
