"""`llvm`'s divisions and sines: exact on both sides of each slow path, and compact."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject, value
from tests.machines import VARIANTS

every_variant = pytest.mark.parametrize("on", ["llvm", *VARIANTS.values()], ids=["llvm", *VARIANTS])


def check(on, f, *xs):
    for got, expected in zip(Subject(on)(f, *xs), Subject("cpu")(f, *xs), strict=True):
        assert_same(got, expected)


def source(f, *specs, arch="x86-64-v3"):
    (kernel,) = value(gd.explain(f, *specs, on="llvm", arch=arch)).kernels
    return kernel.source


@every_variant
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_quotients_of_each_size_at_and_beside_multiples(on, dtype):
    random, info, n = np.random.default_rng(0), np.finfo(dtype), 1024
    special = dtype([0, info.smallest_subnormal, info.tiny, 0.1, 1, 3, info.max, np.inf, np.nan])
    special = np.concat([special, -special])
    # Each fills whole vectors, so that no other lane sends it down the slow path.
    pairs = [[x.repeat(64) for x in np.meshgrid(special, special)]]
    with np.errstate(all="ignore"):
        for bits in range(-3, info.nmant + 4):
            lowest, highest = info.minexp - info.nmant, info.maxexp - max(bits, 0)
            for exponents in (0, random.integers(lowest, highest, n), highest - 1):
                b = np.ldexp(random.uniform(0.5, 1, n).astype(dtype), exponents)
                quotients = random.uniform(0.5, 1, n) * 2.0**bits
                quotients[::2] = np.round(2 * quotients[::2]) / 2
                a = (quotients * b).astype(dtype)
                a = np.nextafter(a, a * random.choice(dtype([0, 1, 2]), n))
                pairs.append([x * random.choice(dtype([-1, 1]), n) for x in (a, b)])
    a, b = map(np.concat, zip(*pairs, strict=True))
    check(on, lambda a, b: [a // b, a % b, a[5:] % 0.1, a[7:] // -3.0, 7.0 % b[9:]], a, b)


@every_variant
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_64_bit_quotients_by_a_scalar(on, dtype):
    random = np.random.default_rng(0)

    def numbers(*shape):
        bits = random.integers(0, 2**64, shape, np.uint64).view(dtype)
        return bits >> random.integers(0, 64, shape).astype(dtype)

    edges = np.uint64([0, 1, 2, 3, 2**32 - 1, 2**32, 2**63 - 1, 2**63]).view(dtype)
    edges = np.concat([edges, -edges])
    b = np.concat([edges, numbers(300)])[:, None]
    with np.errstate(all="ignore"):
        multiples = numbers(len(b), 100) // b * b
    a = np.hstack([np.tile(edges, (len(b), 1)), multiples, multiples - 1, numbers(len(b), 45)])
    check(on, lambda a, b: [a // b, a % b, a[0] // 10, a[0] % 1_000_000_007], a, b)


@pytest.mark.parametrize("arch", ["x86-64", "x86-64-v3", "x86-64-v4", "aarch64"])
@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_only_one_cold_scalar_remainder_calls_the_c_library(arch, dtype):
    text = source(lambda x: x % 1.0 + x // 0.3, gd.Spec(10**6, dtype), arch=arch)
    assert (text.count(" frem "), text.count(" frem <"), text.count(" cold ")) == (1, 0, 1)
    assert "llvm.floor" not in text
    assert ("llvm.fma." in text) == (arch != "x86-64")


def test_a_vector_of_int64_is_not_divided_lane_by_lane():
    assert "div <" not in source(lambda x: x // 7 + x % 1000, gd.Spec(10**6, gd.int64))


@pytest.mark.parametrize("size", [64, 10**6, 10**8])
def test_each_further_sine_adds_only_its_fast_path_once(size):
    def sines(count):
        def f(x):
            for _ in range(count):
                x = gd.sin(x)
            return x

        return source(f, gd.Spec(size, gd.float64))

    four, five = sines(4), sines(5)
    assert (five.count(" cold "), five.count("call void @reduce_huge")) == (1, 5)
    assert five.count("\n") - four.count("\n") < 80


@every_variant
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_shared_tail_gives_each_element_the_bits_that_it_has_anywhere(on, dtype):
    def costly(x):
        return gd.sin(gd.cos(x) + x) + gd.tan(x)

    def parts(x):
        rows = [costly(x[:, :n]) for n in (5, 64, 333)]
        return *rows, costly(x[::-1, ::-2]), x.at[:, 3:].set(costly(x[:, 3:]))

    x = (np.random.default_rng(0).standard_normal((70, 401)) * 100).astype(dtype)
    x[::3, ::17] *= 1e20
    y = Subject(on)(costly, x)
    expected = y[:, :5], y[:, :64], y[:, :333], y[::-1, ::-2], np.hstack([x[:, :3], y[:, 3:]])
    for got, wanted in zip(Subject(on)(parts, x), expected, strict=True):
        assert_same(got, wanted)
    looped = Subject(on)(lambda x: gd.fori_loop(0, 2, lambda i, x: x.at[i].set(costly(x[i])), x), x)
    assert_same(looped, np.vstack([y[:2], x[2:]]))
