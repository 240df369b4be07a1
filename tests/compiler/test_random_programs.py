"""Random programs against the oracle, with every buffer up against an unreadable page."""

import ctypes
import math
import mmap
from copy import copy

import numpy as np
import pytest

from gpudsl.base.cache import Cache
from gpudsl.compiler.hardware import Limits
from gpudsl.compiler.plan import dead_stores, double_buffers, loop_fusion
from gpudsl.compiler.schedule.cpu import loop_kernels, schedule
from gpudsl.interpreters import LLVM, llvm
from gpudsl.interpreters.llvm.buffers import POOL
from tests.fuzz.harness import fuzz, seeds, short_and_long
from tests.fuzz.loop_shapes import (
    IndexProgram,
    MaskProgram,
    StencilProgram,
    SweepProgram,
    TriangleProgram,
    UpdateProgram,
)
from tests.fuzz.stateful import StatefulProgram
from tests.machines import VARIANTS

# Tight limits make small programs take the paths that large ones do.
SETTINGS = {
    "usual": ("llvm", Limits()),
    "eager to split": (VARIANTS["llvm-wide"], Limits(serial_work=1024)),
    "cramped": (
        VARIANTS["llvm-baseline"],
        Limits(operations=36, buffers=7, table_bytes=2048, serial_work=512),
    ),
    "cross-checked": (LLVM(policy="cross_check", threads=1), Limits()),
}


def fenced(shape, dtype, at_end):
    """An array that starts or ends at a page which faults when it is touched."""
    size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
    span = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, span + 2 * page), np.uint8)
    memory[:] = 0xA5
    for fence in (0, page + span):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), page, 0) == 0
    start = page + (span - size) * at_end
    return memory[start : start + size].view(dtype).reshape(shape)


@pytest.mark.parametrize("setting", SETTINGS)
@short_and_long
def test_random_programs_agree_with_the_oracle(setting, monkeypatch, request):
    target, limits = SETTINGS[setting]
    monkeypatch.setattr(schedule, "Limits", lambda **_: limits)
    monkeypatch.setattr(llvm.LLVMDevice.caches, "plans", Cache(0))

    def fence(program):
        monkeypatch.setattr(POOL, "empty", lambda *what: fenced(*what, program.seed % 2))
        scalar, *arrays = program.arguments
        return [scalar, *map(_copied, arrays)]

    first = 1_000_000 * (1 + list(SETTINGS).index(setting))
    fuzz(request, copy(target), seeds(request, 30, first), prepare=fence)


@pytest.mark.parametrize(
    "kind",
    [
        StatefulProgram,
        StencilProgram,
        SweepProgram,
        MaskProgram,
        IndexProgram,
        TriangleProgram,
        UpdateProgram,
    ],
)
@short_and_long
def test_stateful_programs_agree_in_fenced_memory_and_small_caches(kind, monkeypatch, request):
    monkeypatch.setattr(schedule, "Limits", lambda **_: Limits(tile_bytes=1500))
    monkeypatch.setattr(loop_kernels, "_CACHED_BYTES", 2000)
    monkeypatch.setattr(dead_stores, "_LEAST_BYTES", 0)
    monkeypatch.setattr(double_buffers, "_LEAST_BYTES", 0)
    monkeypatch.setattr(llvm.LLVMDevice.caches, "plans", Cache(0))

    def fence(program):
        monkeypatch.setattr(POOL, "empty", lambda *what: fenced(*what, program.seed % 2))
        monkeypatch.setattr(loop_fusion, "_LEAST_LAUNCHES", 0 if program.seed % 4 < 2 else 1000)
        return list(map(_copied, program.arguments))

    count = 6 if kind in (TriangleProgram, UpdateProgram) else 25
    fuzz(request, llvm.LLVM(threads=3), seeds(request, count, 5000), kind=kind, prepare=fence)


def _copied(array):
    room = POOL.empty(array.shape, array.dtype)
    room[...] = array
    return room
