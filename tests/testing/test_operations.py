"""Every public operation, alone and on inexact data, is right by `check`, which could tell."""

import inspect
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import nn, random, testing
from gpudsl.tensor.updates import Update

ROWS, COLUMNS = 13, 37
RANDOM = np.random.default_rng(0)
BINS, ROW_NUMBERS = RANDOM.integers(0, 3, ROWS * COLUMNS), RANDOM.integers(0, 4, ROWS)
KEY = random.key(7)


def each(names, how, module=gd):
    """`how(f, x, y)` for each function that is named."""
    return {f: partial(how, f) for f in (getattr(module, name) for name in names.split())}


def integers(x):
    return abs(x * 3).astype(gd.int32)


def along_each(f, x):
    return f(x, axis=0), f(x, axis=1)


def updated(f, x, y):
    return f(x.at[ROW_NUMBERS], y), f(x.at[1::2], y[1::2]), f(x.ravel().at[BINS], y.ravel())


def images(x):
    return x[:12, :36].reshape(2, 3, 8, 9)


def loss(x, y):
    return gd.sin(x * y).sum()


# Each takes two matrices of standard normal numbers.
OPERATIONS = {
    **each(
        "abs negative positive reciprocal square exp expm1 sin cos tan atan sinh cosh tanh asinh "
        "erf erfc ceil floor trunc rint sign signbit isfinite isinf isnan conj real imag "
        "angle "
        "logical_not ones_like zeros_like empty_like tril triu flip ravel transpose "
        "matrix_transpose unstack diff asarray nonzero unique_all unique_counts unique_inverse "
        "unique_values",
        lambda f, x, _: f(x),
    ),
    **each("sqrt rsqrt log log2 log10 log1p", lambda f, x, _: f(abs(x))),
    **each("asin acos atanh", lambda f, x, _: f(x / 5)),
    **each(
        "add subtract multiply divide floor_divide remainder maximum minimum atan2 hypot logaddexp "
        "copysign nextafter equal not_equal less less_equal greater greater_equal logical_and "
        "logical_or logical_xor vecdot broadcast_arrays isin",
        lambda f, x, y: f(x, y),
    ),
    **each(
        "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift",
        lambda f, x, y: f(integers(x), integers(y)),
    ),
    **each(
        "sum mean min max argmin argmax all any count_nonzero std var",
        lambda f, x, _: (f(x), *along_each(f, x)),
    ),
    **each("cumsum cumulative_sum sort argsort", lambda f, x, _: along_each(f, x)),
    **each("prod cumprod cumulative_prod", lambda f, x, _: along_each(f, 1 + x / 8)),
    **each("matmul dot", lambda f, x, y: (f(x, y.T), f(x, y[0]), f(x[0], y[0]))),
    **each("concat concatenate stack", lambda f, x, y: f([x, y])),
    **each("outer meshgrid", lambda f, x, y: f(x[0], y[0])),
    **each("zeros ones empty eye", lambda f, x, _: f(3, dtype=x.dtype)),
    **each("moveaxis swapaxes", lambda f, x, _: f(x, 0, 1)),
    **each("expand_dims roll", lambda f, x, _: f(x, 1)),
    **each("repeat top_k", lambda f, x, _: f(x, 3)),
    **each("tile permute_dims", lambda f, x, _: f(x, (1, 0))),
    **each("diag diagonal trace nan_to_num gradient", lambda f, x, _: f(x)),
    **each("hstack vstack", lambda f, x, y: f([x, y])),
    gd.broadcast_shapes: lambda x, y: gd.broadcast_to(x, gd.broadcast_shapes((2, 1, 1), y.shape)),
    gd.bitcast: lambda x, _: gd.bitcast(x, gd.uint8),
    gd.isclose: lambda x, y: gd.isclose(x, y, 0.3, 0.2),
    gd.median: lambda x, _: along_each(gd.median, x[1:]),
    gd.quantile: lambda x, _: gd.quantile(x, 0.3, axis=1),
    gd.cov: lambda x, y: gd.cov(x, aweights=abs(y[0]), dtype=x.dtype),
    gd.interp: lambda x, y: gd.interp(x, gd.sort(y[0]), y[1], dtype=x.dtype),
    gd.histogram: lambda x, y: gd.histogram(x, weights=y),
    gd.acosh: lambda x, _: gd.acosh(1 + abs(x)),
    gd.pow: lambda x, y: (abs(x) ** y, x**2, x**3, abs(x) ** -0.5, x**-2),
    gd.round: lambda x, _: (gd.round(x), gd.round(x, 2)),
    gd.bitwise_invert: lambda x, _: gd.bitwise_invert(integers(x)),
    gd.clip: lambda x, y: gd.clip(x, -0.3, abs(y)),
    gd.where: lambda x, y: gd.where(x > 0.1, x, y),
    gd.astype: lambda x, _: [gd.astype(x, t) for t in (gd.float16, gd.bfloat16, gd.int8, float)],
    gd.einsum: lambda x, y: gd.einsum("ij,kj,kl->il", x, y, y),
    gd.tensordot: lambda x, y: gd.tensordot(x, y, axes=2),
    gd.full: lambda x, _: gd.full(3, 0.1, dtype=x.dtype),
    gd.full_like: lambda x, _: gd.full_like(x, 0.1),
    gd.arange: lambda x, _: gd.arange(-3.3, 9, 0.1, dtype=x.dtype),
    gd.linspace: lambda x, _: gd.linspace(-3.3, 9, 99, dtype=x.dtype),
    gd.take: lambda x, _: gd.take(x, ROW_NUMBERS, axis=0),
    gd.take_along_axis: lambda x, _: gd.take_along_axis(x, BINS.reshape(x.shape), axis=1),
    gd.split: lambda x, _: gd.split(x, [2, 5]),
    gd.broadcast_to: lambda x, _: gd.broadcast_to(x, (2, *x.shape)),
    gd.reshape: lambda x, _: gd.reshape(x, (COLUMNS, ROWS)),
    gd.squeeze: lambda x, _: gd.squeeze(x[:1], 0),
    gd.pad: lambda x, _: gd.pad(x, 2, constant_values=0.1),
    gd.sliding_window_view: lambda x, _: gd.sliding_window_view(x, 3, axis=1),
    gd.searchsorted: lambda x, y: gd.searchsorted(gd.sort(x[0]), y),
    gd.bincount: lambda x, _: gd.bincount(BINS, x.ravel(), length=3),
    gd.compress: lambda x, y: gd.compress(y[:, 0] > 0.1, x, axis=0),
    gd.filter: lambda x, _: gd.filter(lambda a: a > 0.1, x),
    gd.map: lambda x, y: gd.map(lambda a, b: a * b + 0.1, x, y),
    gd.generate: lambda x, _: gd.generate(ROWS, lambda i: x[i, i] / 3),
    gd.reduce: lambda x, _: gd.reduce(lambda a, b: a + b, 0.1, x, axis=1),
    gd.scan: lambda x, _: gd.scan(lambda a, b: a + b, x),
    gd.cond: lambda x, y: gd.cond(y[0, 0] > 0, gd.sin, gd.cos, x),
    gd.fori_loop: lambda x, y: gd.fori_loop(0, 3, lambda _, a: a * 0.3 + y, x),
    gd.scan_loop: lambda x, y: gd.scan_loop(lambda a, row: (a * 0.3 + row, a), y[0], x),
    gd.dynamic_slice: lambda x, y: gd.dynamic_slice(x, (y[0, 0] > 0).astype(gd.int32), 2),
    gd.dynamic_update_slice: lambda x, y: gd.dynamic_update_slice(x, y[:2] / 3, gd.asarray(1)),
    gd.while_loop: lambda x, _: gd.while_loop(lambda a: a.max() > 1, lambda a: a * 0.7, x),
    gd.grad: lambda x, y: gd.grad(loss, (0, 1))(x, y),
    gd.value_and_grad: lambda x, y: gd.value_and_grad(loss)(x, y),
    gd.vjp: lambda x, y: gd.vjp(nn.softmax, x)[1](y),
    gd.jvp: lambda x, y: gd.jvp(nn.softmax, (x,), (y,)),
    gd.jacobian: lambda x, y: gd.jacobian(lambda row: gd.sin(y @ row))(x[0]),
    gd.hessian: lambda x, y: gd.hessian(lambda row: gd.sin(y @ row).sum())(x[0]),
    gd.vmap: lambda x, y: gd.vmap(lambda row: y @ row)(x),
    gd.stop_gradient: lambda x, _: gd.grad(lambda a: loss(a, gd.stop_gradient(a)))(x),
    gd.checkpoint: lambda x, y: gd.grad(gd.checkpoint(loss))(x, y),
    gd.custom_vjp: lambda x, y: gd.vjp(gd.custom_vjp(gd.exp, lambda _, e, g: (e * g,)), x)[1](y),
    **each("set add min max", updated, Update),
    Update.multiply: lambda x, y: updated(Update.multiply, x, 1 + y / 32),
    Update.get: lambda x, _: x.at[ROW_NUMBERS].get(),
    **each("relu sigmoid silu softplus", lambda f, x, _: f(x), nn),
    **each(
        "softmax log_softmax logsumexp layer_norm rms_norm", lambda f, x, _: along_each(f, x), nn
    ),
    **each("max_pool2d avg_pool2d", lambda f, x, _: f(images(x), 3), nn),
    nn.gelu: lambda x, _: (nn.gelu(x), nn.gelu(x, approximate=True)),
    nn.rope: lambda x, _: (nn.rope(images(x).mT), nn.rope(x[:, 1:], ROW_NUMBERS * 999)),
    nn.one_hot: lambda x, _: nn.one_hot(ROW_NUMBERS, 4, dtype=x.dtype),
    nn.cross_entropy: lambda x, y: (nn.cross_entropy(x, ROW_NUMBERS), nn.cross_entropy(x, abs(y))),
    nn.conv1d: lambda x, y: nn.conv1d(x, y[:, None, :5], stride=2, groups=ROWS),
    nn.conv3d: lambda x, y: nn.conv3d(images(x), y[:5, :16].reshape(5, 2, 2, 2, 2), padding=1),
    nn.conv2d: lambda x, y: nn.conv2d(images(x), images(y)[..., :3, :3], y[0, :2], padding=1),
    nn.conv_transpose2d: lambda x, y: nn.conv_transpose2d(
        images(x), images(y)[0, :, None, :3, :4], stride=2, padding=1
    ),
    nn.resize: lambda x, _: [nn.resize(x, (9, 74), None, way) for way in ("nearest", "linear")],
    nn.attention: lambda x, y: (nn.attention(x, y, y), nn.attention(x, y, x, causal=True)),
    nn.quantize: lambda x, _: [nn.quantize(x[:, :36], n, group=12).dequantize() for n in (4, 8)],
    **each("key", lambda f, x, _: f(integers(x)), random),
    **each("split fold_in bits", lambda f, *_: f(KEY, 5), random),
    random.integers: lambda *_: random.integers(KEY, 99, -3, 1000),
    random.bernoulli: lambda x, _: random.bernoulli(KEY, abs(x) / 8),
    random.categorical: lambda x, _: random.categorical(KEY, x),
    random.choice: lambda x, _: random.choice(KEY, COLUMNS, 99, p=abs(x[0])),
    random.permutation: lambda x, _: random.permutation(KEY, x),
    random.normal: lambda x, _: random.normal(KEY, 999, x.dtype),
    random.uniform: lambda x, _: random.uniform(KEY, 999, x.dtype, -0.3, 1.7),
}
# These describe types, move data or build programs, and compute nothing.
NOT_OPERATIONS = (
    "gpudsl.base.scopes",
    "gpudsl.tensor.inspection",
    "gpudsl.kernels.decorators",
    "gpudsl.aot.",
)
PROGRAM_BUILDERS = tuple(
    f"gpudsl.effects.{name}"
    for name in [
        "asynchronous",
        "combinators",
        "devices",
        "explain",
        "iteration",
        "jit",
        "profile",
        "program",
        "runloop",
        "to_jax",
        "transfers",
        "uploads",
    ]
)


