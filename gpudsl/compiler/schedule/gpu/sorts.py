"""Sorts on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir
from gpudsl.compiler.lower.gpu_sort_ops import RadixCount, RadixScan, RadixScatter, TileSort
from gpudsl.compiler.lower.ops import CustomKernel
from gpudsl.compiler.schedule.gpu.radix_sort import emit_count, emit_scan, emit_scatter
from gpudsl.compiler.schedule.gpu.tile_sort import emit_tile_sort


def emitters(target: CodegenTarget) -> dict[type[CustomKernel], Callable[[Any], ir.Routine]]:
    """The emitter for each kernel that a sort is lowered to."""
    return {
        TileSort: partial(emit_tile_sort, target=target),
        RadixCount: partial(emit_count, target=target),
        RadixScan: partial(emit_scan, target=target),
        RadixScatter: partial(emit_scatter, target=target),
    }
