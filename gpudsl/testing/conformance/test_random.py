"""`gpudsl.random`: the same numbers on every interpreter, and what their distributions are."""

import math

import numpy as np
import pytest
from scipy import stats

import gpudsl as gd
from gpudsl import InvalidArgument, InvalidShape, random
from gpudsl.testing.conformance.definitions import FLOATS, INTEGERS, assert_same
from gpudsl.testing.conformance.subject import Subject

# Counter, key and result of Threefry-2x32 with 20 rounds: the known-answer vectors that
# D. E. Shaw Research publishes with Random123.
KNOWN = [
    (0x0000000000000000, 0x0000000000000000, [0x6B200159, 0x99BA4EFE]),
    (0xFFFFFFFFFFFFFFFF, 0xFFFFFFFFFFFFFFFF, [0x1CB996FC, 0xBB002BE7]),
    (0x243F6A8885A308D3, 0x13198A2E03707344, [0xC4923A9C, 0x483DF7A0]),
]
KEY = random.key(2024)
COUNT = 100_000
UNLIKELY = 1e-3  # The seeds are fixed, so a test that passes once always does.
cpu, llvm = Subject("cpu"), Subject("llvm")


def drawn(tree):
    return llvm(lambda: tree)


def test_the_published_vectors(subject):
    counters, seeds, expected = (np.array(each, np.uint64) for each in zip(*KNOWN, strict=True))
    got = subject(lambda seed, data: random.fold_in(random.key(seed), data), seeds, counters)
    assert_same(got, expected.astype(np.uint32))


def test_every_interpreter_draws_the_same(subject):
    def draw(seed, low, high):
        first, second = random.split(random.key(seed))
        return {
            "bits": random.bits(first, (3, 43), gd.uint64),
            "uniform": random.uniform(second, 1000, minval=low, maxval=high),
            "fixed range": random.uniform(second, 1000, minval=-0.3, maxval=1.9),
            "half": random.uniform(second, 1000, gd.bfloat16, 1, 1.1),
            "integers": random.integers(first, 129, -(2**62), 2**63 - 5),
            "normal": random.normal(second, 1000),
        }

    arguments = np.int32(-7), 0.1, 7.7
    got, expected = subject(draw, *arguments), cpu(draw, *arguments)
    np.testing.assert_allclose(got.pop("normal"), expected.pop("normal"), rtol=2e-6)
    for name in expected:
        assert_same(got[name], expected[name], name)


def test_elements_past_two_to_the_32():
    positions = np.arange(2**32 - 2, 2**32 + 2)
    got = drawn(random.bits(KEY, (2, 2**33), gd.uint64)[0, positions[0] : positions[-1] + 1])
    words = cpu(lambda: random.fold_in(KEY, positions)).astype(np.uint64)
    assert_same(got, words[:, 0] << np.uint64(32) | words[:, 1])


def test_keys():
    got = cpu(lambda: [random.key(seed) for seed in (2**32 + 5, -1, 2**64 - 1, np.int8(-1))])
    assert_same(np.array(got), np.uint32([[1, 5], *[[2**32 - 1] * 2] * 3]))
    keys = random.split(KEY, 3)
    together, alone = cpu(lambda: (random.uniform(keys, 4), [random.uniform(k, 4) for k in keys]))
    assert_same(together, np.array(alone))
    assert len(np.unique(together)) == 12
    assert (random.split(keys, 0).shape, random.normal(keys, (0, 2)).shape) == (
        (3, 0, 2),
        (3, 0, 2),
    )


def test_a_loop_folds_in_its_counter():
    def step(i, total):
        return total ^ random.bits(random.fold_in(KEY, i), 5)

    looped = drawn(gd.fori_loop(0, 4, step, np.zeros(5, np.uint32)))
    assert_same(looped, np.bitwise_xor.reduce(drawn(random.bits(random.split(KEY, 4), 5))))


