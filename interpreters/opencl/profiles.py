"""The profiles that `explain` can name when there is no OpenCL device to ask."""

from dataclasses import replace

from gpudsl.compiler.hardware import Profile

# The least that OpenCL 1.2 promises of memory and arguments, on a GPU of middling size.
GENERIC = Profile(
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
)

PROFILES = {"generic": GENERIC, "generic-fp64": replace(GENERIC, arch="generic-fp64", float64=True)}
