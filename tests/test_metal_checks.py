"""The checks of Metal text pass what is right, and refuse each planted mistake."""

import pytest

from tests.metal_checks import check_metal

RIGHT = """#include <metal_stdlib>
using namespace metal;
#pragma METAL fp contract(off)
typedef uint u32; typedef ulong u64; typedef float f32;
inline f32 widen(ushort x) { return f32(as_type<half>(x)); }  // Not a double.
inline void clear(thread f32& x) { x = 0; }
struct arguments { u64 n; u32 rest[1022]; };
[[max_total_threads_per_threadgroup(1024)]] kernel void k(
    const device f32* b0 [[buffer(0)]], device f32* b1 [[buffer(1)]],
    constant arguments& a [[buffer(30)]], uint t [[thread_position_in_threadgroup]]) {
  alignas(16) threadgroup f32 s0[8187];
  alignas(16) threadgroup u32 s1[4];
  uint4 v = *(const device uint4*)(b0 + t * 4);
  *(threadgroup uint2*)(s1) = uint2(v.x, simd_shuffle_xor(v.y, ushort(16)));
  threadgroup_barrier(mem_flags::mem_threadgroup);
  simdgroup_float8x8 m = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  simdgroup_load(m, s0 + t, 8, ulong2(0, 0), true);
  simdgroup_multiply_accumulate(m, m, m, m);
  simdgroup_store(m, s0, 8);
  f32 y = precise::divide(fma(s0[t], 2.0f, 1.0f), f32(a.n & 1ul));
  u32 peers = u32(simd_vote::vote_t(simd_ballot(t < 3)));
  u32 rank = simd_shuffle(popcount(peers), ushort(t & 31));
  simdgroup_barrier(mem_flags::mem_threadgroup);
  atomic_fetch_add_explicit((threadgroup atomic_uint*)(s1 + 1), rank, memory_order_relaxed);
  atomic_fetch_max_explicit((device atomic_int*)(b1 + 1), -1, memory_order_relaxed);
  clear(y);
  b1[t] = y;
}
"""


def test_right_text_passes():
    check_metal([])
    check_metal([RIGHT, RIGHT, RIGHT.replace("1024", "32")])


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("(const device uint4*)", "(const threadgroup uint4*)", "address space"),
        ("(const device uint4*)", "(const uint4*)", "address space"),
        ("(threadgroup uint2*)", "(device uint2*)", "address space"),
        ("thread f32& x", "f32& x", "must name its address space"),
        ("clear(y)", "clear(s0[0])", "no matching function"),
        ("device f32* b1", "thread f32* b1", "device or constant"),
        ("b1[t] = y", "b0[t] = y", "read-only"),
        ("b1[t] = y", "a.n = 1", "read-only|cannot assign"),
        ("using namespace metal;", "", "undeclared"),
        ("precise::divide", "erf", "undeclared"),
        ("fma(s0[t], 2.0f, 1.0f)", "floor(t)", "ambiguous"),
        ("simd_shuffle_xor(v.y", "simd_shuffle_xor(a.n", "ambiguous"),
        ("simd_shuffle(popcount(peers)", "simd_shuffle(t < 3", "deleted"),
        ("popcount(peers)", "popcount(y)", "ambiguous"),
        ("simd_vote::vote_t(simd_ballot(t < 3))", "simd_ballot(t < 3)", "cannot convert"),
        ("(threadgroup atomic_uint*)", "(device atomic_uint*)", "address space"),
        ("(threadgroup atomic_uint*)", "", "no matching function"),
        ("(device atomic_int*)", "(atomic_int*)", "must name its address space"),
        ("(device atomic_int*)", "(const device atomic_int*)", "no matching function"),
        ("atomic_int", "atomic<int>", "error"),
        ("-1, memory_order_relaxed", "-1, memory_order_seq_cst", "undeclared"),
        ("widen(ushort", "widen(uint", "one size"),
        ("buffer(1)", "buffer(0)", "unique"),
        ("buffer(30)", "buffer(31)", "under 31"),
        (" [[buffer(1)]]", "", "needs the attribute buffer"),
        ("buffer(1)", "bufer(1)", "needs the attribute buffer"),
        ("thread_position_in_threadgroup", "thread_position_in_block", "of a position"),
        ("uint t [[", "int t [[", "cannot be of type int"),
        ("max_total_threads", "max_threads", "misplaced|expected the definition"),
        ("f32 y =", "[[buffer(2)]] f32 y =", "misplaced"),
        ("inline void", "[[max_total_threads_per_threadgroup(1)]] inline void", "misplaced"),
        ("(1024)", "(1025)", "too many threads"),
        ("8187", "8189", "too much threadgroup memory"),
        ("1022", "1023", "too many bytes of constants"),
        ("f32 y", "double y", "`double`"),
        ("typedef ulong", "typedef unsigned long long", "`long long`"),
        ("1ul", "1ull", "`1ull`"),
        ("clear(y);", "u32 vertex;", "`vertex`"),
        ("clear(y);", "u32 float16;", "`float16`"),
        ("clear(y);", "u32 half = 1;", "error"),
        ("widen", "clamp", "a name in Metal's library"),
    ],
)
def test_a_mistake_is_refused(right, wrong, message):
    assert right in RIGHT
    with pytest.raises(AssertionError, match=message) as caught:
        check_metal([RIGHT, RIGHT.replace(right, wrong), RIGHT + "\n"])
    assert "source_1" in str(caught.value)
    assert "source_0" not in str(caught.value)
