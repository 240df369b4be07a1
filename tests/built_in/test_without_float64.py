"""`float64=False`: every interpreter then accepts and refuses what Metal does."""

import pickle

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import testing
from gpudsl.base.text import source_at
from gpudsl.graph.primitives import Parameter
from gpudsl.interpreters import CPU, LLVM, Interpreter
from gpudsl.runtime.registry import lookup
from gpudsl.testing.conformance import test_float64 as conformance
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject, value
from gpudsl.testing.conformance.test_float64 import BRING_IT_IN, N, X
from tests.fakes import Fake, Single
from tests.reports.test_widening import IDIOMS

f32 = np.float32
DATA = np.float64([1, 2, 3]) / 3


@pytest.fixture
def single(interpreter):
    """`interpreter` with the option."""
    fixed = {"simulate": True} if interpreter.endswith("-sim") else {}
    return type(lookup(interpreter))(float64=False, **fixed)


def refusal(result):
    error = result.failure()
    assert isinstance(error, gd.Unsupported)
    return error.where, error.message.partition(", and ")[2].rpartition(", or ")[0]


def test_it_refuses_what_metal_does_on_the_same_line(single):
    assert "float64=False" in repr(pickle.loads(pickle.dumps(single)))
    assert np.dtype(np.float64) not in single.dtypes()
    for f in [*BRING_IT_IN.values(), *(x.function for x in IDIOMS.values())]:
        on_metal = refusal(gd.explain(f, X, N, on="metal", arch="apple9"))
        assert refusal(gd.explain(f, X, N, on=single)) == on_metal
        assert refusal(gd.jit(f, on=single)(X, N)) == on_metal
    for program in (gd.upload(DATA), gd.compute(gd.asarray(DATA))):
        assert "PREFER_F32" in refusal(gd.run(program, single))[1]


def test_it_runs_what_metal_does(single):
    subject = Subject(single)
    conformance.test_python_floats_need_no_float64(subject)
    conformance.test_packed_float64_is_computed_in_the_widest_type_there_is(subject)


def looping(x, at, s):
    def body(_, y):
        y = gd.cond(y[0] > s, lambda: y * (s / 3), lambda: y + (1 - s))
        return y + y[at]

    return gd.fori_loop(0, 3, body, x * (s + 1))


def test_the_hosts_scalars_reach_bodies_and_a_failure_there_keeps_its_line(single):
    f, oracle = (gd.jit(looping, on=on) for on in (single, "cpu"))
    for s in (0.1, 7.0):
        assert_same(value(f(X, N[2], s)), value(oracle(X, N[2], s)))
    want = oracle(X, N[4], 0.1).failure()
    for got in (f(X, N[4], 0.1), gd.run(f.program(X, N[4], 0.1).flat_map(gd.download))):
        assert (got.failure(), got.failure().where) == (want, want.where)


@pytest.mark.parametrize("name", IDIOMS)
def test_the_refusal_names_the_line_that_brought_it_in_and_its_advice_works(name):
    idiom, target = IDIOMS[name], CPU(float64=False)
    where, problem = refusal(gd.jit(idiom.function, on=target)(X, N))
    assert (idiom.origin in source_at(where), idiom.advice in problem) == (True, True)
    assert value(gd.jit(idiom.mended, on=target)(X, N)).dtype == f32


def test_the_option_shares_no_cache_entry_and_a_list_steps_down():
    f, packed = (
        gd.jit(lambda x: x / 3),
        value(gd.run(gd.upload(DATA, pack=gd.PackMode.PREFER_F32), "cpu")),
    )
    for _ in range(2):
        wide, narrow = (
            value(gd.run(f.program(packed).flat_map(gd.download), LLVM(float64=allowed)))
            for allowed in (True, False)
        )
        assert_same(wide, f32(DATA).astype(float) / 3)
        assert_same(narrow, (f32(DATA) / 3).astype(float))
    assert_same(value(gd.jit(f, on=[LLVM(float64=False), "cpu"])(DATA)), DATA / 3)


