"""`to_jax` under JAX's transformations. Unless a test says so, the x64 mode is off."""

import dataclasses
import inspect
import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from tests.fuzz.harness import seeds, short_and_long
from tests.fuzz.moves import INEXACT, INEXACT_PAIRS
from tests.fuzz.programs import Features, Program
from tests.runtime.test_dlpack import ON_CUDA, PINNED, Foreign

f, inf = np.float32, np.inf
X = np.random.default_rng(0).standard_normal((4, 6)).astype(f)
K = np.int32([2, 0, 2, -1, 2])

JNP = SimpleNamespace(
    **vars(jnp),
    cond=lax.cond,
    fori_loop=lax.fori_loop,
    scan_loop=lax.scan,
    dynamic_slice=lax.dynamic_slice_in_dim,
    dynamic_update_slice=lax.dynamic_update_slice_in_dim,
    erf=lax.erf,
    erfc=lax.erfc,
    sliding_window_view=lambda x, n, axis: jnp.stack([x[:, k : k + 7 - n] for k in range(n)], -1),
)


def close(got, want):
    jax.tree.map(
        partial(np.testing.assert_allclose, rtol=2e-5, atol=2e-6, equal_nan=False), got, want
    )


def nested(xp, x):
    def row(i, x):
        new = xp.cond(x[i, 0] > 0, lambda: xp.sqrt(x[i, 0]) * x[i - 1], lambda: x[i] ** 2)
        return x.at[i].set(xp.fori_loop(0, 2, lambda j, r: xp.sin(r) + x[j], new))

    return xp.fori_loop(0, 4, row, x)


def recurrent(xp, x):
    def cell(state, given):
        row, start = given
        new = xp.tanh(state * row + x[0])
        new = xp.dynamic_update_slice(new, xp.dynamic_slice(row, start, 2, 0) ** 2, 3 - start, 0)
        return new, {"state": new, "norm": (new * new).sum()}

    last, ys = xp.scan_loop(cell, x[1], (x, np.int32([1, 3, 0, 2])), reverse=True)
    return ys["state"] * ys["norm"][:, None] + last


def every_other_row(xp, x):
    if xp is gd:
        return gd.fori_loop(3, -1, lambda i, y: gd.sin(y) * x[i], x[0], step=-2)
    return xp.sin(xp.sin(x[0]) * x[3]) * x[1]


SMOOTH = {
    "max": lambda xp, x: x.max(axis=1) * x.min(),
    "max with ties": lambda xp, x: xp.concat([x, x]).max(axis=0) + xp.maximum(x, x[0]),
    "max with infinities": lambda xp, x: xp.where(x > -0.6, x, -inf).max(axis=1),
    "clip and abs": lambda xp, x: xp.clip(x, -0.5, 0.5) + abs(x) + xp.minimum(x, inf),
    "where": lambda xp, x: xp.where(x > 0, xp.log(xp.where(x > 0, x, 1.0)), x * x),
    "powers": lambda xp, x: x**2 + x**3.0 + abs(x) ** x + 2**x + xp.maximum(x, 0.0) ** 2.0,
    "remainders": lambda xp, x: x % 0.7 + 3 % x + x // 0.3 + xp.floor(x) + xp.sign(x) * x,
    "copysign": lambda xp, x: xp.copysign(x, x[::-1]),
    "halves": lambda xp, x: (x.astype(gd.bfloat16) * 2).astype(gd.float16).astype(f),
    "gather": lambda xp, x: x[K][:, K] * xp.take_along_axis(x, x.argmax(1)[:, None], axis=1).sum(),
    "set": lambda xp, x: x.at[K[1:4]].set(x[:3] ** 2).at[::2, ::-2].set(x[:2, :3]).at[1].set(x[2]),
    "add": lambda xp, x: x.at[K].add(x[K] ** 2).at[:, K].max(x[:, :5] + 0.1).at[K].min(0.2),
    "sort": lambda xp, x: xp.sort(x, axis=0) * xp.sort(x, descending=True),
    "scans": lambda xp, x: xp.cumsum(x, axis=1) * xp.cumprod(x, axis=0),
    "products with a zero": lambda xp, x: xp.prod(y := x - x[0, 0], axis=1) + xp.cumprod(y, 0).T,
    "multiply": lambda xp, x: (
        x.at[K[1:4]].multiply(x[:3]) if xp is gd else x.at[K[1:4]].set(x[K[1:4]] * x[:3])
    ),
    "pad": lambda xp, x: xp.pad(x, 2, "reflect") * xp.pad(x, 2, constant_values=1.5),
    "windows": lambda xp, x: xp.sliding_window_view(xp.roll(x, 2, 1), 3, axis=1).max(axis=-1),
    "matmul": lambda xp, x: xp.tanh(xp.tile(x, (1, 100)) @ xp.tile(x, (1, 100)).T / 600),
    "loops and branches": nested,
    "scan_loop and dynamic slices": recurrent,
    "a loop with a step": every_other_row,
}


