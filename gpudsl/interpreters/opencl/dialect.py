"""OpenCL C 1.2, with no extension but the one for float64."""

from gpudsl.interpreters.gpu.dialect import Dialect

_HEADER = """\
#pragma OPENCL FP_CONTRACT OFF
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64; typedef float f32;
"""

DIALECT = Dialect(
    suffix="cl",
    header=_HEADER,
    function="static inline",
    kernel="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void {name}",
    buffer="{const}__global {type}* restrict {name}",
    constants="const struct {struct} a",
    device="__global ",
    shared="__local ",
    array="__local {type} {name}[{size}] __attribute__((aligned(16)));",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    buffer_barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
    words="(uint{length})({words})",
    operations={
        "task": "get_group_id(0)",
        "long": "l",
        "thread": "get_local_id(0)",
        "popcount": "popcount({0})",
        "atomic add": "atomic_add(({2}u32*)({0}), {1})",
        "atomic min": "atomic_min({0}, {1})",
        "atomic max": "atomic_max({0}, {1})",
        # Adding 64 bits at a time is an extension.
        "atomic add u64": "{{ {2}u32* words = ({2}u32*)({0}); u32 low = (u32){1}; "
        "u32 old = atomic_add(words, low); "
        "u32 high = (u32)({1} >> 32) + (old + low < low); "
        "if (high) atomic_add(words + 1, high); }}",
        "as f32": "as_float({0})",
        "as f64": "as_double({0})",
        "bits f32": "as_uint({0})",
        "bits f64": "as_ulong({0})",
    },
    helpers={"f64": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\ntypedef double f64;"},
    abilities=frozenset(["print"]),
)
