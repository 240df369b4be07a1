"""What is particular to the `jax` interpreter. Its answers are the conformance suite's to check."""

import inspect
import subprocess
import sys
import typing

import jax
import numpy as np
import pytest

import gpudsl as gd
from gpudsl.graph import primitives
from gpudsl.graph.scalar_ops import SCALAR_OPS
from gpudsl.interpreters import JAX
from gpudsl.interpreters.jax import device, lowering, partitions, scalars
from gpudsl.testing.conformance.concurrency import stopped_by_ctrl_c
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject, value
from tests.fuzz.harness import fuzz, seeds, short_and_long

X = np.arange(8, dtype=np.float32)


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_there_is_a_rule_for_everything():
    assert set(SCALAR_OPS) - set(scalars.RULES) == set()
    rules = inspect.getsource(lowering.Lowering._step)
    kinds = [each.__name__ for each in typing.get_args(primitives.Primitive)]
    assert [name for name in kinds if f"case p.{name}(" not in rules] == []


def test_jax_is_loaded_on_first_use_and_its_absence_is_explained():
    output = python("""
import sys
import gpudsl as gd
from gpudsl.cli.doctor import examine
from gpudsl.interpreters import JAX
JAX(cache=False)
assert "jax" not in sys.modules
sys.modules["jax"] = None
print(repr(gd.run(gd.pure(1), "jax").failure()))
print(repr(gd.explain(gd.exp, [1.0], on="jax").failure()))
try:
    gd.to_jax(gd.exp)
except gd.GPUError as error:
    print(repr(error))
assert examine("jax").status == "unavailable"
assert gd.run(gd.active_backend(), ["jax", "cpu"]).unwrap() == "cpu"
""")
    assert output.count("DeviceUnavailable") == output.count("pip install jax") == 3


def test_the_callers_configuration_is_neither_changed_nor_obeyed():
    def work(x, n):
        return x[:, None] / x + n[0], n * 2**40, x[n]

    xs = np.float64([0, 1 / 3]), np.int64([1, -2])
    before, expected = dict(jax.config.values), value(gd.jit(work, on="cpu")(*xs))

    def check(_=None):
        for pair in zip(Subject(JAX(cache=False))(work, *xs), expected, strict=True):
            assert_same(*pair)

    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
        jax.disable_jit(),
        jax.transfer_guard("disallow"),
    ):
        check()
    jax.jit(check)(1)
    assert jax.config.values == before
    assert jax.numpy.asarray(1.5).dtype == np.float32


@pytest.fixture
def compiled(monkeypatch):
    """Each program that reaches XLA, starting from an empty cache."""
    device.PROGRAMS.clear()
    made, partition = [], partitions.Partition
    monkeypatch.setattr(
        partitions, "Partition", lambda *what: made.append(partition(*what)) or made[-1]
    )
    return made


def test_no_partition_has_very_many_operands(compiled):
    x = gd.asarray(X)
    for _ in range(600):
        x = x + 0.5  # Each float is an operand of its own.
    assert_same(gd.run(gd.download(x), "jax").unwrap(), X + 300)
    assert max(len(each.compiled.args_info[0]) for each in compiled) < 300


def test_cache(compiled):
    for cache, total in [(True, 1), (True, 1), (False, 3)]:
        f = gd.jit(lambda x, s: x * s, on=JAX(cache=cache))
        for s in (2.0, 3.0):
            assert_same(value(f(X, s)), X * s)
        assert len(compiled) == total


def test_explain_gives_the_memory_limit_that_a_call_needs():
    def f(x):
        return gd.sort(x @ x).sum(axis=0)

    x = np.ones((64, 64), np.float32)
    plan = value(gd.explain(f, gd.Spec(x.shape, x.dtype), on="jax"))
    (kernel,) = plan.kernels
    assert (plan.backend, kernel.emitter) == ("jax", "xla")
    assert " sort(" in kernel.source
    assert plan.peak_bytes > 2 * x.nbytes
    assert_same(value(gd.jit(f, on=JAX(memory_limit=plan.peak_bytes))(x)), x[0] * 4096)
    refusal = gd.jit(f, on=JAX(memory_limit=plan.peak_bytes - 1))(x).failure()
    assert isinstance(refusal, gd.OutOfMemory)
    assert isinstance(gd.explain(f, x, on="jax", arch="sm_90").failure(), gd.InvalidArgument)


def test_a_loop_compiles_once_and_makes_many_trips_in_a_call(monkeypatch):
    calls, call = [], partitions.Partition.__call__
    monkeypatch.setattr(
        partitions.Partition, "__call__", lambda *xs: calls.append(xs[0]) or call(*xs)
    )
    monkeypatch.setattr(partitions, "_SECONDS_IN_A_CALL", 1e9)
    count = gd.jit(lambda n: gd.while_loop(lambda i: i < n, lambda i: i + 1, n * 0), on="jax")
    assert value(count(np.int32(200_000))) == 200_000
    assert len(set(calls)) == 2
    assert len(calls) == 1 + 4  # Of 1, 64, 4096 and the remaining trips.


def test_positions_among_bytes_down_a_column():
    x = np.random.default_rng(0).integers(-7, 8, (31, 64, 4)).astype(np.uint8)
    assert_same(Subject("jax")(lambda x: x.argmin(axis=0), x), x.argmin(axis=0))


def forever(x):
    return gd.while_loop(lambda x: x[0] == x[0], lambda x: x + 1, x)


ENDLESS = {
    "a while loop": forever,
    "a fixed number of trips": lambda x: gd.fori_loop(0, 2**60, lambda _, x: gd.sin(x), x),
    "inside a loop": lambda x: gd.fori_loop(0, 2, lambda _, x: forever(x), x),
    "inside a branch": lambda x: gd.cond(x[1] > 0, forever, gd.negative, x),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_an_endless_loop(name):
    value(gd.explain(ENDLESS[name], X, on="jax"))  # So that the signal does not land in a compile.
    with stopped_by_ctrl_c(during=partitions.Partition.__call__):
        gd.jit(ENDLESS[name], on="jax")(X)
    assert_same(value(gd.jit(gd.negative, on="jax")(X)), -X)


@short_and_long
def test_random_programs_in_small_partitions(request, monkeypatch):
    monkeypatch.setattr(partitions, "_MOST_STEPS", 25)
    monkeypatch.setattr(partitions, "_MOST_WORK", 0)
    fuzz(request, JAX(cache=False), seeds(request, 8, 30_000_000))
