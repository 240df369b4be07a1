"""Puts the CPU's emitters together."""

from functools import partial

from gpudsl.compiler.cpu.general import emit_general
from gpudsl.compiler.cpu.matmul import claims_matmul, emit_matmul
from gpudsl.compiler.hardware import Limits, Processor
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.pipeline import Schedule, Specialist


def cpu_schedule(processor: Processor, *, fast_math: bool) -> Schedule:
    """The schedule for `processor`."""
    arithmetic = Arithmetic(processor.converts_half, fast_math)
    general = partial(emit_general, processor=processor, arithmetic=arithmetic)
    matmul = partial(emit_matmul, processor=processor, arithmetic=arithmetic)
    return Schedule(Limits(), general, (Specialist(claims_matmul, matmul),))
