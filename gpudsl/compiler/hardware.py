"""Descriptions of CPUs and GPUs, and the limits that fusion takes from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

TINY = 4  # An inner axis this short is unrolled, and a stride this small is part of the code.
CACHE_LINE = 64
SHORTEST_TILED_SIDE = 16  # Of a matrix that is worth transposing in tiles.
LARGE_BYTES = 8 << 20  # A temporary up to this size is stored whenever that saves time.


@dataclass(frozen=True)
class Limits:
    """Fusion's budgets and costs, for any kind of device.

    Attributes:
        operations: Scalar operations in one kernel. Code generation is superlinear past this.
        buffers: Buffers that one kernel reads and writes.
        table_bytes: Scratch that a kernel may keep for each row it is working on.
        rows: Independent rows needed to keep the device busy.
        serial_work: Work, in additions, that is too small to parallelise with a launch of its own.
        store_cost: Storing a value and loading it back, in additions.
        unrolled_terms: A reduction this short, inside another, is fully unrolled.
        long_tasks: Whether a thread can afford a long serial loop, as on a CPU.
        row_tables: Whether a sparse scatter may allocate a word for each row, to save a sort.
        launch_work: The most additions that a thread may do in one launch of a loop, on a device
            where a running kernel cannot be cancelled.
        tile_bytes: The data that a thread can keep in its own cache, if loops can be skewed.
        prints: Whether `debug_print` is kept.
        fast_math: Whether a product and a sum may be contracted to a multiply-add.
        counter_bytes: The narrowest accumulator that is worth using for a sum of integers.
        alignment: Each temporary starts at a multiple of this many bytes.
        gpu: The GPU, for the passes that choose its algorithms. None for a CPU.
    """

    operations: int = 480
    buffers: int = 30
    table_bytes: int = 256 << 10
    rows: int = 32
    serial_work: int = 1 << 17
    store_cost: int = 16
    unrolled_terms: int = TINY
    long_tasks: bool = True
    row_tables: bool = True
    launch_work: int | None = None
    tile_bytes: int | None = None
    prints: bool = False
    fast_math: bool = False
    counter_bytes: int = 1
    alignment: int = 64
    gpu: CodegenTarget | None = None


class PastLimitError(Exception):
    """A kernel needs more of something than the device has. A smaller kernel may not."""


@dataclass(frozen=True)
class Processor:
    """A CPU, as its schedule sees it.

    Attributes:
        vector_bytes: The width of a vector register.
        registers: How many of those there are.
        converts_half: Whether an instruction converts between float16 and float32.
        threads: Sets how finely work is partitioned into tasks, which never changes a result.
        cache_bytes: Data past this size is taken to come from memory. Results do not depend on it.
        non_temporal_stores: Whether it has non-temporal stores.
        tile_bytes: What fits a core's own cache with room to spare. Results do not depend on it.
        has_fma: Whether an instruction does a fused multiply-add.
        lapack: Whether kernels may call that library.
    """

    vector_bytes: int
    registers: int
    converts_half: bool
    threads: int = 1
    cache_bytes: int = 32 << 20
    non_temporal_stores: bool = False
    tile_bytes: int = 640 << 10
    has_fma: bool = True
    lapack: bool = False


@dataclass(frozen=True)
class DeviceSpec:
    """A GPU, as its schedule sees it.

    Attributes:
        arch: Its architecture's name.
        units: Its streaming multiprocessors or compute units.
        warp: The warp or SIMD-group width, or 1 where there are no shuffles.
        most_threads: The limit on threads in a block.
        most_blocks: The limit on blocks in a launch.
        shared_bytes: The shared memory of a block.
        argument_bytes: All of a kernel's arguments together, at 8 bytes for each buffer.
        buffers: How many buffers a kernel can be given.
        alignment: A kernel's buffer can start at any multiple of this many bytes in an allocation.
        float64: Whether it has that type. Every other dtype works everywhere.
        converts_half: Whether an instruction converts between float16 and float32.
        matrix_unit: The matrix instruction that its warps have. `mma` comes with `ldmatrix` and
            `cp.async`.
        blas: Whether its driver has a library for matrix products.
        exact_division: Whether float32 division and square root are correctly rounded.
        half_blas: Whether that library, if it has one, takes float16, and with `mma` bfloat16 too.
        registers: The 32-bit registers of a block of any size, or 0 if the device may refuse a
            large block that needs many.
        resident_threads: The threads of a unit, if its driver reserves a stack for every one.
        solvers: Whether its driver has libraries for factorisations and Fourier transforms.
    """

    arch: str
    units: int
    warp: int
    most_threads: int
    most_blocks: int
    shared_bytes: int
    argument_bytes: int
    buffers: int
    alignment: int
    float64: bool
    converts_half: bool
    matrix_unit: Literal["mma", "simdgroup"] | None = None
    blas: bool = False
    exact_division: bool = True
    half_blas: bool = False
    registers: int = 0
    resident_threads: int = 0
    solvers: bool = False


class CodegenTarget(NamedTuple):
    """A GPU, with the user's options and what its language can spell.

    Attributes:
        threads: The block size of general kernels.
        atomics: Whether kernels may use `Atomic` and `popcount`.
        warp_votes: Whether they may use `ballot`, `shuffle from` and `WarpBarrier`, in warps of 32.
        exact_threads: Whether the user chose `threads`, so that no general kernel may differ.
    """

    spec: DeviceSpec
    threads: int
    fast_math: bool
    debug: bool = False
    atomics: bool = False
    warp_votes: bool = False
    exact_threads: bool = False


Profile = DeviceSpec  # The name that third parties' GPU interpreters may import.
