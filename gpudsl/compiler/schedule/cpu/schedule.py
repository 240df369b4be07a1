"""The CPU schedule: its limits, and its emitters in order of preference."""

from functools import partial
from typing import Any

from gpudsl.compiler.hardware import Limits, Processor
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.loops.scalars import Arithmetic
from gpudsl.compiler.lower.sorts import MergeRuns, RadixPass
from gpudsl.compiler.schedule.attention import attention_specialists
from gpudsl.compiler.schedule.cpu.attention import HEADS, emit_attention
from gpudsl.compiler.schedule.cpu.general import emit_general
from gpudsl.compiler.schedule.cpu.matmul import emit_matmul
from gpudsl.compiler.schedule.cpu.merge import emit_merge
from gpudsl.compiler.schedule.cpu.radix import emit_radix
from gpudsl.compiler.schedule.cpu.split_reductions import choose_chunk, split_k
from gpudsl.compiler.schedule.interface import Schedule, Specialist
from gpudsl.compiler.schedule.matmul import claims_matmul, lower_matmul


def cpu_schedule(processor: Processor, *, fast_math: bool, debug: bool) -> Schedule[Routine]:
    """The schedule for `processor`."""
    arithmetic, limits = Arithmetic(processor.converts_half, fast_math), Limits(prints=debug)
    settings: dict[str, Any] = {"processor": processor, "arithmetic": arithmetic}
    matmul = Specialist(
        claims_matmul, partial(lower_matmul, split_k), partial(emit_matmul, **settings)
    )
    return Schedule(
        limits,
        partial(choose_chunk, limits=limits),
        partial(emit_general, **settings),
        {
            MergeRuns: partial(emit_merge, arithmetic=arithmetic),
            RadixPass: partial(emit_radix, **settings),
        },
        (*attention_specialists(HEADS, partial(emit_attention, **settings)), matmul),
    )