def test_a_third_partys_interpreter_has_the_option_if_it_passes_it_on():
    graphs = []
    Interpreter.__init__(target := Fake(compile=graphs.append), float64=False)
    f = gd.jit(looping, on=target)
    assert_same(value(f(X, N[2], 0.1)), value(gd.jit(looping, on="cpu")(X, N[2], 0.1)))
    (graph,) = graphs
    assert not any(step.dtype == np.float64 for _, step, _ in graph.nested())
    assert not any(path[1:] and type(x.op) is Parameter for path, x, _ in graph.nested())
    Interpreter.__init__(plain := Fake())
    assert "float64" not in repr(plain)


def test_graphs_that_become_equal_keep_their_own_lines():
    def first(x, at, s):
        y = x * (1 - s)
        return y[at]

    def second(x, at, s):
        y = x * (1 - s / 3 + s * s)
        return y[at]

    for f in (first, second):
        error = gd.jit(f, on=LLVM(float64=False))(X, N, 0.5).failure()
        assert error.where == f"{__file__}:{f.__code__.co_firstlineno + 2}"


@pytest.mark.parametrize("interpreter", ["llvm", "cuda-sim"], indirect=True)
def test_plans_and_profiles_have_the_users_lines_and_no_float64(single):
    f, args = gd.jit(gd.scope("loop")(looping)), (X, N[2], 0.1)
    plan, found = value(gd.explain(f, *args, on=single)), gd.profile(f.program(*args), single)
    assert not any("float64" in x.loops for x in plan.kernels)
    assert {x.scope for x in plan.kernels if x.steps} == {"loop"}
    assert "return y + y[at]" in map(source_at, found.by_line())
    assert {x.where for x in found.spans if "gather" in x.name} == {
        x.where for x in plan.kernels if "gather" in x.summary
    }


def test_gradients_check_and_the_doubles():
    def loss(x, s):
        return (gd.tanh(x * (1 - s)) ** 2.0).sum()

    target, x = LLVM(float64=False), f32([0.5, -1, 2])
    assert testing.check(gd.jit(gd.grad(loss)).program(x, 0.1), target).ok
    packed = gd.upload(DATA, pack=gd.PackMode.PREFER_F32).map(lambda x: gd.exp(x / 7))
    assert testing.check(packed, target).ok
    wide = gd.jit(gd.grad(lambda x: gd.tanh(x / np.sqrt(3)).sum())).program(x)
    assert refusal(gd.run(wide, testing.Recording(target))) == refusal(gd.run(wide, Single()))


def test_a_resident_product_is_prepacked_and_a_warm_call_takes_new_scalars():
    target, x = LLVM(float64=False), np.ones((32, 256), f32)
    w = value(gd.run(gd.upload(np.ones((256, 256), f32)), target))
    f, direct = gd.jit(lambda x, w, s: x @ w * (s / 2), target), gd.jit(gd.multiply, target)
    for s in (1.0, 2.0, 3.0):
        assert value(f(x, w, s))[0, 0] == 128 * s
        assert_same(value(direct(X, s)), X * s)


def decay(cache, at, s):
    return cache.at[at].set(cache[at] * (1 - s))


@pytest.mark.parametrize("is_bundled", [False, True])
def test_updates_stay_in_place_and_a_bundle_compiles_nothing(is_bundled, compiles):
    cache, target = np.ones((1024, 256), f32), LLVM(float64=False)
    f = gd.jit(decay, target)
    if is_bundled:
        f = value(gd.load(value(gd.build(decay, cache, N[0], 0.5, target="llvm")), target))
    old = value(gd.run(gd.upload(cache), target))
    compiles.clear()
    found = gd.profile(f.program(old, N[0], 0.25), target)
    assert sum(x.nbytes for x in found.spans) < cache.nbytes / 10
    assert not (is_bundled and compiles)
    got = value(gd.run(gd.download([value(found.result)[3, 0], old[3, 0]]), target))
    assert got == [0.75, 1]


def test_a_bundle_that_needs_float64_is_refused():
    f = BRING_IT_IN["a NumPy scalar"]
    loaded = value(gd.load(value(gd.build(f, X, N, target="llvm")), LLVM(float64=False)))
    assert refusal(loaded(X, N))[0] == f"test_float64.py:{f.__code__.co_firstlineno}"
