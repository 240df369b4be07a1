"""The NVIDIA architectures that `explain` and the simulator can name."""

from gpudsl.compiler.hardware import DeviceSpec

OLDEST = 75  # CUDA 13 compiles for nothing earlier.
FIRST_WITH_MMA = 80  # For the m16n8k16 shape, and for bfloat16.

# The threads that a multiprocessor can hold, where that is not 1,536.
_RESIDENT_THREADS = {"sm_75": 1024, "sm_80": 2048, "sm_90": 2048, "sm_100": 2048, "sm_103": 2048}

# The multiprocessors of one well-known part of each generation.
UNITS = {
    "sm_75": 40,  # T4
    "sm_80": 108,  # A100
    "sm_86": 84,  # A40
    "sm_87": 16,  # Jetson AGX Orin
    "sm_89": 128,  # RTX 4090
    "sm_90": 132,  # H100 SXM
    "sm_100": 148,  # B200
    "sm_103": 148,  # B300
    "sm_110": 20,  # Jetson Thor
    "sm_120": 170,  # RTX 5090
    "sm_121": 48,  # GB10
}


def capability(arch: str) -> int:
    """90 for `sm_90`."""
    return int(arch.removeprefix("sm_"))


def profile_of(arch: str, units: int) -> DeviceSpec:
    """The limits that all devices of an architecture share, with this many multiprocessors."""
    return DeviceSpec(
        arch=arch,
        units=units,
        warp=32,
        most_threads=1024,
        most_blocks=(1 << 31) - 1,
        shared_bytes=48 << 10,  # More than this cannot be declared statically.
        argument_bytes=4096,
        buffers=256,
        alignment=256,
        float64=True,
        converts_half=True,
        matrix_unit="mma" if capability(arch) >= FIRST_WITH_MMA else None,
        blas=True,
        half_blas=True,
        solvers=True,
        registers=64 << 10,
        resident_threads=_RESIDENT_THREADS.get(arch, 1536),
    )


PROFILES = {arch: profile_of(arch, units) for arch, units in UNITS.items()}
