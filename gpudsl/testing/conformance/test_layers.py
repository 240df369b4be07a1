"""Convolutions of each rank, their transpose and `resize`, against plain NumPy.

Convolutions are of small whole numbers, so every order of summing gives the same bits.
"""

import itertools
import math
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import InvalidArgument, InvalidShape, nn
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject, value

INF = np.inf
cpu = Subject("cpu")


def whole(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def reached(element, stride, dilation, counts):
    """The positions that one element of a filter meets, in so many steps along each axis."""
    steps = zip(element, stride, dilation, counts, strict=True)
    return (..., *(slice(k * by, k * by + (n - 1) * step + 1, step) for k, step, by, n in steps))


def convolved(x, w, bias, stride, padding, dilation, groups):
    x = np.pad(x, [(0, 0), (0, 0), *padding])
    steps = zip(x.shape[2:], w.shape[2:], stride, dilation, strict=True)
    counts = [len(range(0, n - (k - 1) * by, step)) for n, k, step, by in steps]
    result = np.zeros((len(x), len(w), *counts), x.dtype)
    for o, c, *element in np.ndindex(w.shape):
        channel = o // (len(w) // groups) * w.shape[1] + c
        result[:, o] += (
            w[o, c, *element] * x[:, channel][reached(element, stride, dilation, counts)]
        )
    return result + bias.reshape(-1, *[1] * len(counts))


def scattered(x, w, bias, stride, padding, output_padding, dilation, groups):
    steps = zip(x.shape[2:], w.shape[2:], stride, dilation, output_padding, strict=True)
    full = [(n - 1) * step + (k - 1) * by + 1 + added for n, k, step, by, added in steps]
    result = np.zeros((len(x), w.shape[1] * groups, *full), x.dtype)
    for c, o, *element in np.ndindex(w.shape):
        plane = result[:, c // (len(w) // groups) * w.shape[1] + o]
        plane[reached(element, stride, dilation, x.shape[2:])] += w[c, o, *element] * x[:, c]
    kept = (slice(a, max(n - b, 0)) for n, (a, b) in zip(full, padding, strict=True))
    return result[(..., *kept)] + bias[:, None, None]


def resized(x, size, mode, align_corners=False, factors=None):
    for axis, new in enumerate(size, x.ndim - len(size)):
        old = x.shape[axis]
        step = 1 / Fraction(factors[axis - x.ndim]) if factors else Fraction(old, new)
        if mode == "nearest":
            x = x.take([math.floor(k * step) for k in range(new)], axis)
            continue
        at = (np.arange(new) + 0.5) * float(step) - 0.5
        at = np.linspace(0, old - 1, new) if align_corners else at
        x = np.apply_along_axis(lambda y, at=at: np.interp(at, np.arange(len(y)), y), axis, x)
    return x


def random_convolution(seed, rank, transposed=False):
    """Operands and options. Some groups have few filters, and some many."""
    random = np.random.default_rng(seed)

    def each(low, high, *more):
        return random.integers(low, high, (rank, *more)).tolist()

    groups, channels, filters = random.integers(1, (3, 6, 9)).tolist()
    options = {"stride": each(1, 5), "padding": each(0, 4, 2), "dilation": each(1, 4)}
    window = each(1, 6 if transposed else 4)
    x = whole(2, groups * channels, *(each(3, 7) if transposed else each(7, 10)))
    w = whole(groups * filters, channels, *window)
    if transposed:
        w = whole(groups * channels, filters, *window)
        limits = np.maximum(options["stride"], options["dilation"])
        options["output_padding"] = random.integers(limits).tolist()
    return (x, w, whole(groups * filters)), {**options, "groups": groups}


KINDS = [
    (nn.conv1d, convolved, 1),
    (nn.conv2d, convolved, 2),
    (nn.conv3d, convolved, 3),
    (nn.conv_transpose2d, scattered, 2),
]


def assert_convolutions(run, seeds):
    layers, operands, expected = [], [], []
    for seed, (f, reference, rank) in itertools.product(seeds, KINDS):
        xs, options = random_convolution(seed, rank, reference is scattered)
        if (result := reference(*xs, **options)).size:
            layers.append(partial(f, **options))
            operands.append(xs)
            expected.append(result)
    got = run(lambda operands: [f(*xs) for f, xs in zip(layers, operands, strict=True)], operands)
    for a, b in zip(got, expected, strict=True):
        assert_same(a, b)


def test_convolutions_of_each_kind(subject):
    assert_convolutions(subject, [0])


def test_many_forms_of_convolution():
    assert_convolutions(cpu, range(70))
    assert_convolutions(Subject("llvm"), range(1, 4))


def test_the_usual_transposed_convolutions(subject):
    x, bias, windows = whole(2, 6, 5, 19), whole(3), [(2, 0, 0), (4, 1, 0), (3, 1, 1), (3, 1, 0)]
    filters = [whole(6, 3, size, size) for size, _, _ in windows]

    def f(x, filters, bias):
        return [
            nn.conv_transpose2d(x, w, bias, stride=2, padding=cut, output_padding=added)
            for w, (_, cut, added) in zip(filters, windows, strict=True)
        ]

    for got, w, (_, cut, added) in zip(subject(f, x, filters, bias), filters, windows, strict=True):
        assert_same(got, scattered(x, w, bias, (2, 2), [(cut, cut)] * 2, (added,) * 2, (1, 1), 1))


def test_a_transposed_convolution_multiplies_no_zeros_between_its_inputs():
    specs = gd.Spec((1, 8, 50, 50), gd.float32), gd.Spec((8, 6, 4, 4), gd.float32)
    plan = value(gd.explain(lambda x, w: nn.conv_transpose2d(x, w, stride=2), *specs, on="llvm"))
    assert plan.flops == 2 * (8 * 6 * 4 * 4) * 51 * 51


def test_how_far_an_infinity_spreads_in_a_transposed_convolution(subject):
    x, filters = np.float32([[[0, 0, INF, 0]]]), [np.ones((1, 1, 1, k), np.float32) for k in (4, 3)]
    got = subject(lambda x, ws: [nn.conv_transpose2d(x, w, stride=2) for w in ws], x, filters)
    assert_same(got[0], np.float32([[[0, 0, 0, 0, INF, INF, INF, INF, 0, 0]]]))
    assert_same(got[1], np.float32([[[0, 0, 0, 0, INF, INF, INF, 0, 0]]]))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, gd.bfloat16])
