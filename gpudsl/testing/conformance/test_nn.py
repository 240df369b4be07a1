"""`gpudsl.nn`, against SciPy and plain NumPy in float64."""

import itertools

import numpy as np
import pytest
from scipy import signal, special

import gpudsl as gd
from gpudsl import InvalidArgument, InvalidShape, nn
from gpudsl.testing.conformance.definitions import FLOATS, assert_same
from gpudsl.testing.conformance.subject import Subject, value

INF, NAN, HUGE = np.inf, np.nan, float(np.finfo(np.float32).max)
plain = pytest.mark.parametrize("run", [Subject("cpu"), Subject("llvm")], ids=["cpu", "llvm"])
cpu = Subject("cpu")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def assert_close(got, expected, dtype=np.float32, what=""):
    """Within a few float32 roundings of values near 1, and one rounding to a narrower dtype."""
    assert (got.dtype, got.shape) == (dtype, np.shape(expected)), what
    noise = 16 * gd.finfo(np.float64 if dtype is gd.float64 else np.float32).eps
    rtol = noise + gd.finfo(dtype).eps / 2
    np.testing.assert_allclose(got.astype(float), expected, rtol, noise, err_msg=what)


def layer_norm(x, axis=-1, eps=1e-5):
    x = x.astype(float)
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


def rms_norm(x, axis=-1, eps=1e-5):
    x = x.astype(float)
    return x / np.sqrt((x * x).mean(axis, keepdims=True) + eps)


def attention(q, k, v, added=0, scale=None):
    scores = q.astype(float) @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) + added
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(special.softmax(scores, -1)) @ v


