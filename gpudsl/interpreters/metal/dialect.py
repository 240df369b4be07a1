"""The Metal Shading Language."""

from gpudsl.interpreters.gpu.dialect import Dialect

_HEADER = """\
#include <metal_stdlib>
using namespace metal;
#pragma METAL fp contract(off)
typedef char i8; typedef short i16; typedef int i32; typedef long i64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64; typedef float f32;
"""


def _atomic(name: str, pointer: str, operand: str, kind: str = "uint") -> str:
    """The specification promises these two aliases in every version, but `atomic<T>` from 2.4."""
    element = f"({{2}}atomic_{kind}*)({pointer})"
    return f"atomic_fetch_{name}_explicit({element}, {operand}, memory_order_relaxed)"


DIALECT = Dialect(
    suffix="metal",
    header=_HEADER,
    function="inline",
    kernel="[[max_total_threads_per_threadgroup({threads})]] kernel void {name}",
    buffer="{const}device {type}* {name} [[buffer({slot})]]",
    constants="constant {struct}& a [[buffer({slot})]],\n"
    "    uint thread_id [[thread_position_in_threadgroup]],\n"
    "    uint block_id [[threadgroup_position_in_grid]]",
    device="device ",
    shared="threadgroup ",
    array="alignas(16) threadgroup {type} {name}[{size}];",
    barrier="threadgroup_barrier(mem_flags::mem_threadgroup);",
    buffer_barrier="threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);",
    words="uint{length}({words})",
    operations={
        "task": "block_id",
        "thread": "thread_id",
        "shuffle": "simd_shuffle_xor({0}, ushort({1}))",
        "shuffle from": "simd_shuffle({0}, ushort({1}))",
        "ballot": "u32(simd_vote::vote_t(simd_ballot({0})))",
        "warp barrier": "simdgroup_barrier(mem_flags::mem_threadgroup)",
        "popcount": "popcount({0})",
        **{f"atomic {name}": _atomic(name, "{0}", "{1}") for name in ("add", "min", "max")},
        **{f"atomic {name} i32": _atomic(name, "{0}", "{1}", "int") for name in ("min", "max")},
        # Metal adds only 32 bits at a time.
        "atomic add u64": "{{ {2}u32* words = ({2}u32*)({0}); u32 low = u32({1}); "
        f"u32 old = {_atomic('add', 'words', 'low')}; "
        "u32 high = u32({1} >> 32) + u32(old + low < low); "
        f"if (high) {_atomic('add', 'words + 1', 'high')}; }}}}",
        "as f32": "as_type<f32>({0})",
        "bits f32": "as_type<u32>({0})",
        "div f32": "precise::divide({0}, {1})",
        "sqrt f32": "precise::sqrt({0})",
        "rem f32": "precise::fmod({0}, {1})",
        "matrix": "simdgroup_float8x8",
        "matrix fill": "make_filled_simdgroup_matrix<float, 8, 8>({0})",
        "matrix load": "simdgroup_load({0}, {1}, {2})",
        "matrix store": "simdgroup_store({0}, {1}, {2})",
        "matrix mad": "simdgroup_multiply_accumulate({0}, {1}, {2}, {3})",
    },
    helpers={
        "from_half": "inline f32 from_half(u16 x) { return f32(as_type<half>(x)); }",
        "to_half": "inline u16 to_half(f32 x) { return as_type<u16>(half(x)); }",
    },
)
