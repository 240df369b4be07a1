"""Each public function's derivatives against finite differences and JAX, and `vmap` against a loop.

A case is a function of a module `m`, which is gpudsl or JAX under gpudsl's names, and of arrays.
"""

import functools
import itertools
import math
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gpudsl as gd
from gpudsl import nn, random
from gpudsl.base import trees
from gpudsl.tensor.updates import Update
from gpudsl.testing import check_grads
from gpudsl.transforms.ops.filter_gradients import _MOST_DIRECT_PAIRS
from tests.testing.test_operations import COLUMNS, OPERATIONS, ROWS, label

RANDOM = np.random.default_rng(0)
REPEATED = np.array([0, 2, 2, -1, 1, 2])
KEY = random.key(7)


def normal(*shape):
    return RANDOM.standard_normal(shape)


def unit(*shape):
    return RANDOM.uniform(0.2, 0.8, shape)


def distinct(*shape):
    """Numbers of which none ties, or is zero, even as bfloat16."""
    return (RANDOM.permutation(size := math.prod(shape)) - size // 2 + 0.5).reshape(shape) / 16


def jax_convolution(x, w, bias=None, *, stride=1, padding=0, dilation=1, groups=1):
    rank = w.ndim - 2
    if not isinstance(padding, str):
        padding = np.broadcast_to(padding, (rank, 2)).tolist()
    strides, dilations = (np.broadcast_to(each, rank).tolist() for each in (stride, dilation))
    images = x.reshape(math.prod(x.shape[: -rank - 1]), *x.shape[-rank - 1 :])
    padding = padding.upper() if isinstance(padding, str) else padding
    y = lax.conv_general_dilated(images, w, strides, padding, None, dilations, None, groups)
    y = y.reshape(*x.shape[: -rank - 1], *y.shape[1:])
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def jax_transposed(x, w, bias, *, stride, padding, output_padding, dilation, groups):
    inputs, outputs, *window = w.shape
    w = w.reshape(groups, inputs // groups, outputs, *window).swapaxes(1, 2)
    w = jnp.flip(w.reshape(groups * outputs, inputs // groups, *window), (2, 3))
    pads = [
        ((n - 1) * step - before, (n - 1) * step - after + extra)
        for n, step, (before, after), extra in zip(
            window, dilation, padding, output_padding, strict=True
        )
    ]
    return (
        lax.conv_general_dilated(x, w, (1, 1), pads, stride, dilation, None, groups)
        + bias[:, None, None]
    )


def jax_pool(x, start, combine, window, stride, padding):
    sizes = ((1, *np.broadcast_to(each, 2).tolist()) for each in (window, stride or window))
    pads = [(0, 0), *np.broadcast_to(padding, (2, 2)).tolist()]
    return lax.reduce_window(x, start, combine, *sizes, pads)


def jax_average(x, window, stride=None, padding=0, *, count_include_pad=True):
    total, count = (jax_pool(a, 0.0, lax.add, window, stride, padding) for a in (x, x * 0 + 1))
    return total / (np.broadcast_to(window, 2).prod() if count_include_pad else count)


def jax_attention(q, k, v, mask=None, *, causal=False, scale=None, offset=0):
    """`jax.nn.dot_product_attention` takes its softmax in float32, whatever it is given."""
    if q.ndim > 2:
        k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    seen = np.tri(*scores.shape[-2:], offset, dtype=bool) | (not causal)
    return jax.nn.softmax(scores, where=seen) @ v


def jax_custom_vjp(f, backward):
    g = jax.custom_vjp(f)
    g.defvjp(lambda *xs: (f(*xs), (xs, f(*xs))), lambda kept, cotangent: backward(*kept, cotangent))
    return g


def jax_fori_loop(lower, upper, body, init, step=1):
    return lax.scan(lambda x, i: (body(i, x), None), init, jnp.arange(lower, upper, step))[0]


def jax_map(f, *xs):
    return jnp.vectorize(f)(*xs)


GD = SimpleNamespace(**vars(nn) | vars(gd))
JAX = SimpleNamespace(
    **{name: getattr(jnp, name) for name in gd.__all__ if hasattr(jnp, name)}
    | {name: getattr(jax.nn, name) for name in nn.__all__ if hasattr(jax.nn, name)}
    | {name: getattr(jax, name) for name in ("grad", "value_and_grad", "vjp", "jvp", "vmap")}
    | {name: getattr(jax, name) for name in ("jacobian", "hessian", "checkpoint")}
    | {name: getattr(lax, name) for name in ("erf", "erfc", "cond", "stop_gradient", "top_k")}
    | dict.fromkeys(["conv1d", "conv2d", "conv3d"], jax_convolution)
    | {
        "attention": jax_attention,
        "avg_pool2d": jax_average,
        "conv_transpose2d": jax_transposed,
        "custom_vjp": jax_custom_vjp,
        "dynamic_slice": lax.dynamic_slice_in_dim,
        "dynamic_update_slice": lax.dynamic_update_slice_in_dim,
        "fori_loop": jax_fori_loop,
        "generate": lambda n, f: jax.vmap(f)(jnp.arange(n)),
        "layer_norm": lambda x, weight=1, bias=0, axis=-1, eps=1e-5: (
            jax.nn.standardize(x, axis, epsilon=eps) * weight + bias
        ),
        "map": jax_map,
        "max_pool2d": lambda x, window, stride=None, padding=0: jax_pool(
            x, -np.inf, lax.max, window, stride, padding
        ),
        "reduce": lambda f, init, x, axis: functools.reduce(f, jnp.unstack(x, axis=axis), init),
        "rms_norm": lambda x, weight=1, axis=-1, eps=1e-5: (
            x * lax.rsqrt((x * x).mean(axis, keepdims=True) + eps) * weight
        ),
        "scan": lambda f, x, axis=0: lax.associative_scan(f, x, axis=axis),
        "scan_loop": lax.scan,
    }
)


class Case(NamedTuple):
    """`in_jax` is the counterpart of `f`, which takes no module, or None if JAX has none."""

    function: object
    f: object
    args: tuple
    in_jax: object


CASES = {}


def public(name):
    if name.startswith("at."):
        return getattr(Update, name[3:])
    return getattr(random, name[7:]) if name.startswith("random.") else getattr(GD, name)


def case(name, f, *args, note="", jax=True):
    """Adds `f(m, *args)` as a case of the function `name`. `jax` may be a counterpart, or False."""
    in_jax = functools.partial(f, JAX) if jax is True else jax or None
    key = f"{name} {note}".strip()
    assert key not in CASES, key
    CASES[key] = Case(public(name), functools.partial(f, GD), tuple(map(np.asarray, args)), in_jax)


def cases(names, how, *args, **options):
    """Adds `how(f, *args)` for each function `f` that is named."""
    for name in names.split():
        case(name, lambda m, *xs, name=name: how(getattr(m, name), *xs), *args, **options)


def calls(names, *args, note="", jax=True, **options):
    """Adds `f(*args, **options)` for each function `f` that is named."""
    note = " ".join([note, *(f"{key}={x}" for key, x in options.items())]).strip()
    cases(names, lambda f, *xs: f(*xs, **options), *args, note=note, jax=jax)


def add_elementwise():
    x, signs = normal(2, 3), np.array([1, -1, 1])
    calls("abs negative positive square exp expm1 sin cos atan sinh cosh tanh asinh", x)
    calls("erf erfc conj real imag asarray relu sigmoid silu softplus", x)
    cases("angle", lambda f, x, y: f(x + 1j * y), x, unit(2, 3))
    case(
        "broadcast_shapes",
        lambda m, x: m.broadcast_to(x, m.broadcast_shapes((2, 1, 1), x.shape)),
        x,
    )
    calls("ceil floor trunc rint round sign", 2 + unit(2, 3) / 2)
    calls("reciprocal tan asin acos atanh", unit(2, 3) * signs)
    calls("sqrt log log2 log10 log1p", unit(2, 3))
    calls("acosh", 1 + unit(2, 3))
    calls("round", np.array([0.123, -0.471]), decimals=1)
    for approximate in (False, True):
        calls("gelu", 2 * x, approximate=approximate)
    binary = "add subtract multiply divide maximum minimum atan2 hypot logaddexp copysign"
    calls(binary, x, unit(3) * signs)
    calls(binary, unit(), x, note="of a scalar")
    calls("remainder floor_divide", np.array([[2.3], [-1.7]]), np.array([0.5, -1.5, 3]))
    case("nextafter", lambda m, x: m.nextafter(x, 9), x, jax=False)
    calls("pow", unit(2, 3), normal(3))
    cases("pow", lambda f, x: [f(x, n) for n in (0, 1, 2, 3, -2)], unit(3) * signs, note="whole")
    cases("pow", lambda f, x: [f(x, 0.5), f(x, -1.5), f(2, x)], unit(3), note="constant")
    calls("clip", distinct(3, 4), np.array(-0.25), np.arange(4) / 16)
    cases("clip", lambda f, x: (f(x, min=0), f(x, max=0)), distinct(5), note="one side")
    cases("where", lambda f, x, y: f(x > 0, x * y, y), x, normal(3))
    cases("astype", lambda f, x: f(x, np.float64), x)
    cases("astype", lambda f, x: f(x, np.float16), x, note="narrower", jax=False)


def add_constants():
    x = normal(3, 3)
    cases("zeros_like ones_like", lambda f, x: (1 + f(x)) * x, x)
    cases("zeros ones eye", lambda f, x: (1 + f(3, dtype=x.dtype)) * x, x)
    cases("empty_like", lambda f, x: f(x).at[:].set(x), x)
    cases("empty", lambda f, x: f(x.shape, x.dtype).at[:].set(x), x)
    cases("arange", lambda f, x: f(3, dtype=x.dtype) * x, x)
    cases("linspace", lambda f, x: f(1, 2, 3, dtype=x.dtype) * x, x)
    cases("full", lambda f, x: f((2, 3), x), normal())
    cases("full_like", lambda f, x, y: f(x, y), x, normal())
    case("random.normal", lambda _, x: x * random.normal(KEY, 3, x.dtype), x, jax=False)
    case(
        "random.uniform",
        lambda _, low, high: random.uniform(KEY, 3, low.dtype, low, high),
        -unit(),
        unit(),
        jax=False,
    )


def add_for_shape(rows, columns):
    """The functions that take a matrix of any shape."""
    x, y, shape = distinct(rows, columns), normal(rows, columns), {"note": f"{rows}x{columns}"}

    def along_each(f, x):
        return f(x, axis=0), f(x, axis=1)

    calls("tril triu flip ravel transpose matrix_transpose", x, **shape)
    cases("sum prod", lambda f, x: (f(x), f(x, axis=0, keepdims=True), f(x, axis=1)), x, **shape)
    cases("cumsum cumprod cumulative_sum cumulative_prod sort", along_each, x, **shape)
    cases("concat stack", lambda f, x, y: along_each(f, [x, y, x]), x, y, **shape)
    cases("roll", lambda f, x: (f(x, 1), f(x, (-1, 2), (0, 1))), x, **shape)
    cases("repeat", lambda f, x: (f(x, 2), f(x, 3, axis=0)), x, **shape)
    cases("tile", lambda f, x: f(x, (2, 1, 3)), x, **shape)
    cases("reshape", lambda f, x: f(x.T, (rows, columns))[::-1, 1::2], x, **shape)
    cases("broadcast_to", lambda f, x: f(x[:, None], (2, rows, 3, columns)), x, **shape)
    cases("matmul", lambda f, x, y: (f(x, y.T), f(x.T, y)), x, y, **shape)
    cases("einsum", lambda f, x, y: f("ij,kj,kl->il", x, y, x), x, y, **shape)
    cases("pad", lambda f, x: f(x, 1), x, **shape)
    calls("multiply vecdot", x, y, **shape)
    case("at.add", lambda _, x, y: x.at[np.arange(rows) // 2].add(y), x, y, **shape)
    case("at.set", lambda _, x, y: x.at[1:].set(y[:-1]), x, y, **shape)
    case("at.get", lambda _, x: x.at[np.arange(rows) // 2].get(), x, **shape)
    cases("scan_loop", lambda f, x: f(lambda c, row: (c * row + 1, c), x.sum(0), x), x, **shape)
    cases("vmap", lambda f, x: f(lambda row: row * row.sum())(x), x, **shape)
    if columns:
        calls("max min mean var logsumexp softmax log_softmax", x, axis=1, **shape)
        calls("layer_norm", x, y, y, **shape)
        calls("rms_norm", x, y, **shape)
    if rows and columns:
        cases("top_k", lambda f, x: f(x, 1)[0], x, **shape)
        calls("attention", x, y, y, **shape)


def add_views():
    x = normal(2, 3, 4)
    cases("unstack", lambda f, x: f(x, axis=1)[::2], x)
    cases("moveaxis swapaxes", lambda f, x: f(x, 0, 2), x)
    cases("permute_dims", lambda f, x: f(x, (1, 2, 0)), x)
    cases("expand_dims", lambda f, x: f(x, 1), x)
    cases("squeeze", lambda f, x: f(x[1:], 0), x)
    cases("split", lambda f, x: f(x, [1, 3], axis=2), x)
    cases("repeat", lambda f, x: f(x, np.array([2, 0, 3]), axis=1), x, note="uneven")
    calls("broadcast_arrays", normal(2, 1), normal(3))
    calls("meshgrid", normal(2), normal(3))
    calls("tril triu", x, k=1)
    cases("diff", lambda f, x, y: (f(x, 2), f(x, axis=1, prepend=y, append=y)), x, normal(2, 1, 4))
    for mode in ("edge", "reflect", "symmetric", "wrap"):
        calls("pad", normal(3, 4), pad_width=((2, 0), (1, 3)), mode=mode)
        calls("pad", normal(1, 2), pad_width=((2, 3), (5, 4)), mode=mode)
    cases("pad", lambda f, x, y: f(x, (1, 2), constant_values=y), normal(2, 3), normal())
    for length, size in ((6, 3), (5, 5), (4, 1), (150, 70)):
        places = np.arange(length - size + 1)[:, None] + np.arange(size)
        calls(
            "sliding_window_view", normal(length), window_shape=size, jax=lambda x, at=places: x[at]
        )


def add_reductions():
    x = distinct(3, 2, 4)
    for options in ({}, {"axis": (0, 2), "keepdims": True}):
        calls("sum mean prod min max std var logsumexp", x, **options)
    calls("std var", x, axis=2, ddof=1)
    calls("softmax log_softmax layer_norm", x, axis=0)
    cases("layer_norm", lambda f, x, w, e: f(x, w, axis=(0, 2), eps=e), x, normal(4), unit())
    calls("cumulative_sum cumulative_prod", x, axis=2, include_initial=True)
    calls("cumsum cumprod", 1 + normal(37) / 4, note="long")
    zeros = np.array([[2, 0, 3, 0.5], [0, 1.5, 0, 2], [0, 0, 0, 0]])
    calls("prod cumprod", zeros, note="at zeros", axis=1)
    calls("sort", x, axis=0, descending=True)
    cases("top_k", lambda f, x: f(x, 3)[0], x)
    cases("top_k", lambda f, x: f(x, 2, axis=0)[0], x, note="axis=0")


EINSUMS = {
    "ii->i": [(3, 3)],
    "ii->": [(3, 3)],
    "iji->j": [(3, 2, 3)],
    "ijk->kj": [(2, 3, 4)],
    "i,j->ij": [(2,), (3,)],
    "ij,ij->i": [(2, 3), (2, 3)],
    "ij,k->i": [(2, 3), (4,)],
    "ii,ij->j": [(3, 3), (3, 2)],
    ",ij->ji": [(), (2, 3)],
    "bij,bkj->ikb": [(2, 6, 7), (2, 5, 7)],
    "...ij,...jk->...ik": [(2, 1, 3, 4), (3, 4, 2)],
    "abcd,dbe->aec": [(2, 3, 2, 4), (4, 3, 5)],
    "i,ij,j": [(3,), (3, 4), (4,)],
    "bi,bj,bk->ijk": [(3, 2), (3, 4), (3, 2)],
}
PRODUCTS = [((7,), (7,)), ((6, 7), (7,)), ((6,), (6, 7)), ((6, 7), (2, 7, 8)), ((2, 6, 7), (7, 8))]


def add_products():
    for a, b in PRODUCTS:
        calls("matmul dot", normal(*a), normal(*b), note=f"{a} {b}")
    calls("matmul", normal(2, 1, 3, 4), normal(3, 4, 2), note="broadcast")
    calls("outer", normal(3), normal(4))
    calls("vecdot", normal(3, 2), normal(3, 1), axis=0)
    calls("tensordot", normal(2, 3, 4), normal(4, 5, 2), axes=((0, 2), (2, 0)))
    for form, shapes in EINSUMS.items():
        operands = (normal(*shape) for shape in shapes)
        cases("einsum", lambda f, *xs, form=form: f(form, *xs), *operands, note=form)


def jax_updated(name, index, x, updates):
    """One row at a time, since JAX defines neither the order nor the slope for repeated ones."""
    updates = jnp.broadcast_to(updates, x[index].shape)
    for k, update in enumerate(updates):
        at = tuple(each[k] for each in index)
        x = getattr(x.at[at], name)(update, unique_indices=True)
    return x


def add_indexing():
    x, columns = distinct(4, 3), np.array([1, 0, 0, 2, 2, 1])
    indices = {"rows": (REPEATED,), "elements": (REPEATED, columns), "none": (REPEATED[:0],)}
    for name in ("set", "add", "multiply", "min", "max"):

        def update(index, _, x, updates, name=name):
            return getattr(x.at[index], name)(updates)

        for note, index in indices.items():
            in_jax = name in ("add", "min", "max") or functools.partial(jax_updated, name, index)
            updates = distinct(*x[index].shape) + 1 / 64
            case(f"at.{name}", functools.partial(update, index), x, updates, note=note, jax=in_jax)
        index = np.s_[1::2, ::-1]
        case(
            f"at.{name}",
            functools.partial(update, index),
            x,
            distinct(3) + 1 / 64,
            note="slice",
        )
    case(
        "at.multiply",
        lambda _, x, updates: x.at[REPEATED].multiply(updates),
        np.array([0, 2, 3, 1.5]),
        np.array([2, 0, 1.5, 0, 0.5, 0]),
        note="at zeros",
        jax=functools.partial(jax_updated, "multiply", (REPEATED,)),
    )
    case("at.get", lambda _, x: (x.at[REPEATED, columns].get(), x[:, columns.reshape(2, 3)]), x)
    case("at.get", lambda _, x: x[x.argmax(0), np.arange(3)], x, note="computed")
    cases("take", lambda f, x: (f(x, REPEATED), f(x, columns, axis=1)), x)
    cases("take_along_axis", lambda f, x: f(x, columns.reshape(2, 3), axis=0), x)
    cases("bincount", lambda f, x: f(columns, x, length=4), normal(6))
    cases("dynamic_slice", lambda f, x: f(x, x.argmax() % 2, 2, 1), x)
    cases("dynamic_update_slice", lambda f, x, y: f(x, y, x.argmax() % 3, 0), x, normal(2, 3))


def add_control():
    x, w = normal(4, 3), normal(3, 3) / 2
    for sign in (1, -1):
        case(
            "cond",
            lambda m, x, w: m.cond(x[0, 0] > 0, lambda a: m.sin(a @ w), lambda a: a * w[0], x),
            x * sign,
            w,
            note=str(sign),
        )
    case(
        "fori_loop",
        lambda m, x, w: m.fori_loop(3, 0, lambda i, h: m.sin(h @ w) + x[i], x[0], step=-1),
        x,
        w,
    )
    case(
        "while_loop",
        lambda m, a: m.while_loop(lambda x: x < 5, lambda x: x * a + 1, a),
        1.25,
        jax=lambda a: ((a * a + 1) * a + 1) * a + 1,
    )
    for reverse in (False, True):
        case(
            "scan_loop",
            lambda m, x, w, reverse=reverse: m.scan_loop(
                lambda h, row: (m.tanh(h @ w + row), h * row), w[0], x, reverse=reverse
            ),
            x,
            w,
            note=f"{reverse=}",
        )
    cases("map", lambda f, x, w: f(lambda a, b: a * a / (2 + b * b), x, w[0]), x, w)
    cases("generate", lambda f, x: f(3, lambda i: x[i, i] * x[i + 1, 0]), x)
    cases("reduce", lambda f, x: f(lambda a, b: a + b + a * b, 0.0, x, axis=0), x)
    cases("scan", lambda f, x: f(lambda a, b: a * b, x, axis=1), 1 + normal(2, 11) / 4)


def add_transformations():
    def layer(m):
        return lambda x, w: m.tanh(w @ x) * x

    def loss(m):
        return lambda x, w: layer(m)(x, w).sum()

    x, w = normal(3), normal(3, 3) / 2
    for name in ("grad", "value_and_grad", "hessian"):
        case(name, lambda m, *xs, name=name: getattr(m, name)(loss(m))(*xs), x, w)
    case("jacobian", lambda m, *xs: m.jacobian(layer(m), (0, 1))(*xs), x, w)
    case("vjp", lambda m, x, w: m.vjp(layer(m), x, w)[1](x), x, w)
    case("jvp", lambda m, x, w: m.jvp(layer(m), (x, w), (w[0], w.T)), x, w)
    case("vmap", lambda m, x, w: m.vmap(layer(m), (1, None), 1)(x, w), normal(3, 2), w)
    case("checkpoint", lambda m, *xs: m.checkpoint(layer(m))(*xs), x, w)
    case("stop_gradient", lambda m, x: m.sin(x) * m.stop_gradient(x * x), x)
    case("custom_vjp", lambda m, x: m.custom_vjp(m.exp, lambda _, y, g: (y * g,))(x * x), x)


def add_layers():
    images = distinct(2, 6, 7)
    for window, stride, padding in [
        (2, None, 0),
        (3, 2, 1),
        ((2, 3), 1, 0),
        (2, 3, ((0, 1), (1, 0))),
        (1, 2, 0),
    ]:
        calls("max_pool2d avg_pool2d", images, window=window, stride=stride, padding=padding)
    calls("avg_pool2d", images, window=3, stride=2, padding=1, count_include_pad=False)
    for size in [(7, 9), (2, 3), (3, 8), (1, 1)]:
        x, shape = normal(2, 1, 3, 4), (2, 1, *size)
        rows, columns = (np.arange(n) * old // n for n, old in zip(size, (3, 4), strict=True))
        calls("resize", x, size=size, jax=lambda x, i=rows[:, None], j=columns: x[..., i, j])
        in_jax = functools.partial(jax.image.resize, shape=shape, method="linear", antialias=False)
        calls("resize", x, size=size, mode="bilinear", jax=in_jax)
        calls("resize", x, size=size, mode="bilinear", align_corners=True, jax=False)
    for mode, x in {"linear": normal(1, 2, 4), "trilinear": normal(1, 1, 2, 1, 3)}.items():
        shape = (*x.shape[:2], *(2 * n for n in x.shape[2:]))
        in_jax = functools.partial(jax.image.resize, shape=shape, method="linear")
        calls("resize", x, scale_factor=2, mode=mode, jax=in_jax)
    q, k, v = normal(2, 5, 6), normal(1, 7, 6), normal(2, 7, 3)
    calls("attention", q, k, v)
    calls("attention", q, k, v, causal=True, scale=0.7)
    calls("attention", normal(4, 3, 6), k, v, causal=True, offset=2, note="grouped")
    cases(
        "attention",
        lambda f, *xs: f(*xs, causal=True, offset=np.array([1, 0, 4, -1])),
        *(normal(4, 3, 6), k, v),
        note="with an offset for each head",
        jax=False,
    )
    cases("quantize", lambda f, x, w: x @ f(w, 4, group=2).T, q, distinct(7, 6), jax=False)
    calls("attention", q, k, v, normal(5, 7), note="with a bias")
    seen = np.arange(35).reshape(5, 7) % 3 > 0
    cases("attention", lambda f, *xs: f(*xs, seen), q, k, v, note="masked")
    cases("attention", lambda f, *xs: f(*xs, seen & seen[:, :1]), q, k, v, note="blind", jax=False)
    calls("conv2d", normal(2, 5, 6), normal(9, 2, 2, 3), padding="same", stride=2)
    calls("conv1d", normal(2, 2, 3, 6), normal(6, 3, 2), padding="valid")
    calls("conv2d", normal(0, 3, 4, 4), normal(6, 3, 2, 2), note="of no images")


def add_decoder_layers():
    x, labels = normal(2, 3, 4), np.array([[0, 3, 1], [2, 2, 0]])
    cases("rms_norm", lambda f, x, w, e: f(x, w, axis=(0, 2), eps=e), x, normal(4), unit())
    cases("rms_norm", lambda f, x, e: f(x, eps=e), x, unit(4), note="with eps along the axis")
    calls("rope", x, jax=False)
    cases("rope", lambda f, x: f(x, x.argmax(-1), interleaved=True), x, note="at", jax=False)
    cases("one_hot", lambda f, x: x * f(x.argmax(-1), 4, dtype=x.dtype), distinct(3, 4))
    cases(
        "cross_entropy",
        lambda f, x: f(x, labels, ignore_index=2),
        x,
        jax=lambda x: -(jax.nn.log_softmax(x) * np.diag([1, 1, 0, 1])[labels]).sum(-1),
    )
    calls(
        "cross_entropy",
        x,
        unit(2, 3, 4),
        axis=1,
        jax=lambda x, y: -(jax.nn.log_softmax(x, 1) * y).sum(1),
    )
    for name, f in {
        "permutation": lambda _, x: random.permutation(KEY, x, 1),
        "categorical": lambda _, x: x[0, random.categorical(KEY, x)],
        "choice": lambda _, x: x[0, random.choice(KEY, 4, 5, p=abs(x[1]))],
        "bernoulli": lambda _, x: x * random.bernoulli(KEY, abs(x)),
    }.items():
        case(f"random.{name}", f, distinct(3, 4), jax=False)


def add_numerics():
    x, y, knots = distinct(3, 4), normal(3, 4), np.array([-0.3, -0.125, 0.06, 0.25])
    calls("rsqrt", unit(2, 3), jax=lax.rsqrt)
    cases("diag", lambda f, x: (f(x, 1), f(x[0], -1)), x)
    calls("diagonal trace", normal(2, 3, 4), offset=-1, axis1=2, axis2=0)
    cases("hstack vstack", lambda f, x, y: (f([x, y]), f([x[0], y[0]])), x, y)
    case("nan_to_num", lambda m, x, y: m.nan_to_num(m.where(x > 0, x, np.nan), nan=y), x, y)
    cases("median", lambda f, x: (f(x), f(x, axis=0), f(x, axis=1, keepdims=True)), x)
    calls("quantile", x, np.array([0.125, 0.75]), axis=1)
    calls("quantile", x, q=0.4, method="higher")
    cases("cov", lambda f, x, y, w: (f(x, y), f(x, aweights=w, ddof=2)), x, y, unit(4))
    cases("gradient", lambda f, x, h: list(f(x, h)), x, unit())
    calls("gradient", y, knots, axis=1, edge_order=2, jax=False)
    calls("gradient", y, np.arange(4.0), axis=1, note="of even coordinates", jax=False)
    calls("interp", x, knots, normal(4), normal(), normal())
    calls("interp", x, knots, normal(4), period=0.4375)
    cases("histogram", lambda f, x, w: f(x, 2, weights=w, density=True), x, unit(3, 4))
    cases("bitcast", lambda f, x: x * f(f(x, np.int8), x.dtype), x, jax=False)
    cases("matmul", lambda f, x, y: f(x, y.T, dtype=np.float64), x, y, note="wider", jax=False)
    calls(
        "max_pool2d avg_pool2d",
        distinct(2, 5, 6),
        window=3,
        stride=2,
        padding=(0, 1),
        ceil_mode=True,
        jax=False,
    )


# Pairs of input and output channels in a group: with one of either, and around the limit up to
# which the filters' gradient is a plain sum.
CHANNELS = [(1, 3), (_MOST_DIRECT_PAIRS + 1, 1), (2, _MOST_DIRECT_PAIRS // 2)]
CHANNELS += [(2, _MOST_DIRECT_PAIRS // 2 + 1), (_MOST_DIRECT_PAIRS // 2 + 1, 2), (5, 5), (3, 7)]
QUICK_GEOMETRIES, GEOMETRIES = len(CHANNELS), 4 * len(CHANNELS)
SLOW = set()


def add_convolutions():
    def draw(low, high, *shape):
        return RANDOM.integers(low, high + 1, shape)

    def nested(x):
        return tuple(map(nested, x)) if x.ndim else int(x)

    layers = {"conv1d": 1, "conv2d": 2, "conv3d": 3, "conv_transpose2d": 2}
    for (name, rank), number in itertools.product(layers.items(), range(GEOMETRIES)):
        (inputs, outputs), groups = CHANNELS[number % len(CHANNELS)], int(draw(1, 2))
        most = 3 if rank == 3 else 4
        window, stride, dilation = (draw(1, n, rank) for n in (most, most - 1, most - 1))
        padding, extent = draw(0, most - 1, rank, 2), (window - 1) * dilation + 1
        options = {"stride": stride, "dilation": dilation, "padding": padding}
        if name == "conv_transpose2d":
            options["output_padding"] = RANDOM.integers(0, np.maximum(stride, dilation))
            lengths = np.maximum(-((extent - 1 - padding.sum(1)) // stride), 0) + draw(1, 3, rank)
            filters = normal(groups * inputs, outputs, *window)
        else:
            lengths = np.maximum(extent - padding.sum(1), 1) + draw(0, 2 * most - 3, rank)
            filters = normal(groups * outputs, inputs, *window)
        args = normal(draw(1, 2), groups * inputs, *lengths), filters / 4, normal(groups * outputs)
        options = {key: nested(x) for key, x in options.items()}
        calls(name, *args, note=f"number {number}", groups=groups, **options)
        if number >= QUICK_GEOMETRIES:
            SLOW.add(next(reversed(CASES)))


add_elementwise()
add_constants()
ODD_SHAPES = [(1, 3), (3, 1), (0, 3), (3, 0)]
for each in [(3, 4), *ODD_SHAPES]:
    add_for_shape(*each)
add_views()
add_reductions()
add_products()
add_indexing()
add_control()
add_transformations()
add_layers()
add_convolutions()
add_decoder_layers()
add_numerics()
ODD_NOTES = tuple(f"{rows}x{columns}" for rows, columns in ODD_SHAPES)
ORDINARY = [x for x in CASES if x not in SLOW and not any(note in x for note in ODD_NOTES)]
EVERY_CASE = [pytest.param(name, marks=[pytest.mark.sweep] * (name in SLOW)) for name in CASES]


def leaves(tree):
    return trees.flatten(tree)[0]


def on_cpu(f, *args):
    return leaves(gd.jit(f, on="cpu")(*args).unwrap())


def assert_all_close(got, expected, tolerance):
    for a, b in zip(got, expected, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_right(f, args, order=1, on="cpu"):
    report = check_grads(f, *args, on=on, order=order)
    assert report, report
    assert not report.inconclusive, report


def test_every_function_of_tensors_with_a_float_result_has_a_case():
    def gives_floats(f):
        x = gd.ones((ROWS, COLUMNS))
        tensors = [y for y in leaves(OPERATIONS[f](x, x)) if isinstance(y, gd.Tensor)]
        return any(gd.isdtype(y.dtype, "real floating") for y in tensors)

    untested = set(OPERATIONS) - {each.function for each in CASES.values()}
    missing = sorted(label(f) for f in untested if gives_floats(f))
    assert not missing, f"CASES has none for {', '.join(missing)}"


@pytest.mark.parametrize("name", EVERY_CASE)
def test_first_derivatives(name):
    assert_right(CASES[name].f, CASES[name].args)


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in CASES if name not in SLOW])
def test_second_derivatives(name):
    _, f, args, _ = CASES[name]
    assert_right(f, args, order=2)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ORDINARY)
def test_half_floats(name, dtype):
    _, f, args, _ = CASES[name]
    assert_right(f, [x.astype(getattr(gd, dtype)) for x in args])


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name, each in CASES.items() if each.in_jax])
def test_gradients_agree_with_jax(name):
    _, f, args, in_jax = CASES[name]
    random = np.random.default_rng(1)
    cotangents = [np.asarray(random.standard_normal(y.shape)) for y in on_cpu(f, *args)]

    def pulled_back(m, f, args, cotangents):
        results, pull_back = m.vjp(lambda *xs: leaves(f(*xs)), *args)
        return results, pull_back(cotangents)

    with jax.enable_x64(True):
        lowered = jax.jit(functools.partial(pulled_back, jax, in_jax)).lower(args, cotangents)
        expected = lowered.compile({"xla_backend_optimization_level": 0})(args, cotangents)
    got = on_cpu(functools.partial(pulled_back, gd, f), args, cotangents)
    assert_all_close(got, list(map(np.asarray, leaves(expected))), 1e-9)


def assert_maps_as_a_loop(f, args):
    """With all arguments mapped, and with each alone, along its last axis."""
    lanes = [(x, np.asarray(np.flip(x) * 0.875), np.asarray(x * 1.125)) for x in args]
    loop = gd.jit(f, on="cpu")
    for chosen in {tuple(range(len(args))), *((k,) for k in range(len(args)))}:
        axis = -1 if len(chosen) < len(args) else 0
        axes = tuple(axis if k in chosen else None for k in range(len(args)))
        given = [np.stack(x, axis) if k in chosen else x[0] for k, x in enumerate(lanes)]
        results = (
            leaves(loop(*(x[lane * (k in chosen)] for k, x in enumerate(lanes))).unwrap())
            for lane in range(3)
        )
        expected = list(map(np.stack, zip(*results, strict=True)))
        assert_all_close(on_cpu(gd.vmap(f, axes), *given), expected, 1e-11)


@pytest.mark.parametrize("name", EVERY_CASE)
def test_vmap_equals_the_loop(name):
    assert_maps_as_a_loop(CASES[name].f, CASES[name].args)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_vmap_of_the_gradient_equals_the_loop(name):
    _, f, args, _ = CASES[name]

    def loss(*xs):
        return sum(gd.sin(y).sum() for y in leaves(f(*xs)))

    assert_maps_as_a_loop(gd.grad(loss, range(len(args))), args)
