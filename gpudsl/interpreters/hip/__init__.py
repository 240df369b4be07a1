"""HIP, for building only: the CUDA dialect with AMD's spellings, and the limits of AMD's GPUs."""

from gpudsl.compiler.hardware import DeviceSpec
from gpudsl.interpreters.cuda.dialect import DIALECT as CUDA
from gpudsl.interpreters.cuda.dialect import NVIDIA_OPERATIONS

DIALECT = CUDA._replace(
    suffix="hip",
    header="#include <hip/hip_runtime.h>\n" + CUDA.header,
    array="__shared__ {type} {name}[{size}] __attribute__((aligned(16)));",
    operations={key: x for key, x in CUDA.operations.items() if key not in NVIDIA_OPERATIONS}
    | {"shuffle": "__shfl_xor({0}, {1})"},
    helpers={
        "from_half": CUDA.function
        + " f32 from_half(u16 x) { return __builtin_bit_cast(_Float16, x); }",
        "to_half": CUDA.function
        + " u16 to_half(f32 x) { return __builtin_bit_cast(u16, (_Float16)x); }",
    },
    abilities=frozenset(["recursion"]),
)

# The compute units of one well-known part of each generation.
UNITS = {
    "gfx906": 60,  # MI50
    "gfx908": 120,  # MI100
    "gfx90a": 104,  # MI210
    "gfx942": 304,  # MI300X
    "gfx1030": 80,  # RX 6900 XT
    "gfx1100": 96,  # RX 7900 XTX
}
PROFILES = {
    arch: DeviceSpec(
        arch=arch,
        units=units,
        warp=32,  # Half of some wavefronts, which a shuffle never leaves.
        most_threads=1024,
        most_blocks=(1 << 22) - 1,  # The threads of a launch can then be counted in 32 bits.
        shared_bytes=64 << 10,
        argument_bytes=4096,
        buffers=256,
        alignment=256,
        float64=True,
        converts_half=True,
    )
    for arch, units in UNITS.items()
}