def weighed(y):
    return (y * np.cos(np.arange(y.size, dtype=f)).reshape(y.shape)).sum()


@pytest.mark.parametrize("name", SMOOTH)
def test_values_and_gradients_are_those_of_jax_numpy(name):
    def both(function):
        return jax.jit(jax.vmap(jax.value_and_grad(jax.jit(lambda x: weighed(function(x))))))

    batch = np.stack([X, -X[::-1]])
    close(
        both(gd.to_jax(partial(SMOOTH[name], gd)))(batch), both(partial(SMOOTH[name], JNP))(batch)
    )


def test_every_function_has_its_first_and_second_derivatives():
    def functions(xp, x):
        singles = [getattr(xp, n)(x[k] + (n == "acosh")) for k, n in enumerate(INEXACT)]
        pairs = [getattr(xp, n)(x[~k], 2 - x[~k]) for k, n in enumerate(INEXACT_PAIRS)]
        return xp.stack(singles + pairs).sum()

    def slopes(function):
        return jax.jit(lambda x: jax.jvp(jax.grad(function), (x,), (jnp.ones_like(x),)))

    x = np.tile(f([0.1, 0.6]), (len(INEXACT + INEXACT_PAIRS), 1))
    close(slopes(gd.to_jax(partial(functions, gd)))(x), slopes(partial(functions, JNP))(x))


def test_guards_put_no_nan_in_a_gradient():
    def edges(x):
        flat = [x**0.0, x**2.0, gd.expm1(x), gd.log1p(x), gd.sinh(x), gd.atanh(x), gd.asin(x)]
        far = [gd.tanh(x + 1e30), gd.exp(x - inf), gd.erfc(x + 1e3), gd.logaddexp(x, -inf)]
        return gd.stack([*flat, *far, gd.hypot(x, 0.0), gd.logaddexp(x, x), gd.maximum(x, -inf)])

    slopes = jax.jit(jax.jacrev(gd.to_jax(edges)))(f(0))
    close(slopes, f([0, 0, 1, 1, 1, 1, 1, 0, 0, 0, 1, 0, 1, 1]))


@pytest.mark.parametrize(
    "name", ["gelu", "sigmoid", "softmax", "log_softmax", "logsumexp", "layer_norm"]
)
def test_layers_have_gradients_on_flat_and_steep_rows(name):
    plain = {
        "gelu": partial(jax.nn.gelu, approximate=False),
        "logsumexp": partial(jax.nn.logsumexp, axis=-1),
        "layer_norm": partial(jax.nn.standardize, algorithm="stable"),
    }.get(name) or getattr(jax.nn, name)
    ours = getattr(gd.nn, name)
    ours = gd.to_jax(partial(ours, axis=-1) if name == "logsumexp" else ours)
    x = np.stack([X[0], X[1] * 100, X[2] * 1e-20, X[3] * 0, X[0].round()])
    got, want = (jax.jit(jax.grad(lambda x, g=g: weighed(g(x))))(x) for g in (ours, plain))
    close(got, want)


def test_of_duplicate_updates_only_the_last_set_has_a_gradient():
    def updated(x, v):
        return gd.stack([x.at[K].set(v).sum(), x.at[K].multiply(v).sum()])

    by_x, by_v = jax.jacrev(gd.to_jax(updated), (0, 1))(f([1, 2, 3, 4]), f([2, 3, 0, 5, 7]))
    close(by_x, f([[0, 1, 0, 0], [3, 1, 0, 5]]))
    close(by_v, f([[0, 1, 0, 1, 1], [0, 1, 42, 4, 0]]))