def test_convolutions_keep_their_dtype_and_leading_axes(dtype):
    x, w, none = whole(2, 3, 2, 2, 4, dtype=dtype), whole(2, 2, 2, 2, dtype=dtype), np.zeros(2)
    flat, wide = x.reshape(6, 2, 2, 4).astype(float), w.astype(float)
    got = cpu(lambda x, w: (nn.conv2d(x, w), nn.conv_transpose2d(x, w, stride=2)), x, w)
    expected = (
        convolved(flat, wide, none, (1, 1), [(0, 0)] * 2, (1, 1), 1),
        scattered(flat, wide, none, (2, 2), [(0, 0)] * 2, (0, 0), (1, 1), 1),
    )
    for a, b in zip(got, expected, strict=True):
        assert_same(a, b.reshape(2, 3, *b.shape[1:]).astype(dtype))


def test_convolutions_of_nothing(subject):
    x, w, bias = whole(2, 3, 4, 4), whole(3, 3, 2, 2), whole(3)

    def f(x, w, bias):
        return (
            nn.conv_transpose2d(x[:0], w, stride=2, padding=1),
            nn.conv_transpose2d(x[:, :0], w[:0], bias, stride=2, padding=1),
            nn.conv1d(x[..., 0, :0], w[..., 0], bias, padding=1),
        )

    no_images, no_channels, no_elements = subject(f, x, w, bias)
    assert no_images.shape == (0, 3, 6, 6)
    assert_same(no_channels, np.broadcast_to(bias[:, None, None], (2, 3, 6, 6)))
    assert_same(no_elements, np.broadcast_to(bias[:, None], (2, 3, 1)))


def assert_resizes(run, x, sizes):
    ways = [("nearest", False), ("linear", False), ("linear", True)]
    cases = [(size, mode, aligns) for size in sizes for mode, aligns in ways]
    got = run(lambda x: [nn.resize(x, size, None, *way) for size, *way in cases], x)
    for each, case in zip(got, cases, strict=True):
        assert each.dtype == x.dtype
        np.testing.assert_allclose(each, resized(x, *case), 0, 2e-6, err_msg=str(case))


def test_resize(subject):
    assert_resizes(subject, whole(2, 3, 6, 20), [(12, 40), (5, 4, 33)])


def test_many_sizes_of_resize():
    assert_resizes(cpu, whole(1, 2, 6), [(new,) for new in range(1, 44)])
    assert_resizes(cpu, whole(3, 1, 2), [(3, 1, 2), (1, 1, 1), (7, 4, 6), (2, 1, 1)])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_scale_factor_is_not_rounded_to_the_sizes(mode):
    x = whole(1, 2, 5, 7)
    for factors, size in ((1.5, 2.125), (7, 14)), ((0.5, 3), (2, 21)):
        got = cpu(lambda y: y, nn.resize(x, scale_factor=factors, mode=mode))
        np.testing.assert_allclose(got, resized(x, size, mode, factors=factors), 0, 2e-6)
    assert nn.resize(x, scale_factor=2, mode=mode).shape == nn.resize(x, (10, 14)).shape
    assert nn.resize(x, 3, mode=mode).shape == (1, 2, 3, 3)


