"""Puts the CPU's emitters together."""

from functools import partial

from gpudsl.compiler.hardware import Limits, Processor
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.pipeline import Schedule, Specialist
from gpudsl.compiler.schedule.attention import claims_attention
from gpudsl.compiler.schedule.cpu.attention import HEADS, emit_attention
from gpudsl.compiler.schedule.cpu.general import emit_general
from gpudsl.compiler.schedule.cpu.matmul import emit_matmul
from gpudsl.compiler.schedule.cpu.merge import emit_merge
from gpudsl.compiler.schedule.cpu.radix import emit_radix
from gpudsl.compiler.schedule.cpu.split_reductions import choose_piece
from gpudsl.compiler.schedule.matmul import claims_matmul


def cpu_schedule(processor: Processor, *, fast_math: bool, debug: bool) -> Schedule[Routine]:
    """The schedule for `processor`."""
    arithmetic, limits = Arithmetic(processor.converts_half, fast_math), Limits(prints=debug)
    general = partial(emit_general, processor=processor, arithmetic=arithmetic)
    matmul = partial(emit_matmul, processor=processor, arithmetic=arithmetic)
    piece = partial(choose_piece, limits=limits)
    merge = partial(emit_merge, arithmetic=arithmetic)
    attention = partial(emit_attention, processor=processor, arithmetic=arithmetic)
    specialists = Specialist(claims_attention, attention), Specialist(claims_matmul, matmul)
    radix = partial(emit_radix, processor=processor, arithmetic=arithmetic)
    return Schedule(limits, piece, general, merge, specialists, HEADS, radix)