def test_a_dynamic_slice_is_not_clamped():
    sliced = gd.to_jax(lambda x, start: gd.dynamic_slice(x, start, 4, axis=1))
    with pytest.raises(gd.InvalidArgument, match="a slice of 4 from 3 is out of range for axis 1"):
        sliced(X, np.int32(3))


def test_a_while_loop_has_vmap_and_forward_derivatives():
    def doubled(xp, x):
        return xp.while_loop(lambda x: x < 10, lambda x: x * x + 1, x)

    def both(g):
        return jax.vmap(lambda x: jax.jvp(g, (x,), (f(1),)))(f([0.5, 3, 20]))

    close(both(gd.to_jax(partial(doubled, gd))), both(partial(doubled, lax)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weights: object
    name: str = dataclasses.field(metadata={"static": True})


def test_pytrees_statics_and_captured_tensors():
    traces, resident = [], value(gd.run(gd.upload(X[0]), "llvm"))

    @gd.jit(static="power")
    def apply(layer, x, axis, *, power):
        traces.append(power + 0.0)
        y = (layer.weights["w"] * x + resident + X[1]).sum(axis=axis) ** power
        return {"y": y, "layer": Layer([y], layer.name), "nothing": None, "axis": axis}

    function = gd.to_jax(apply)
    for _ in range(2):
        got = function(Layer({"w": X}, "first"), jnp.asarray(X), 1, power=2.0)
    y = (X * X + X[0] + X[1]).sum(axis=1) ** 2
    close(got, {"y": y, "layer": Layer([y], "first"), "nothing": None, "axis": 1})
    assert isinstance(got["y"], jax.Array)
    assert traces == [2.0]
    with pytest.raises(gd.InvalidArgument, match="Tensor is not one"):
        gd.to_jax(gd.exp)(resident)
    with pytest.raises(gd.InvalidShape, match="inner sizes"):
        gd.to_jax(gd.matmul)(X, X)


def test_python_floats_and_positions_need_no_x64_mode():
    def step(x, rate):
        x = gd.fori_loop(0, 3, lambda i, x: x * (1 - rate) + x[i], x)
        return x[x.argmax(0), gd.arange(6)].sum(), (x.argmin(), (x > 0).sum(), rate * 2)

    def plain(x, rate):
        return lax.fori_loop(0, 3, lambda i, x: x * (1 - rate) + x[i], x).max(0).sum()

    function = gd.to_jax(step)
    want = value(gd.jit(step, on="cpu")(X, 0.1))
    for each in (function, jax.jit(function)):
        close(got := each(X, 0.1), want)
        assert [x.dtype for x in jax.tree.leaves(got)] == [f, np.int32, np.int32, f]
        close(jax.grad(each, (0, 1), has_aux=True)(X, 0.1)[0], jax.grad(plain, (0, 1))(X, 0.1))


@pytest.mark.parametrize("dtype", [gd.int64, gd.uint64, gd.float64])
def test_values_inside_keep_64_bits_when_transformed(dtype):
    def work(n):
        x = (n.astype(gd.int64) * -(2**33 + 1)).astype(dtype)
        folded = [x.sum(), x.max(), (-x).min(), x[:1].prod(), x[:2] @ n[:2].astype(dtype) % 2**40]
        placed = [x.at[K].add(x), x.at[K].max(x), x.at[K].min(x), x.at[K].set(x), x.at[::2].set(1)]
        ys = [*folded, *placed, gd.sort(x), x.cumsum(), x // 7, x % 2**35, x**1, abs(x), x[K]]
        ys += [x.argmax(), x.argmin(), gd.fori_loop(0, 2, lambda i, y: y + y[i], x)]
        whole = gd.concat([y.astype(gd.int64).reshape(-1) for y in ys])
        return gd.stack([whole >> 32, whole]).astype(gd.int32)

    batch = np.int32([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
    want = [value(gd.jit(work, on="cpu")(n)) for n in batch]
    assert_same(np.asarray(jax.jit(jax.vmap(jax.jit(gd.to_jax(work))))(batch)), want)


def test_random_numbers_are_the_same_as_on_any_interpreter():
    def draws(seed):
        key, other = gd.random.split(gd.random.fold_in(gd.random.key(7), seed))
        wide = gd.random.integers(other, (5,), 0, 2**40) >> 20
        return gd.random.bits(key, (5,)), gd.random.uniform(key, (5,)), wide

    got = jax.vmap(jax.jit(gd.to_jax(draws)))(np.int32([1, 2]))
    for seed in (1, 2):
        for a, b in zip(got, value(gd.jit(draws, on="cpu")(np.int32(seed))), strict=True):
            np.testing.assert_array_equal(a[seed - 1], b)


def test_64_bit_data_needs_the_x64_mode_and_says_so():
    def widened(x):
        return x.astype(gd.float64) / 3

    for function, x in [
        (widened, X),
        (widened, K),
        (lambda x: x.astype(f), X.astype(float)),
        (lambda x: gd.cond(x[0, 0] > 0, lambda: widened(x).astype(f), lambda: x), X),
    ]:
        with pytest.raises(gd.Unsupported, match=r"float64 .* JAX_ENABLE_X64=1"):
            gd.to_jax(function)(x)
    total = gd.to_jax(gd.sum)
    with pytest.raises(gd.Unsupported, match="4294967294 does not fit int32"):
        total(np.int32([2**31 - 1] * 2))
    with jax.enable_x64(True):
        assert_same(np.asarray(total(np.int32([2**31 - 1] * 2))), np.int64(2**32 - 2))
        third = gd.to_jax(widened)
        np.testing.assert_allclose(third(X), X.astype(float) / 3, rtol=1e-15)
        assert jax.grad(lambda x: third(x))(np.float64(1)) == 1 / 3


def lookup(x, k):
    return gd.fori_loop(0, 2, lambda i, total: total + x[k + i].sum(), x[0, 0])


def test_a_bad_index_fails_under_every_transformation():
    function, message = gd.to_jax(lookup), "index 4 is out of range for axis 0 of length 4"
    where = f"{__file__}:{inspect.getsourcelines(lookup)[1] + 1}"
    with pytest.raises(gd.InvalidArgument, match=message) as caught:
        function(X, np.int32(3))
    assert caught.value.where == where
    batched = jax.vmap(function, (None, 0))
    for each, k in [(function, 3), (jax.grad(function), 3), (batched, [0, 3, 9])]:
        with pytest.raises(Exception, match=message) as caught:
            jax.block_until_ready(jax.jit(each)(X, np.int32(k)))
        assert where in str(caught.value)
    with jax.checking_leaks():
        got = jax.jit(jax.vmap(gd.to_jax(lookup), (None, 0)))(X, np.int32([0, 2]))
    close(got, X[0, 0] + X.reshape(2, -1).sum(1))
    assert jax.jit(batched).lower(X, np.zeros(50, np.int32)).as_text().count("_callback(") == 1


def test_without_checks_a_gather_clamps_and_an_update_is_dropped():
    function = jax.jit(gd.to_jax(lambda x, k: (x[k], x.at[k].set(0.0)), check=False))
    xs = f([1, 2, 3]), np.int32([7, -7, -2])
    close(function(*xs), (f([3, 1, 2]), f([1, 0, 3])))
    assert "callback" not in function.lower(*xs).as_text()


def test_the_semantics_hold_under_jit():
    def traps(a, b, x):
        halves = [x.astype(each).astype(f) for each in (gd.float16, gd.bfloat16)]
        return (
            a // b,
            a % b,
            a >> b,
            a**b,
            x.astype(gd.int8),
            gd.minimum(x, -x),
            gd.sort(x),
            *halves,
        )

    xs = np.int32([-7, 3, -(2**31), 9]), np.int32([2, 0, -1, 40]), f([np.nan, 1e9, 0, 1 / 7])
    for got, want in zip(
        jax.jit(gd.to_jax(traps))(*xs), value(gd.jit(traps, "cpu")(*xs)), strict=True
    ):
        assert_same(np.asarray(got), want)


@short_and_long
def test_random_programs_can_be_transformed_without_the_x64_mode(request):
    """JAX's rules meet our 64-bit values outside that mode, and must neither fail nor warn."""

    def transform(seed):
        program = Program(seed, Features(float64=False))
        scalar, *arrays = program.arguments
        function = jax.jit(gd.to_jax(lambda xs: program(scalar, *xs)))
        xs = [np.stack([x, x]).astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays]

        def loss(t, xs):
            scaled = [x * t.astype(x.dtype) for x in xs]
            return sum(y.astype(f).sum() for y in function(scaled))

        has_while = "while[" in str(jax.make_jaxpr(function)([x[0] for x in xs]))
        derivative = jax.jacfwd if has_while else jax.grad
        return jax.jit(jax.vmap(derivative(loss), (None, 0))).lower(f(1), xs).out_info

    for seed in seeds(request, 10, 40_000_000):
        slopes = transform(seed)
        assert (slopes.shape, slopes.dtype) == ((2,), f), seed


SHARDED = """
import jax, numpy as np, gpudsl as gd
from jax.sharding import AxisType

def rows(x, w):
    y = gd.fori_loop(0, 2, lambda i, y: gd.tanh(y @ w) + w[i], x)
    return gd.cond(w[0, 0] > 0, lambda: gd.sort(y) + gd.cumsum(y, axis=1), lambda: gd.zeros_like(y))

def plain(x, w):
    return gd.exp(x @ w).sum(axis=1)

random = np.random.default_rng(0)
x, w = random.standard_normal((8, 5), np.float32), random.random((5, 5), np.float32)
close = lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)
for f in (rows, plain):
    want, function = gd.jit(f, on="cpu")(x, w).unwrap(), gd.to_jax(f)
    slope = jax.grad(lambda w, x: function(x, w).sum())
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("rows",), (kind,))
        spread = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
        got = jax.jit(function)(spread, w)
        close(got, want)
        close(function(spread, w), want)
        if kind == AxisType.Auto or f is plain:
            assert [len(each.data) for each in got.addressable_shards] == [2] * 4, (f, kind)
        with jax.set_mesh(mesh):
            found = jax.jit(slope)(w, spread)
        close(found, slope(w, x))
        local = jax.shard_map(
            function, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows")
        )
        close(jax.jit(local)(spread, w), want)

def layers(x, w):
    y = gd.nn.conv1d(x[:, None], w[:, None], padding=2).sum(axis=1) / w[0]
    return gd.custom_vjp(lambda y, w: gd.sin(y @ w), lambda xs, _, g: (g, xs[0].T @ g))(y / 9, w)

function, mesh = gd.to_jax(layers), jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))
local = jax.shard_map(function, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))
slopes = gd.jit(gd.grad(lambda w, x: layers(x, w).sum()), on="cpu")(w, x).unwrap()
with jax.set_mesh(mesh):
    spread = jax.device_put(x, jax.P("rows"))
    for each in (function, local):
        close(jax.jit(jax.grad(lambda w, x: each(x, w).sum()))(w, spread), slopes)

devices = gd.run(gd.list_devices(), "jax").unwrap()
session = gd.run(gd.open_session("jax", devices[-1].id)).unwrap()
close(gd.jit(plain, on=session)(x, w).unwrap(), want)
print(len(devices))
"""


@pytest.mark.sweep
def test_sharding_over_host_devices():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-W", "error", "-c", SHARDED]
    done = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True)
    assert done.stdout == "4\n", done.stderr


def test_a_kernel_has_the_gradient_of_the_path_taken_and_can_fail_under_jit():
    def root(x):
        assert x < 100
        if x > 0:
            return gd.sqrt(x)
        return 0.0

    slope = jax.jit(jax.grad(gd.to_jax(lambda x: gd.map(root, x).sum())))
    np.testing.assert_array_equal(slope(np.float32([-1, 0, 4])), [0, 0, 0.25])
    with pytest.raises(Exception, match="assert"):
        slope(np.float32([1, 200, 4])).block_until_ready()


def test_another_librarys_array_is_read_on_the_host_and_refused_on_cuda():
    double = gd.to_jax(lambda x: x * 2)
    assert_same(np.asarray(double(Foreign(X, PINNED))), X * 2)
    with pytest.raises(gd.InvalidArgument, match=r"Foreign is on a CUDA device.*jnp.from_dlpack"):
        double(Foreign(X, ON_CUDA))
