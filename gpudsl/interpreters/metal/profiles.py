"""The families of Metal GPU that `explain` and the simulator can name."""

from gpudsl.compiler.hardware import DeviceSpec

# Each name's MTLGPUFamily, newest first. Apple7 is the M1. Mac2 has the Intel and AMD GPUs.
FAMILIES = {"apple10": 1010, "apple9": 1009, "apple8": 1008, "apple7": 1007, "mac2": 2002}


def _profile_of(arch: str) -> DeviceSpec:
    """The limits that all GPUs of a family share."""
    apple = arch.startswith("apple")  # Elsewhere a SIMD group's width depends on the kernel.
    return DeviceSpec(
        arch=arch,
        units=32,  # Metal does not report its cores. A Max chip has about this many.
        warp=32 if apple else 1,
        most_threads=1024,
        most_blocks=(1 << 22) - 1,  # The threads of a launch can then be counted in 32 bits.
        shared_bytes=32 << 10,
        argument_bytes=4096,
        buffers=30,  # The constants take the last of 31 buffer indices.
        alignment=256,
        float64=False,
        converts_half=True,
        matrix_unit="simdgroup" if apple else None,
    )


PROFILES = {arch: _profile_of(arch) for arch in FAMILIES}
