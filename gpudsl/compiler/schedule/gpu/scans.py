"""Scans and scatters on a GPU."""

from collections.abc import Callable
from typing import Any

from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops.ir import Routine
from gpudsl.compiler.lower.ops import CustomKernel
from gpudsl.compiler.schedule.interface import Specialist


def specialists(target: CodegenTarget) -> list[Specialist[Routine]]:
    """The specialists of a device."""
    return []


def emitters(target: CodegenTarget) -> dict[type[CustomKernel], Callable[[Any], Routine]]:
    """The emitter for each custom call that a scan or a scatter is lowered to."""
    return {}