def conv2d(x, weight, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    x = np.pad(x.astype(float), ((0, 0), (0, 0), *padding))
    spans = [(size - 1) * by + 1 for size, by in zip(weight.shape[2:], dilation, strict=True)]
    filters = np.zeros((*weight.shape[:2], *spans))
    filters[..., :: dilation[0], :: dilation[1]] = weight
    parts = [np.split(image, groups) for image in x]
    found = [
        [
            signal.correlate(part[k * groups // len(filters)], each, "valid", "direct")[0]
            for k, each in enumerate(filters)
        ]
        for part in parts
    ]
    return np.array(found)[..., :: stride[0], :: stride[1]]


def pooled(fold, x, window, stride, padding, fill):
    x = np.pad(x.astype(float), ((0, 0), *padding), constant_values=fill)
    starts = [range(0, x.shape[k + 1] - window[k] + 1, stride[k]) for k in range(2)]
    boxes = [[x[:, i : i + window[0], j : j + window[1]] for j in starts[1]] for i in starts[0]]
    return fold(np.array(boxes), axis=(-2, -1)).transpose(2, 0, 1)


DEFINITIONS = {
    "relu": (nn.relu, lambda x: np.maximum(x, 0)),
    "sigmoid": (nn.sigmoid, special.expit),
    "silu": (nn.silu, lambda x: x * special.expit(x)),
    "softplus": (nn.softplus, lambda x: np.logaddexp(x, 0)),
    "gelu": (nn.gelu, lambda x: x * special.ndtr(x)),
    "approximate gelu": (
        lambda x: nn.gelu(x, approximate=True),
        lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    ),
    "softmax": (nn.softmax, lambda x: special.softmax(x, -1)),
    "log_softmax": (nn.log_softmax, lambda x: special.log_softmax(x, -1)),
    "logsumexp": (lambda x: nn.logsumexp(x, -1), lambda x: special.logsumexp(x, -1)),
    "layer_norm": (nn.layer_norm, layer_norm),
    "rms_norm": (nn.rms_norm, rms_norm),
}


@plain
@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_one_tensor_round_once(run, dtype):
    x = (normal(3, 3001) * 3).astype(dtype)
    got = run(lambda x: {name: pair[0](x) for name, pair in DEFINITIONS.items()}, x)
    for name, (_, definition) in DEFINITIONS.items():
        assert_close(got[name], definition(x.astype(float)), dtype, name)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_each_is_one_kernel_with_no_buffer_and_takes_empty_and_integer_tensors(name):
    f, definition = DEFINITIONS[name]
    plan = value(gd.explain(f, gd.Spec((512, 300), gd.float32), on="llvm"))
    outputs = 512 if name == "logsumexp" else 512 * 300
    assert (len(plan.kernels), plan.peak_bytes) == (1, 4 * (512 * 300 + outputs))
    for shape in (0, 3), (3, 0):
        expected = np.full(shape[:1] if name == "logsumexp" else shape, -INF, np.float32)
        assert_same(cpu(f, np.zeros(shape, np.float32)), expected)
    whole = np.int16([[-3, 0, 5]])
    got = cpu(f, whole)
    assert got.dtype == (np.int16 if name == "relu" else np.float32)
    assert_close(got.astype(np.float32), definition(whole.astype(float)))


def test_extremes(subject):
    line = np.float32([-INF, -HUGE, -80, 0, 80, HUGE, INF, NAN])
    rows = np.float32(
        [[-INF] * 3, [-INF, 5, 5], [-HUGE, HUGE, 0], [INF, 1, INF], [NAN, 1, INF], [-HUGE] * 3]
    )

    def f(line, rows):
        each = [nn.sigmoid(line), nn.gelu(line), nn.gelu(line, approximate=True)]
        return each, nn.softmax(rows), nn.log_softmax(rows), nn.logsumexp(rows, 1)

    (sigmoid, *gelus), softmax, log_softmax, logsumexp = subject(f, line, rows)
    np.testing.assert_allclose(sigmoid, special.expit(line.astype(float)), rtol=1e-6)
    for gelu in gelus:
        assert_same(gelu, np.float32([-0.0, -0.0, -0.0, 0, 80, HUGE, INF, NAN]))
    shares = np.array([[0, 0, 0], [0, 0.5, 0.5], [0, 1, 0], [0.5, 0, 0.5], [NAN] * 3, [1 / 3] * 3])
    assert_close(softmax, shares)
    with np.errstate(divide="ignore"):
        logs = np.log(shares)
    logs[2, 2] = -HUGE
    assert_close(log_softmax, logs)
    assert_close(logsumexp, [-INF, 5 + np.log(2), HUGE, INF, NAN, -HUGE])


def test_silu_softplus_and_their_slopes_at_extremes(subject):
    line = np.float32([-INF, -HUGE, -80, -20, 0, 20, 89, HUGE, INF, NAN])

    def f(x):
        return [(g(x), gd.grad(lambda x, g=g: g(x).sum())(x)) for g in (nn.silu, nn.softplus)]

    (silu, silu_slope), (softplus, softplus_slope) = subject(f, line)
    x = line.astype(float)
    finite, share = np.clip(x, -HUGE, HUGE), special.expit(x)
    np.testing.assert_allclose(silu, np.maximum(x, -HUGE) * share, rtol=1e-6)
    np.testing.assert_allclose(silu_slope, share * (1 + finite * special.expit(-x)), rtol=1e-6)
    np.testing.assert_allclose(softplus, np.maximum(x, 0) + np.log1p(np.exp(-abs(x))), rtol=1e-6)
    np.testing.assert_allclose(softplus_slope, share, rtol=1e-6)


def test_rms_norm_and_its_slope_for_huge_tiny_and_zero_rows(subject):
    sizes = np.float32([1, 1e25, HUGE / 8, 0, 1e-20, 1, 1])[:, None]
    x, weight, t = normal(7, 333) * sizes, normal(333), normal(7, 333, seed=1)
    x[5, 3], x[6, 4] = INF, NAN
    got, slope = subject(lambda x, t: gd.jvp(lambda x: nn.rms_norm(x, weight), (x,), (t,)), x, t)
    assert np.isnan(got[5:]).all()
    assert_close(got[:5], rms_norm(x[:5]) * weight)
    y, size = rms_norm(x[:5]), np.sqrt((x[:5].astype(float) ** 2).mean(1, keepdims=True) + 1e-5)
    expected = (t[:5] - y * (t[:5] * y).mean(1, keepdims=True)) * weight
    rows = [0, 1, 3, 4]  # The other's slopes are subnormal.
    assert_close((slope[:5] * size).astype(np.float32)[rows], expected[rows])


def test_layer_norm_of_huge_shifted_and_constant_rows(subject):
    x = normal(7, 333)
    x *= np.float32([1, 1e25, HUGE / 8, 1, 0, 0, 1e-20])[:, None]
    x += np.float32([0, 0, HUGE / 2, 1e6, 1234567.9, HUGE, 0])[:, None]
    weight, bias = normal(333), normal(333, seed=1)
    assert_close(subject(nn.layer_norm, x, weight, bias), layer_norm(x) * weight + bias)


def test_other_axes():
    x = normal(3, 4, 5)
    for axis in (0, (0, 2), None):
        got = cpu(
            lambda x, axis: [
                nn.softmax(x, axis),
                nn.log_softmax(x, axis=axis),
                nn.logsumexp(x, axis, keepdims=True),
                nn.layer_norm(x, axis=axis, eps=0.5),
                nn.rms_norm(x, axis=axis, eps=abs(x[0])),
            ],
            x,
            axis,
        )
        assert_close(got[0], special.softmax(x.astype(float), axis))
        assert_close(got[1], special.log_softmax(x.astype(float), axis))
        assert_close(got[2], special.logsumexp(x.astype(float), axis, keepdims=True))
        assert_close(got[3], layer_norm(x, axis, 0.5))
        assert_close(got[4], rms_norm(x, axis, abs(x[0])))


def rope(x, positions, base=1e4, interleaved=False):
    """Each pair as a complex number, which is multiplied by one of magnitude 1."""
    pairs, result = x.shape[-1] // 2, np.empty(x.shape)
    real, imag = (np.s_[::2], np.s_[1::2]) if interleaved else (np.s_[:pairs], np.s_[pairs:])
    angles = np.multiply.outer(positions, base ** (-np.arange(pairs) / pairs))
    rotated = (x[..., real].astype(float) + 1j * x[..., imag].astype(float)) * np.exp(1j * angles)
    result[..., real], result[..., imag] = rotated.real, rotated.imag
    return result


def test_rope_is_accurate_at_any_position(subject):
    x = normal(2, 3, 5, 12)
    far = np.int32([[[0, 1, -7, 131_071, 9_999_999]], [[4, 3, 2, 1, 2**24 + 1]]])

    def f(x, far):
        halves = nn.rope(x.astype(gd.float16), far[1, 0].astype(gd.uint64))
        return nn.rope(x), nn.rope(x, far, base=5e5), nn.rope(x, far, interleaved=True), halves

    got = subject(f, x, far)
    assert_close(got[0], rope(x, np.arange(5)))
    assert_same(got[0][:, :, 0], x[:, :, 0])
    assert_close(got[1], rope(x, far, 5e5))
    assert_close(got[2], rope(x, far, interleaved=True))
    assert_close(got[3], rope(x.astype(np.float16), far[1, 0]), np.float16)


def test_the_forms_of_rope():
    x = normal(4, 6).astype(float)
    assert_close(cpu(nn.rope, x, 3), rope(x, 3), np.float64)
    for shape in (0, 4), (3, 0):
        assert cpu(nn.rope, normal(*shape)).shape == shape


def test_calls_of_rope_share_their_sines():
    def layers(x, weight, positions):
        for _ in range(4):
            x = nn.rope(x, positions) @ weight
        return x

    specs = gd.Spec((9, 32, 64), gd.float32), gd.Spec((64, 64), gd.float32), gd.Spec(32, gd.int32)
    assert str(value(gd.explain(layers, *specs, on="llvm"))).count(" sin") == 1


def test_labels(subject):
    logits, labels = normal(6, 50) * 3, np.int32([0, 49, 7, 7, 3, 1])
    logits[2, 8:], logits[3, 7], logits[4, :4] = -INF, -INF, [HUGE, 0, 0, HUGE]

    def f(logits, labels):
        hot = nn.one_hot(labels, 50)
        ignoring = nn.cross_entropy(logits, gd.where(labels == 7, -100, labels), ignore_index=-100)
        slope = gd.grad(lambda x: nn.cross_entropy(x, labels).sum())(logits)
        return hot, nn.cross_entropy(logits, labels), nn.cross_entropy(logits, hot), ignoring, slope

    hot, hard, soft, ignoring, slope = subject(f, logits, labels)
    expected = -special.log_softmax(logits.astype(float), 1)[range(6), labels]
    assert_same(hot, np.eye(50, dtype=np.float32)[labels])
    assert_close(hard, expected)
    assert_close(soft, expected)
    assert_close(ignoring, np.where(labels == 7, 0, expected))
    assert_close(slope, special.softmax(logits.astype(float), 1) - hot)
    for bad in (50, -1):
        with pytest.raises(InvalidArgument, match=f"index {bad} is out of range .* length 50"):
            subject(f, logits, np.int32([0, 1, bad, 3, 4, 5]))


def test_the_forms_of_labels():
    logits, labels = normal(2, 3, 4), np.uint8([[0, 1, 2, 1], [2, 2, 0, 1]])
    hot = np.eye(3, dtype=bool)[labels].swapaxes(1, 2)
    assert_same(cpu(lambda y: nn.one_hot(y, 3, dtype=bool, axis=1), labels), hot)
    assert_same(cpu(lambda: nn.one_hot(True, 2, dtype=gd.int8)), np.int8([0, 1]))
    assert cpu(lambda y: nn.one_hot(y, 3), labels[:0]).shape == (0, 4, 3)
    halves = logits.astype(np.float16)
    losses = -special.log_softmax(halves.astype(float), 1)
    for given, weights in (labels, hot), (abs(logits), abs(logits)):
        got = cpu(lambda x, y: nn.cross_entropy(x, y, axis=1), halves, given)
        assert_close(got, (losses * weights).sum(1), np.float16)


def test_masked_causal_attention(subject):
    q, k, v = normal(2, 3, 9, 8), normal(2, 1, 11, 8), normal(2, 1, 11, 5)
    mask = normal(2, 1, 9, 11) > -0.5
    mask[0, 0, 4] = False
    got = subject(lambda *xs: nn.attention(*xs, causal=True), q, k, v, mask)
    assert_close(got, attention(q, k, v, np.where(mask & np.tri(9, 11, dtype=bool), 0, -INF)))
    assert not got[0, :, 4].any()


@plain
def test_the_forms_of_attention(run):
    q, k, v = normal(4, 8), normal(300, 8), normal(2, 300, 5)
    added = np.where(normal(300) > 1, -INF, normal(300, seed=1))
    got = run(lambda q, k, v, s: nn.attention(q, k, v, added, scale=s), q, k, v, 0.1)
    assert_close(got, attention(q, k, v, added, 0.1))
    halves = [each.astype(np.float16) for each in (q * 200, k * 200, v)]  # Scores pass 65504.
    assert_close(run(nn.attention, *halves), attention(*halves), np.float16)
    assert_same(run(nn.attention, q, k[:0], v[:, :0]), np.zeros((2, 4, 5), np.float32))
    assert_close(run(nn.attention, q[:, :0], k[:, :0], v), attention(q * 0, k, v))


def test_convolution_and_pooling(subject):
    x, weight, bias = normal(2, 4, 13, 17), normal(6, 2, 3, 2), normal(6)
    options = {"stride": (2, 1), "padding": ((1, 0), (2, 2)), "dilation": (1, 3), "groups": 2}

    def f(x, weight, bias):
        return (
            nn.conv2d(x, weight, bias, **options),
            nn.max_pool2d(x[0] - 9, 3, 2, 1),
            nn.avg_pool2d(x[0], 2),
        )

    convolved, largest, mean = subject(f, x, weight, bias)
    assert_close(convolved, conv2d(x, weight, **options) + bias[:, None, None])
    assert_close(largest, pooled(np.max, x[0] - 9, (3, 3), (2, 2), [(1, 1)] * 2, -INF))
    assert_close(mean, pooled(np.mean, x[0], (2, 2), (2, 2), [(0, 0)] * 2, 0))


def test_the_forms_of_convolution():
    x = np.random.default_rng(0).integers(-9, 9, (2, 4, 7, 8))
    for stride, dilation, groups, size in itertools.product((1, 2, 3), (1, 2), (1, 4), (1, 2, 3)):
        weight = np.random.default_rng(1).integers(-9, 9, (8, 4 // groups, size, 3))
        steps = {"stride": stride, "dilation": dilation, "groups": groups}
        totals = [
            max((-(-length // stride) - 1) * stride + (each - 1) * dilation + 1 - length, 0)
            for length, each in zip((7, 8), (size, 3), strict=True)
        ]
        same = [(total // 2, total - total // 2) for total in totals]
        paddings = {"valid": [(0, 0)] * 2, 1: [(1, 1)] * 2, (0, 2): [(0, 0), (2, 2)], "same": same}
        for padding, widths in paddings.items():
            got = cpu(lambda y: y, nn.conv2d(x, weight, padding=padding, **steps))
            expected = conv2d(x, weight, (stride,) * 2, widths, (dilation,) * 2, groups)
            assert_same(got, expected.astype(np.int64))
        assert got.shape[2:] == (-(-7 // stride), -(-8 // stride))
    ones = np.ones((1, 63, 7, 7), np.float16)
    assert_same(cpu(nn.conv2d, ones[0], ones, np.float16([-3086])), np.float16([[[1]]]))
    assert cpu(nn.conv2d, ones[:0], ones).shape == (0, 1, 1, 1)


def test_the_forms_of_pooling():
    x, padding = np.random.default_rng(0).integers(-128, -100, (3, 7, 8), np.int8), [(1, 2), (0, 1)]
    arguments = (3, 2), (2, 1), padding
    largest, with_zeros, without, any_true = cpu(
        lambda x: (
            nn.max_pool2d(x, *arguments),
            nn.avg_pool2d(x, *arguments),
            nn.avg_pool2d(x, *arguments, count_include_pad=False),
            nn.max_pool2d(x > -105, *arguments),
        ),
        x,
    )
    assert_same(largest, pooled(np.max, x, *arguments, -INF).astype(np.int8))
    assert_same(any_true, largest > -105)
    assert_close(with_zeros, pooled(np.mean, x, *arguments, 0), np.float16)
    assert_close(without, pooled(np.nanmean, x, *arguments, NAN), np.float16)
    for pool in nn.max_pool2d, nn.avg_pool2d:
        plan = value(gd.explain(pool, gd.Spec((8, 16, 32, 32), gd.float32), 3, 2, on="llvm"))
        assert len(plan.kernels) == 1


def test_ceil_mode(subject):
    x = np.float32([np.arange(1, 7)] * 5)
    # The fourth row of windows would start in the padding, so there are three.
    options = {"window": (2, 3), "stride": 2, "padding": 1, "ceil_mode": True}
    largest, with_zeros, without = subject(
        lambda x: [
            nn.max_pool2d(-x, **options),
            nn.avg_pool2d(x, **options),
            nn.avg_pool2d(x, **options, count_include_pad=False),
        ],
        x,
    )
    assert_same(largest, np.float32([[-1, -2, -4, -6]] * 3))
    assert_close(with_zeros, np.outer([0.5, 1, 1], [1, 3, 5, 3]))
    assert_close(without, [[1.5, 3, 5, 6]] * 3)


def test_ceil_mode_for_every_small_geometry():
    for length, size, stride, pad in itertools.product(range(1, 6), *[range(1, 5)] * 2, range(2)):
        count = -((size - length - 2 * pad) // stride) + 1
        count -= (count - 1) * stride >= length + pad
        if pad < size and count > 0:
            x, arguments = normal(1, length), ((1, size), (1, stride), (0, pad))
            got = [pool(x, *arguments, ceil_mode=True) for pool in (nn.max_pool2d, nn.avg_pool2d)]
            largest, mean = cpu(lambda x: x, gd.concat(got))
            for found, fold, fill in (largest, np.max, -INF), (mean, np.mean, 0):
                line = np.pad(x[0].astype(float), pad, constant_values=fill)
                assert_close(found, [fold(line[k * stride :][:size]) for k in range(count)])


m, images, filters = normal(3, 4), normal(1, 4, 5, 5), normal(6, 4, 3, 3)
REFUSED = [
    (lambda: nn.softmax(m, 2), InvalidShape, "softmax: axis 2"),
    (lambda: nn.gelu(m, approximate="none"), InvalidArgument, "'none'"),
    (lambda: nn.layer_norm(m, m.T), InvalidShape, "weight"),
    (lambda: nn.layer_norm(m[0], bias=m), InvalidShape, "(3, 4) does not broadcast to (4,)"),
    (lambda: nn.layer_norm(m, eps=-1), InvalidArgument, "-1"),
    (lambda: nn.rms_norm(m, m.T), InvalidShape, "rms_norm: weight"),
    (lambda: nn.rms_norm(m, eps=NAN), InvalidArgument, "rms_norm: eps"),
    (lambda: nn.rms_norm(m[0, 0]), InvalidShape, "rank 0"),
    (lambda: nn.rope(m.T), InvalidShape, "E even, not (4, 3)"),
    (lambda: nn.rope(m[0]), InvalidShape, "not (4,)"),
    (lambda: nn.rope(m, [0, 1]), InvalidShape, "positions"),
    (lambda: nn.rope(m, m[:, 0]), InvalidArgument, "integers, not float32"),
    (lambda: nn.rope(m, base=0), InvalidArgument, "from 1 up, not 0"),
    (lambda: nn.rope(m, base=gd.asarray(1e4)), InvalidArgument, "static="),
    (lambda: nn.rope(m, interleaved=1), InvalidArgument, "True or False"),
    (lambda: nn.one_hot(m, 3), InvalidArgument, "not float32"),
    (lambda: nn.one_hot([0, 3], 3), InvalidArgument, "index 3 is out of range"),
    (lambda: nn.one_hot([0], -1), InvalidShape, "negative"),
    (lambda: nn.one_hot([0], 2, axis=2), InvalidShape, "axis 2"),
    (lambda: nn.cross_entropy(m, [0, 1]), InvalidShape, "integer labels of shape (3,)"),
    (lambda: nn.cross_entropy(m, m[:, 0]), InvalidShape, "not float32 of shape (3,)"),
    (lambda: nn.cross_entropy(m, [0, 1, -1]), InvalidArgument, "index -1 is out of range"),
    (lambda: nn.cross_entropy(m, m, ignore_index=0), InvalidArgument, "ignore_index"),
    (lambda: nn.attention(m, m.T, m.T), InvalidShape, "query (3, 4), key (4, 3)"),
    (lambda: nn.attention(m, m, m.T), InvalidShape, "value (4, 3)"),
    (lambda: nn.attention(m[0], m, m), InvalidShape, "query (4,)"),
    (lambda: nn.attention(normal(2, 3, 4), normal(5, 3, 4), m), InvalidShape, "batch axes"),
    (lambda: nn.attention(m, m, m, m > 0), InvalidShape, "(3, 4) and (3, 3)"),
    (lambda: nn.attention(m[:1], m, m, m[:, :3] > 0), InvalidShape, "(3, 3) does not broadcast"),
    (lambda: nn.attention(m, m, m, [1, 0, 1]), InvalidArgument, "int64"),
    (lambda: nn.conv2d(m, filters), InvalidShape, "x (3, 4)"),
    (lambda: nn.conv2d(images, filters, groups=2), InvalidShape, "groups=2"),
    (lambda: nn.conv2d(images, filters[:, :1], groups=4), InvalidShape, "groups=4"),
    (lambda: nn.conv2d(images, filters, groups=0), InvalidArgument, "not 0"),
    (lambda: nn.conv2d(images, filters, m[0]), InvalidShape, "(4,), and not (6,)"),
    (lambda: nn.conv2d(images, filters, dilation=3), InvalidShape, "(7, 7) does not fit"),
    (lambda: nn.conv2d(images, filters, stride=0), InvalidArgument, "stride"),
    (lambda: nn.conv2d(images, filters, padding=-1), InvalidArgument, "not -1"),
    (lambda: nn.conv2d(images, filters, padding=(1, 1, 1)), InvalidArgument, "(1, 1, 1)"),
    (lambda: nn.conv2d(images, filters, padding="full"), InvalidArgument, "'full'"),
    (lambda: nn.max_pool2d(m[0], 2), InvalidShape, "(4,)"),
    (lambda: nn.max_pool2d(m, 2, padding=2), InvalidArgument, "nothing but padding"),
    (lambda: nn.max_pool2d(m, 2, ceil_mode=1), InvalidArgument, "True or False"),
    (lambda: nn.avg_pool2d(m, 5, 2, ceil_mode=True), InvalidShape, "does not fit"),
    (lambda: nn.avg_pool2d(m, 1.5), InvalidArgument, "1.5"),
]


@pytest.mark.parametrize(("build", "kind", "words"), REFUSED)
def test_bad_input_fails_on_its_line(build, kind, words):
    with pytest.raises(kind) as caught:
        build()
    assert words in caught.value.message
    assert caught.value.where == f"{__file__}:{build.__code__.co_firstlineno}"
