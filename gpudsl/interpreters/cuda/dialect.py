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


def _ldmatrix(name: str, modifier: str) -> str:
    return f"""\
{_FUNCTION} void {name}(u32& d0, u32& d1, u32& d2, u32& d3, const void* row) {{
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
      : "=r"(d0), "=r"(d1), "=r"(d2), "=r"(d3)
      : "r"((u32)__cvta_generic_to_shared(row)) : "memory");
}}"""


_ASYNC_COPIES = {
    "copy_async": _FUNCTION + " void copy_async(void* to, const void* from, bool valid) {\n"
    '  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"\n'
    '      :: "r"((u32)__cvta_generic_to_shared(to)), "l"(from), "r"(valid ? 16u : 0u)'
    ' : "memory");\n}',
    "commit_copies": _FUNCTION + " void commit_copies() {\n"
    '  asm volatile("cp.async.commit_group;" ::: "memory");\n}',
    "wait_for_copies": f"template <int pending> {_FUNCTION} void wait_for_copies() {{\n"
    '  asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");\n}',
}

# What only NVIDIA's GPUs have.
NVIDIA_OPERATIONS = {
    "shuffle": "__shfl_xor_sync(0xffffffffu, {0}, {1})",
    "shuffle from": "__shfl_sync(0xffffffffu, {0}, {1})",
    "ballot": "__ballot_sync(0xffffffffu, {0})",
    "warp barrier": "__syncwarp()",
    "ldmatrix": "load_fragments({0}, {1})",
    "ldmatrix transposed": "load_transposed_fragments({0}, {1})",
    "copy async": "copy_async({0}, {1}, {2})",
    "commit copies": "commit_copies()",
    "wait for copies": "wait_for_copies<{0}>()",
    "occupancy": "{0}, {1}",
    # These two order the zeros as the semantics do, but ignore a NaN operand.
    "min f32": "{0} != {0} || {1} != {1} ? __uint_as_float(0x7fc00000u) : fminf({0}, {1})",
    "max f32": "{0} != {0} || {1} != {1} ? __uint_as_float(0x7fc00000u) : fmaxf({0}, {1})",
}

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
    operations=NVIDIA_OPERATIONS
    | {
        "task": "blockIdx.x",
        "long": "ll",
        "thread": "threadIdx.x",
        "popcount": "(u32)__popc({0})",
        "atomic add": "atomicAdd(({3}*)({0}), {1})",
        "atomic min": "atomicMin({0}, {1})",
        "atomic max": "atomicMax({0}, {1})",
        "as f32": "__uint_as_float({0})",
        "as f64": "__longlong_as_double({0})",
        "bits f32": "__float_as_uint({0})",
        "bits f64": "(u64)__double_as_longlong({0})",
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
        "load_fragments": _ldmatrix("load_fragments", ""),
        "load_transposed_fragments": _ldmatrix("load_transposed_fragments", ".trans"),
        **_ASYNC_COPIES,
    },
    abilities=frozenset(["recursion", "extern", "print"]),
)
