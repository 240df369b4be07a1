"""Convolution on a GPU."""

from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.schedule.interface import Specialist


def specialists(target: CodegenTarget) -> list[Specialist[Routine]]:
    """The specialists of a device."""
    return []