def test_bits_are_fair_and_streams_are_unrelated():
    dtypes = gd.uint8, gd.uint16, gd.uint32, gd.uint64
    for each in drawn([random.bits(KEY, COUNT, dtype) for dtype in dtypes]):
        ones = np.unpackbits(each.view(np.uint8)).reshape(COUNT, -1).sum(0)
        assert abs(ones - COUNT / 2).max() < 4 * math.sqrt(COUNT) / 2
    keys = gd.concat([random.key(np.arange(4)), random.split(KEY, 4)])
    rows = drawn(random.uniform(keys, COUNT))
    correlations = np.corrcoef([*rows[:, 1:], *rows[:, :-1]]) - np.eye(16)
    assert abs(correlations).max() < 4 / math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_follow_their_distributions(dtype):
    largest = gd.finfo(dtype).max
    after_one = 1 + 2 * gd.finfo(dtype).eps
    ranges = [(0, 1), (-3, 5), (-largest, largest), (1, after_one), (2, 2)]
    *uniforms, normal = cpu(
        lambda: [
            *(random.uniform(KEY, COUNT, dtype, *each) for each in ranges),
            random.normal(KEY, COUNT, dtype),
        ]
    )
    assert {each.dtype for each in (*uniforms, normal)} == {np.dtype(dtype)}
    *wide, narrow, point = (each.astype(float) for each in uniforms)
    for got, (low, high) in zip(wide, ranges, strict=False):
        assert low <= got.min() < got.max() < high
        counts, _ = np.histogram((got / 2 - low / 2) / (high / 2 - low / 2), 4, (0, 1))
        assert stats.chisquare(counts).pvalue > UNLIKELY
    assert (set(narrow), set(point)) == ({1, (1 + after_one) / 2}, {2})
    assert stats.binomtest(int((narrow == 1).sum()), COUNT).pvalue > UNLIKELY
    assert stats.kstest(normal.astype(float), "norm").pvalue > UNLIKELY
    if dtype is gd.float64:
        assert stats.kstest(wide[0], "uniform").pvalue > UNLIKELY
        assert (wide[0] * 2**52 % 1).any()


