"""The OpenCL devices that `explain` and `build` can name, with no device to ask."""

from dataclasses import replace

from gpudsl.compiler.hardware import DeviceSpec

# The least that OpenCL 1.2 promises of memory and arguments, on a GPU of middling size.
GENERIC = DeviceSpec(
    arch="generic",
    units=32,
    warp=1,  # Sub-groups are optional, and their width is not known until a kernel is built.
    most_threads=256,
    most_blocks=(1 << 23) - 1,  # The threads of a launch can then be counted in 31 bits.
    shared_bytes=32 << 10,
    argument_bytes=1024,
    buffers=64,
    alignment=128,
    float64=False,
    converts_half=False,
    exact_division=False,
)

PROFILES = {"generic": GENERIC, "generic-fp64": replace(GENERIC, arch="generic-fp64", float64=True)}

# Intel's GPUs, as `ocloc` names them: Iris Xe, Arc A770 and Data Center Max, with their Xe cores.
INTEL = {"tgllp": (6, False), "dg2": (32, False), "pvc": (128, True)}
PROFILES |= {
    arch: replace(GENERIC, arch=arch, units=units, float64=float64)
    for arch, (units, float64) in INTEL.items()
}
