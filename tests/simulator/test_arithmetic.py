"""Floats, halves, shuffles and the matrix instructions give what a GPU gives."""

import ml_dtypes
import numpy as np
import pytest

from gpudsl.interpreters.simulator import Fault
from tests.simulator.kernels import kernel, run

FLOATS = "const IN_GLOBAL float* f = (const IN_GLOBAL float*)x;"
FLOATS += " IN_GLOBAL float* g = (IN_GLOBAL float*)y;"
HALVES = {
    "cuda": """
__device__ float from_half(u16 x) {
  float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}
__device__ u16 to_half(float x) {
  u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
""",
    "metal": """
inline float from_half(u16 x) { return float(as_type<half>(x)); }
inline u16 to_half(float x) { return as_type<u16>(half(x)); }
""",
}
ALL_HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def assert_same_floats(got, expected):
    np.testing.assert_array_equal(got, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


def test_only_fma_is_fused(host, language):
    both = kernel(language, f"{FLOATS} g[0] = f[0] * f[0] + f[1]; g[1] = fma(f[0], f[0], f[1]);")
    got = run(both, np.float32([1 + 2**-12, -1 - 2**-11]), 2, blocks=1, threads=1)
    assert got.view(np.float32).tolist() == [0, 2**-24]


def test_metal_flushes_subnormals_and_has_no_double_literals(host, language):
    body = f"{FLOATS} g[0] = f[0] * 0.5f; g[1] = f[1] * 1024.0f; g[2] = f[1]; y[3] = sizeof(1.0);"
    got = run(kernel(language, body), np.float32([2**-126, 2**-130]), 4, blocks=1, threads=1)
    expected = {"cuda": [2**-127, 2**-120, 2**-130], "metal": [0, 0, 2**-130]}
    assert got[:3].view(np.float32).tolist() == expected[language]
    assert got[3] == {"cuda": 8, "metal": 4}[language]
    assert (np.float32(2**-126) * np.float32(0.5)).view(np.uint32) == 1 << 22  # The host's own.


def test_cuda_orders_zeros_and_passes_over_nan(host):
    body = (
        f"{FLOATS} float p = f[t / 4], q = f[t % 4]; g[t] = fminf(p, q); g[16 + t] = fmaxf(p, q);"
    )
    ascending = np.float32([-0.0, 0.0, 1.0, np.nan])
    got = run(kernel("cuda", body), ascending, 32, blocks=1, threads=16).view(np.float32)
    ranks = np.array([0, 1, 2, -1])
    least, most = np.minimum.outer(ranks % 4, ranks % 4), np.maximum.outer(ranks, ranks)
    assert_same_floats(got, ascending[np.ravel([least, most])])


def test_every_half_widens(host, language):
    widen = kernel(language, f"{FLOATS} g[b * 64 + t] = from_half(b * 64 + t);", HALVES[language])
    got = run(widen, np.uint32([0]), 1 << 16, blocks=1024).view(np.float32)
    assert_same_floats(got, ALL_HALVES.astype(np.float32))


def test_floats_round_to_the_nearest_half_or_the_even_one(host, language):
    exact = ALL_HALVES[:0x7C00].astype(np.float32)
    ties = (exact + np.append(exact[1:], np.float32(65536))) / 2
    x = [exact, ties, *(np.nextafter(ties, np.float32(to)) for to in (0, np.inf))]
    x = np.concatenate([*x, np.float32([np.inf, np.nan, 1e38, 1e-40] * 16)])
    x = np.concatenate([x, -x])
    narrow = kernel(language, f"{FLOATS} y[b * 64 + t] = to_half(f[b * 64 + t]);", HALVES[language])
    got = run(narrow, x, x.size, blocks=x.size // 64).astype(np.uint16).view(np.float16)
    with np.errstate(over="ignore"):
        assert_same_floats(got, x.astype(np.float16))


def test_a_block_reduces_with_shuffles_and_shared_memory(host, language):
    body = """
    SHARED u32 parts[2];
    u32 sum = 0;
    for (u32 i = t; i < a.n; i += 64) sum += x[b * a.n + i];
    for (u32 lanes = 16; lanes; lanes /= 2) sum += SHUFFLE(sum, lanes);
    if (t % 32 == 0) parts[t / 32] = sum;
    BARRIER;
    if (t == 0) y[b] = parts[0] + parts[1];"""
    x = np.random.default_rng(0).integers(1 << 20, size=(300, 1001), dtype=np.uint32)
    np.testing.assert_array_equal(run(kernel(language, body), x, 300, 1001, 300), x.sum(axis=1))


def test_a_shuffle_must_name_its_whole_warp():
    half = kernel("cuda", "y[t] = __shfl_down_sync(0xffffu, t, 1);")
    with pytest.raises(Fault, match="mask"):
        run(half, np.uint32([0]), 32, blocks=1, threads=32)


# `x` has A by rows and then B by columns, two elements to a word. Two steps of 16 make k = 32.
MMA = """
u32 g = t / 4, q = t % 4;
float d0 = 0, d1 = 0, d2 = 0, d3 = 0;
for (u32 k = 0; k < 16; k += 8) {
  const u32 *left = x + g * 16 + k + q, *right = x + 256 + g * 16 + k + q;
  if (t >= a.n)
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.TYPE.TYPE.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)
        : "r"(left[0]), "r"(left[128]), "r"(left[4]), "r"(left[132]), "r"(right[0]), "r"(right[4]));
}
float* out = (float*)y + g * 8 + q * 2;
out[0] = d0, out[1] = d1, out[64] = d2, out[65] = d3;"""


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_mma_multiplies(host, name, dtype):
    random = np.random.default_rng(0)
    a, b = random.integers(-99, 99, (16, 32)) / 8, random.integers(-99, 99, (32, 8)) / 8
    x = np.concatenate([a.ravel(), b.T.ravel()]).astype(dtype)
    mma = kernel("cuda", MMA.replace("TYPE", name))
    got = run(mma, x, 128, blocks=1, threads=32).view(np.float32)
    np.testing.assert_array_equal(got.reshape(16, 8), a @ b)
    with pytest.raises(Fault, match=r"divergent warp.*mma\.sync.*thread 0 exited"):
        run(mma, x, 128, n=1, blocks=1, threads=32)
    with pytest.raises(Fault, match="fewer than 32"):
        run(mma, x, 128, blocks=1, threads=16)


# Each of two simdgroups multiplies 8 rows of a 16 by 16 A by B, which is stored transposed.
SIMDGROUPS = f"""{FLOATS}
SHARED float s[384];
for (u32 i = t; i < 384; i += 64) s[i] = f[i];
if (a.n != 1) BARRIER;
simdgroup_float8x8 left, right, sum = make_filled_simdgroup_matrix<float, 8, 8>(1.0f);
for (u32 k = 0; k < 16; k += 8) {{
  simdgroup_load(left, s + (a.n == 2 ? t : t / 32 * 128), 16, ulong2(k, 0));
  simdgroup_load(right, s + 256 + k, a.n == 3 ? 17 : 16, ulong2(0, 0), true);
  if (a.n != 4 || t % 2) simdgroup_multiply_accumulate(sum, left, right, sum);
}}
simdgroup_store(sum, g + (a.n == 5 ? 0 : t / 32 * 64), 8);"""


def test_simdgroup_matrices_multiply(host):
    random = np.random.default_rng(0)
    a, b = random.integers(-99, 99, (16, 16)) / 8, random.integers(-99, 99, (16, 8)) / 8
    x = np.concatenate([a.ravel(), b.T.ravel()]).astype(np.float32)
    product = kernel("metal", SIMDGROUPS)
    got = run(product, x, 128, blocks=1).view(np.float32)
    np.testing.assert_array_equal(got.reshape(16, 8), a @ b + 1)
    bugs = ["race|uninitialised", "other arguments", "out-of-bounds", "divergent warp", "race"]
    for bug, message in enumerate(bugs, 1):
        with pytest.raises(Fault, match=message):
            run(product, x, 128, n=bug, blocks=1)