def test_the_tails_of_normal():
    got = drawn(random.normal(KEY, 4_000_000))
    for beyond in (got > 4, got < -4):
        assert stats.binomtest(int(beyond.sum()), len(got), stats.norm.sf(4)).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_scale_their_bits_exactly_and_without_bias(dtype):
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    two_thirds = least + (most - least) // 3 * 2  # Taking a remainder would double half of these.
    ranges = [(least, most + 1), (least, two_thirds), (3, 10), (most, most + 1)]
    *draws, bits = cpu(
        lambda: [
            *(random.integers(KEY, 20_000, *each, dtype) for each in ranges),
            random.bits(KEY, 500, gd.uint64),
        ]
    )
    for got, (low, high) in zip(draws, ranges, strict=True):
        span, offsets = high - low, got.astype(object) - low
        assert got.dtype == dtype
        assert 0 <= offsets.min() <= offsets.max() < span
        assert set(offsets[:500] - (bits.astype(object) * span >> 64)) <= {0, int(span > 2**32)}
        if span > 1:
            for classes in (offsets % 2, offsets < (span + 1) // 2):
                share = (span + 1) // 2 / span
                hits = int(sum(classes == (classes.dtype == bool)))
                assert stats.binomtest(hits, len(got), share).pvalue > UNLIKELY


def test_bounds_may_be_tensors():
    def draw(low, high, dtype=gd.int64):
        return cpu(lambda: random.integers(KEY, (400, 2), low, high, dtype))

    for low, high in [(-5, 5), (0, 2**32), (-(2**40), 2**50)]:
        assert_same(draw(gd.asarray(low), gd.asarray(high)), draw(low, high))
    assert [set(each) for each in draw([0, 10], np.int8([2, 12])).T] == [{0, 1}, {10, 11}]
    clipped = draw(gd.asarray([-9, 254]), gd.asarray([2, 999]), gd.uint8)
    assert [set(each) for each in clipped.T] == [{0, 1}, {254, 255}]
    empty = draw(gd.asarray([5, 0]), gd.asarray(np.uint8([3, 0])))
    assert [set(each) for each in empty.T] == [{5}, {0}]
    backwards = cpu(lambda: random.uniform(KEY, 50, minval=gd.asarray(2.0), maxval=1))
    assert set(backwards) == {2}


def test_a_draw_is_one_kernel_with_no_buffer():
    def estimate(key):
        return random.uniform(key, (64, 1000)).sum(1)

    plan = gd.explain(estimate, gd.Spec(2, gd.uint32), on="llvm").unwrap()
    assert (len(plan.kernels), plan.peak_bytes) == (1, 8 + 64 * 4)


REFUSED = [
    (lambda: random.key(1.5), InvalidArgument, "float64"),
    (lambda: random.key(True), InvalidArgument, "bool"),
    (lambda: random.key(2**64), InvalidArgument, "64 bits"),
    (lambda: random.uniform(42, 3), InvalidArgument, "uniform: a key is uint32"),
    (lambda: random.bits(KEY[:1]), InvalidShape, "uint32[1]"),
    (lambda: random.split(KEY, -1), InvalidShape, "negative"),
    (lambda: random.fold_in(random.split(KEY), [1, 2, 3]), InvalidShape, "(2,) and (3,)"),
    (lambda: random.bits(KEY, 3, gd.int32), InvalidArgument, "not int32"),
    (lambda: random.bits(KEY, (2**40, 2**40)), InvalidShape, "overflows"),
    (lambda: random.normal(KEY, 3, gd.int32), InvalidArgument, "not int32"),
    (lambda: random.uniform(KEY, 3, minval=2, maxval=1), InvalidArgument, "2 to 1"),
    (
        lambda: random.uniform(KEY, 3, gd.float16, 0, 1e6),
        InvalidArgument,
        "finite range of float16",
    ),
    (lambda: random.uniform(KEY, 3, maxval=[1, 2]), InvalidShape, "(2,)"),
    (lambda: random.integers(KEY, 3, 5, 5), InvalidArgument, "5 up to 5"),
    (lambda: random.integers(KEY, 2, [0, 5], [5, 5]), InvalidArgument, "[0, 5] up to [5, 5]"),
    (lambda: random.integers(KEY, 3, 0, 257, gd.uint8), InvalidArgument, "257"),
    (lambda: random.integers(KEY, 3, np.int8(-1), 5, gd.uint8), InvalidArgument, "-1 up to 5"),
    (lambda: random.bernoulli(KEY, 1.5), InvalidArgument, "from 0 to 1"),
    (lambda: random.bernoulli(KEY, [0.5, np.nan]), InvalidArgument, "from 0 to 1"),
    (lambda: random.bernoulli(KEY, [0.5, 0.5], 3), InvalidShape, "bernoulli: p"),
    (lambda: random.categorical(KEY, [-np.inf, -np.inf]), InvalidArgument, "above -inf"),
    (lambda: random.categorical(KEY, [[0, 1], [0, np.nan]], 0), InvalidArgument, "no NaN"),
    (lambda: random.categorical(KEY, np.ones((2, 0))), InvalidShape, "no categories"),
    (lambda: random.categorical(KEY, np.ones((2, 4)), shape=3), InvalidShape, "(2,) and (3,)"),
    (lambda: random.categorical(KEY, 1.0), InvalidShape, "rank 0"),
    (lambda: random.categorical(7, [1.0]), InvalidArgument, "categorical: a key"),
    (lambda: random.choice(KEY, 0), InvalidArgument, "not 0"),
    (lambda: random.choice(KEY, [1, 2]), InvalidArgument, "n must be an integer"),
    (lambda: random.choice(KEY, 3, p=[1, 2]), InvalidShape, "(2,), and not (3,)"),
    (lambda: random.choice(KEY, 2, p=[0, 0]), InvalidArgument, "one must be positive"),
    (lambda: random.choice(KEY, 2, p=[2, -1]), InvalidArgument, "not negative"),
    (lambda: random.permutation(KEY, -1), InvalidShape, "negative"),
    (lambda: random.permutation(KEY, 2.5), InvalidShape, "not 2.5"),
    (lambda: random.permutation(KEY, [1, 2], 1), InvalidShape, "axis 1"),
    (lambda: random.integers(KEY, 3, 0, 2.5), InvalidArgument, "float64"),
]


@pytest.mark.parametrize(("build", "kind", "words"), REFUSED)
def test_bad_input_fails_on_its_line(build, kind, words):
    with pytest.raises(kind) as caught:
        build()
    assert words in caught.value.message
    assert caught.value.where == f"{__file__}:{build.__code__.co_firstlineno}"
