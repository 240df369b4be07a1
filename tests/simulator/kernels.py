"""Writes small kernels once for both languages, and launches them.

Each has an input `x`, an output `y`, an integer `a.n`, its thread `t` and its block `b`.
"""

import struct

import numpy as np

from gpudsl.interpreters.simulator import allocate, build

_WORDS = {
    "cuda": {
        "SHARED": "__shared__",
        "IN_SHARED": "",
        "IN_GLOBAL": "",
        "BARRIER": "__syncthreads()",
        "SHUFFLE(": "__shfl_xor_sync(0xffffffffu, ",
        "UINT4": "make_uint4",
        "WARP_BARRIER": "__syncwarp()",
        "BALLOT(": "__ballot_sync(0xffffffffu, ",
        "ADD_SHARED(": "atomicAdd(",
        "ADD_GLOBAL(": "atomicAdd(",
        "RELAXED": "",
        "FUNCTION": "__device__",
    },
    "metal": {
        "SHARED": "threadgroup",
        "IN_SHARED": "threadgroup",
        "IN_GLOBAL": "device",
        "BARRIER": "threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device)",
        "SHUFFLE(": "simd_shuffle_xor(",
        "UINT4": "uint4",
        "WARP_BARRIER": "simdgroup_barrier(mem_flags::mem_threadgroup)",
        "BALLOT(": "(simd_vote::vote_t)simd_ballot(",
        "ADD_SHARED(": "atomic_fetch_add_explicit((threadgroup atomic<u32>*)",
        "ADD_GLOBAL(": "atomic_fetch_add_explicit((device atomic<u32>*)",
        "RELAXED": ", memory_order_relaxed",
        "FUNCTION": "",
    },
}
_OPENINGS = {"cuda": "", "metal": "#include <metal_stdlib>\nusing namespace metal;\n"}
_TYPES = "typedef unsigned u32; typedef unsigned short u16; struct A { u32 n; };\n"
_HEADS = {
    "cuda": 'extern "C" __global__ void __launch_bounds__(64) NAME('
    "const u32* __restrict__ x, u32* y, const A a) { u32 t = threadIdx.x, b = blockIdx.x;",
    "metal": "[[max_total_threads_per_threadgroup(64)]] kernel void NAME("
    "constant A& a [[buffer(2)]], const device u32* x [[buffer(0)]], device u32* y [[buffer(1)]],"
    " uint t [[thread_position_in_threadgroup]], uint b [[threadgroup_position_in_grid]]) {",
}


def source(language, bodies, prelude=""):
    text = _OPENINGS[language] + _TYPES + prelude + "\n"
    for name, body in bodies.items():
        text += f"{_HEADS[language].replace('NAME', name)}\n{body}\n}}\n"
    for word in sorted(_WORDS[language], key=len, reverse=True):
        text = text.replace(word, _WORDS[language][word])
    return text


def kernel(language, body, prelude=""):
    return build(source(language, {"k": body}, prelude), language).kernels["k"]


def buffer(values):
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    memory = allocate(data.size)
    memory[:] = data
    return memory


def run(kernel, x, size, n=0, blocks=2, threads=64):
    """The `size` words of `y`, which start as zeros."""
    y = buffer(np.zeros(size, np.uint32))
    kernel.launch(blocks, threads, [buffer(x), y, struct.pack("I", n)])
    return y.view(np.uint32)