def test_nearest_keeps_a_factor_that_rounds_to_once_or_twice_the_size():
    """torch gives these too, but in its kernel for small or `channels_last` images."""
    x = np.broadcast_to(np.arange(5, dtype=np.float32)[:, None], (1, 1, 5, 5))
    got = cpu(lambda x: [nn.resize(x, scale_factor=f)[0, 0, :, 0] for f in (1.1, 2.1)], x)
    assert_same(got[0], np.float32([0, 0, 1, 2, 3]))
    assert_same(got[1], np.float32([0, 0, 0, 1, 1, 2, 2, 3, 3, 4]))


def test_the_dtypes_of_resize_and_an_infinity(subject):
    def f(pixels, line):
        return (
            nn.resize(pixels > 9, [3]),
            nn.resize(pixels, [4], mode="linear"),
            nn.resize(line, [9], mode="linear"),
            nn.resize(line, [5], mode="linear", align_corners=True),
        )

    got = subject(f, np.uint8([0, 255]), np.float32([1, INF, 2]))
    assert_same(got[0], np.array([False, False, True]))
    assert_same(got[1], np.float16([0, 63.75, 191.25, 255]))
    assert_same(got[2], np.float32([1, 1, *[INF] * 5, 2, 2]))
    assert_same(got[3], np.float32([1, INF, INF, INF, 2]))


@pytest.mark.parametrize(("mode", "copies"), [("nearest", 0), ("bilinear", 1)])
def test_enlarging_by_a_whole_factor_stores_nothing_larger_than_its_input(mode, copies):
    x = gd.Spec((4, 8, 100, 100), gd.float32)
    plan = value(gd.explain(lambda x: nn.resize(x, None, 2, mode), x, on="llvm"))
    assert plan.peak_bytes < (5.1 + copies) * 4 * math.prod(x.shape)


images, filters = whole(1, 4, 5, 5), whole(4, 3, 3, 3)
transposed = nn.conv_transpose2d
REFUSED = [
    (lambda: nn.conv1d(images, filters), InvalidShape, "(..., C, L) and (O, C // groups, KL)"),
    (lambda: nn.conv1d(images[0, :, :3], filters[0], stride=(1, 1)), InvalidArgument, "one int"),
    (lambda: nn.conv3d(images, filters), InvalidShape, "KD, KH, KW"),
    (lambda: nn.conv3d(images[:, :2][None], filters[:, None]), InvalidShape, "(3, 3, 3) does not"),
    (lambda: transposed(images[:, :3], filters), InvalidShape, "(C, O // groups, KH, KW)"),
    (lambda: transposed(images, filters, groups=3), InvalidShape, "groups=3"),
    (lambda: transposed(images, filters, whole(3), groups=2), InvalidShape, "and not (6,)"),
    (lambda: transposed(images, filters, output_padding=1), InvalidArgument, "below the stride"),
    (lambda: transposed(images, filters, padding="same"), InvalidArgument, "'same'"),
    (lambda: transposed(images, filters, padding=4), InvalidShape, "leave no result"),
    (lambda: transposed(images[..., :0], filters), InvalidShape, "leave no result"),
    (lambda: transposed(images, filters[..., :0]), InvalidArgument, "the window"),
    (lambda: transposed(images, filters, stride=0), InvalidArgument, "stride"),
    (lambda: nn.resize(images), InvalidArgument, "either size or scale_factor"),
    (lambda: nn.resize(images, 2, 2), InvalidArgument, "either size or scale_factor"),
    (lambda: nn.resize(images[0, 0], 2), InvalidShape, "(N, C, *spatial)"),
    (lambda: nn.resize(images, ()), InvalidShape, "does not fit"),
    (lambda: nn.resize(images[..., :0], 2), InvalidShape, "may be empty"),
    (lambda: nn.resize(images, (2, 0)), InvalidArgument, "from 1 up"),
    (lambda: nn.resize(images, 2.5), InvalidArgument, "2.5"),
    (lambda: nn.resize(images, 10**10), InvalidShape, "overflows 64 bits"),
    (lambda: nn.resize(images, [10**15 + 1]), gd.OutOfMemory, "no room"),
    (lambda: nn.resize(images, None, np.nan), InvalidArgument, "nan"),
    (lambda: nn.resize(images, None, gd.asarray(2.0)), InvalidArgument, "numbers above 0"),
    (lambda: nn.resize(images, None, 0.1), InvalidShape, "leaves nothing"),
    (lambda: nn.resize(images, 2, mode="bicubic"), InvalidArgument, "'bicubic'"),
    (lambda: nn.resize(images, 2, mode="trilinear"), InvalidShape, "3 axes, and not 2"),
    (lambda: nn.resize(images, 2, align_corners=True), InvalidArgument, "only for the linear"),
    (lambda: nn.resize(images, 2, None, "linear", "no"), InvalidArgument, "True or False"),
]


@pytest.mark.parametrize(("build", "kind", "words"), REFUSED)
def test_bad_input_fails_on_its_line(build, kind, words):
    with pytest.raises(kind) as caught:
        build()
    assert words in caught.value.message
    assert caught.value.where == f"{__file__}:{build.__code__.co_firstlineno}"
