"""CUDA C++. It includes no header, so NVRTC needs no toolkit."""

from gpudsl.interpreters.gpu.dialect import Dialect

_FUNCTION = "__device__ __forceinline__"
_HEADER = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;
"""


def _mma(name: str, half: str) -> str:
    return f"""\
{_FUNCTION} void {name}(
    f32& d0, f32& d1, f32& d2, f32& d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {{
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 "
      "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}}"""


DIALECT = Dialect(
    suffix="cu",
    header=_HEADER,
    function=_FUNCTION,
    kernel='extern "C" __global__ void __launch_bounds__({threads}) {name}',
    buffer="{const}{type}* __restrict__ {name}",
    constants="const {struct} a",
    device="",
    shared="",
    array="alignas(16) __shared__ {type} {name}[{size}];",
    barrier="__syncthreads();",
    words="make_uint{length}({words})",
    operations={
        "task": "blockIdx.x",
        "long": "ll",
        "thread": "threadIdx.x",
        "shuffle": "__shfl_xor_sync(0xffffffffu, {0}, {1})",
        "as f32": "__uint_as_float({0})",
        "as f64": "__longlong_as_double({0})",
        "bits f32": "__float_as_uint({0})",
        "bits f64": "(u64)__double_as_longlong({0})",
        # These two order the zeros as the semantics do, but ignore a NaN operand.
        "min f32": "{0} != {0} || {1} != {1} ? __uint_as_float(0x7fc00000u) : fminf({0}, {1})",
        "max f32": "{0} != {0} || {1} != {1} ? __uint_as_float(0x7fc00000u) : fmaxf({0}, {1})",
        "abs f32": "fabsf({0})",
        "floor f32": "floorf({0})",
        "sqrt f32": "sqrtf({0})",
        "rem f32": "fmodf({0}, {1})",
        "fma f32": "fmaf({0}, {1}, {2})",
    },
    helpers={
        "from_half": _FUNCTION + " f32 from_half(u16 x) {\n"
        '  f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;\n}',
        "to_half": _FUNCTION + " u16 to_half(f32 x) {\n"
        '  u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;\n}',
        "mma_float16": _mma("mma_float16", "f16"),
        "mma_bfloat16": _mma("mma_bfloat16", "bf16"),
    },
    abilities=frozenset(["recursion", "extern", "print"]),
)