def label(f):
    return f"{f.__module__.rpartition('.')[2]}.{f.__name__}"


def test_every_operation_has_a_row():
    public = [getattr(module, name) for module in (gd, nn, random) for name in module.__all__]
    public += [f for name, f in vars(Update).items() if not name.startswith("_")]
    functions = {f for f in public if inspect.isfunction(f)} - set(OPERATIONS)
    others = NOT_OPERATIONS + PROGRAM_BUILDERS
    missing = sorted(label(f) for f in functions if not f.__module__.startswith(others))
    assert not missing, f"OPERATIONS has no row for {', '.join(missing)}"


@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        *(pytest.param(x, marks=pytest.mark.sweep) for x in ("float16", "float64", "bfloat16")),
    ],
)
@pytest.mark.parametrize("f", OPERATIONS, ids=label)
def test_an_operation_alone_agrees(f, dtype):
    data = np.random.default_rng(1).standard_normal((2, ROWS, COLUMNS)).astype(getattr(gd, dtype))
    result = OPERATIONS[f](*map(gd.asarray, data))
    report = testing.check(result if isinstance(result, gd.GPU) else gd.download(result), "llvm")
    assert isinstance(report.expected, gd.GPUSuccess), report.expected
    assert report.verdict in ("identical", "rounding"), report
    assert not report.inconclusive, report
