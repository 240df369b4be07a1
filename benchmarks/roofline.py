"""Measures the host's roofline: its memory bandwidth and its peak rate of fused multiply-adds."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gpudsl.interpreters.llvm import machine, native

_COPIED_BYTES, _ITERATIONS, _CHAINS, _TRIES = 256 << 20, 5_000_000, 12, 9
_STREAMS = 4  # A core reads faster from a few places at once than from one.


class Roofline(NamedTuple):
    """Bytes read and written per second, and float32 operations per second."""

    bandwidth: float
    flops: float


def _best_seconds(work: Callable[[int], object], threads: int) -> float:
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIES):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - start)
    return min(times)


def _fma_loop(lanes: int) -> str:
    """LLVM IR for a loop with enough independent multiply-adds to hide their latency."""
    kind, name = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"
    lines = [
        f"declare {kind} {name}({kind}, {kind}, {kind})",
        f"define void @spin(ptr %p) {{\nentry:\n  %x = load {kind}, ptr %p, align 4",
        "  br label %loop\nloop:\n  %i = phi i64 [0, %entry], [%j, %loop]",
    ]
    chains = range(_CHAINS)
    lines += [f"  %a{n} = phi {kind} [splat (float {n}.0), %entry], [%b{n}, %loop]" for n in chains]
    lines += [f"  %b{n} = call {kind} {name}({kind} %x, {kind} %x, {kind} %a{n})" for n in chains]
    lines += [f"  %j = add i64 %i, 1\n  %more = icmp slt i64 %j, {_ITERATIONS}"]
    lines += ["  br i1 %more, label %loop, label %done\ndone:"]
    lines += [f"  store volatile {kind} %b{n}, ptr %p, align 4" for n in chains]
    return "\n".join([f'target triple = "{machine.host().triple}"', *lines, "  ret void\n}"])


def measure_roofline() -> Roofline:
    """Times `memcpy` and a loop of FMAs on every core, and takes the best of several tries."""
    threads, host = machine.usable_cores(), machine.host()
    source, target = (np.ones((threads, _COPIED_BYTES // threads), np.uint8) for _ in range(2))
    copying = _best_seconds(lambda thread: np.copyto(target[thread], source[thread]), threads)

    lanes = host.processor(1).vector_bytes // 4
    library = native.Library(native.object_code(_fma_loop(lanes), host), ["spin"])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["spin"])
    spinning = _best_seconds(lambda _: spin((ctypes.c_float * lanes)()), threads)
    return Roofline(
        2 * source.nbytes / copying, 2 * lanes * _CHAINS * _ITERATIONS * threads / spinning
    )


def _read_loop() -> str:
    """LLVM IR that reads `count` cache lines from each of a few adjacent streams."""
    kind, streams = "<16 x i32>", range(_STREAMS)
    lines = [
        "define void @read(ptr %p, i64 %count) {\nentry:\n  br label %loop",
        "loop:\n  %i = phi i64 [0, %entry], [%j, %loop]",
    ]
    for n in streams:
        lines += [f"  %s{n} = mul i64 %count, {n}\n  %k{n} = add i64 %s{n}, %i"]
        lines += [f"  %a{n} = getelementptr {kind}, ptr %p, i64 %k{n}"]
        lines += [f"  %x{n} = load volatile {kind}, ptr %a{n}, align 4"]
    lines += ["  %j = add i64 %i, 1\n  %more = icmp slt i64 %j, %count"]
    lines += ["  br i1 %more, label %loop, label %done\ndone:\n  ret void\n}"]
    return "\n".join([f'target triple = "{machine.host().triple}"', *lines])


def measure_reading() -> float:
    """The bytes per second that all the cores read of 512 MiB, in a loop that does nothing else."""
    threads = machine.usable_cores()
    count = 2 * _COPIED_BYTES // (threads * _STREAMS * 64)
    source = np.ones((threads, _STREAMS * count * 64), np.uint8)
    library = native.Library(native.object_code(_read_loop(), machine.host()), ["read"])
    read = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["read"])
    return source.nbytes / _best_seconds(lambda n: read(source[n].ctypes.data, count), threads)
