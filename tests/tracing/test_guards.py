"""When `jit` keeps a trace, and when it drops one."""

import collections
import dataclasses
import functools
import gc
import importlib
import sys
import types
import weakref

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.tracing.trace import trace

X = np.ones(2)
SCALE, CALLS, TABLE = 1.0, 0, None


def scaled(x):
    return x * SCALE


@gd.kernel
def scaled_element(x):
    return x * SCALE


def recursive(x, depth=2):
    return recursive(x, depth - 1) if depth else scaled(x)


class Model:
    def apply(self, x):
        return x * SCALE

    def indirect(self, x):
        return self.apply(x)

    __call__ = apply


JITTED, PARTIAL, METHOD, MODEL = gd.jit(scaled), functools.partial(scaled), Model().apply, Model()
LAYERS = {"all": [scaled]}
HELPERS = types.ModuleType("helpers")
HELPERS.scaled = scaled
NAMESPACE, QUEUE, SET = types.SimpleNamespace(f=scaled), collections.deque([scaled]), {scaled}

READERS = {
    "itself": scaled,
    "a helper": lambda x: recursive(x),
    "nested code": lambda x: gd.stack([(lambda y: y * SCALE)(row) for row in x]),
    "a loop's body": lambda x: gd.fori_loop(0, 1, lambda _, y: y * SCALE, x),
    "a kernel": lambda x: gd.map(scaled_element, x),
    "a jit function": lambda x: JITTED.fn(x),
    "a partial": lambda x: PARTIAL(x),
    "a bound method": lambda x: METHOD(x),
    "a callable object": MODEL,
    "a default": lambda x, f=scaled: f(x),
    "a keyword default": lambda x, *, f=scaled: f(x),
    "a container": lambda x: LAYERS["all"][0](x),
    "a deque": lambda x: QUEUE[0](x),
    "a set": lambda x: next(iter(SET))(x),
    "a namespace": lambda x: NAMESPACE.f(x),
    "a method": lambda x: MODEL.indirect(x),
    "a class": lambda x: Model().indirect(x),
    "a module": lambda x: HELPERS.scaled(x),
}


def rebind(monkeypatch, **names):
    for name, value in names.items():
        monkeypatch.setitem(globals(), name, value)


def counting(f, **options):
    traces = []
    return gd.jit(lambda *args: traces.append(None) or f(*args), on="cpu", **options), traces


@pytest.mark.parametrize("reader", READERS)
def test_a_rebound_global_is_seen_by_every_kind_of_call(reader, monkeypatch):
    f = gd.jit(READERS[reader], on="cpu")
    program = f.program(X).flat_map(gd.download)
    for scale in (1.0, 2.0, 3.0):
        rebind(monkeypatch, SCALE=scale)
        outcomes = f(X), f(X), f([1.0, 1.0, 1.0]), gd.run(program)
        assert [outcome.unwrap()[0] for outcome in outcomes] == [scale] * 4


@pytest.mark.parametrize("g", [scaled, JITTED, PARTIAL, METHOD, functools.partial(JITTED)])
def test_a_function_that_is_passed(g, monkeypatch):
    apply, traces = counting(lambda f, x: f(x))
    for scale in (1.0, 1.0, 2.0, 2.0):
        rebind(monkeypatch, SCALE=scale)
        assert apply(g, X).unwrap()[0] == scale
    assert len(traces) == 2


def test_a_jit_argument_still_has_fn():
    for static in ((), "f"):
        assert gd.jit(lambda f, x: f.fn(x), "cpu", static=static)(JITTED, X).unwrap()[0] == 1


def test_to_jax_sees_a_rebound_global(monkeypatch):
    pytest.importorskip("jax")
    f = gd.to_jax(scaled)
    for scale in (1.0, 2.0):
        rebind(monkeypatch, SCALE=scale)
        assert f(X.astype(np.float32))[0] == scale


def test_a_cell_is_compared_by_type_and_bits():
    k = None
    f, traces = counting(lambda x: x if k is None else x * gd.asarray(k))
    counts = []
    for text in ["1.5", "1.5", "1", "True", "0.0", "-0.0", "(1, 2.5)", "(1, 2.5)", "(1.0, 2.5)"]:
        k = eval(text)  # A new object each time.
        assert f(X).unwrap().tobytes() == (X * k).tobytes()
        counts.append(len(traces))
    assert counts == [1, 1, 2, 3, 4, 5, 6, 6, 7]
    k = np.full(2, 7.0)
    assert f(X).unwrap()[0] == 7
    k = None  # As a dead weak reference gives.
    assert f(X).unwrap()[0] == 1


def test_counters_do_not_retrace_for_ever(monkeypatch):
    rebind(monkeypatch, CALLS=0)
    count = 0

    def f(x):
        global CALLS
        nonlocal count
        CALLS, count = CALLS + 1, count + 1
        return x

    for each in [gd.jit(f, "cpu"), gd.jit(f, "cpu")] * 3:
        each(X).unwrap(), each(X[:1]).unwrap()
    assert (CALLS, count) == (4, 4)


def test_a_name_that_is_initialised_on_first_use_is_watched(monkeypatch):
    def g(x):
        global TABLE
        TABLE = np.full(2, 2.0) if TABLE is None else TABLE
        return x * TABLE

    rebind(monkeypatch, TABLE=None)
    f, traces = counting(g)
    assert (f(X).unwrap()[0], f(X).unwrap()[0], len(traces)) == (2, 2, 1)
    rebind(monkeypatch, TABLE=X)
    assert f(X).unwrap()[0] == 1


def test_clear_cache_shows_a_change_in_place():
    weights = np.ones(2)
    f = gd.jit(lambda x: x * weights, "cpu")
    f(X), f(X)
    weights[0] = 5
    f.clear_cache()
    assert f(X).unwrap()[0] == 5


def test_the_guard_has_one_check_for_each_of_the_users_names():
    def checks(f):
        return len(trace(f, (X,))[0].guard.checks)

    assert checks(gd.exp) == 0
    assert checks(READERS["a helper"]) == len(["recursive", "scaled", "SCALE"])
    assert checks(lambda x: gd.nn.softmax(np.sum(scaled(x)) * x * SCALE)) == 4


def closure(w):
    def f(x, depth=1):
        return f(x, 0) if depth else x + w

    return f


class Holder:
    def __init__(self, w):
        self.w = w

    def add(self, x):
        return x + self.w


@pytest.mark.parametrize(
    "make",
    [
        closure,
        lambda w: functools.partial(gd.add, w),
        lambda w: functools.partial(closure(w), depth=0),
        lambda w: Holder(w).add,
        lambda w: gd.jit(closure(w)),
    ],
)
def test_a_trace_goes_with_its_function_argument(make):
    apply, weights = gd.jit(lambda f, x: f(x), "cpu"), np.ones(2)
    alive = weakref.ref(weights)
    assert apply(make(weights), X).unwrap()[0] == 2
    del weights
    gc.collect()
    assert alive() is None
    assert apply._traces._entries.items() == []


def test_a_guard_does_not_keep_an_old_value_alive():
    weights = np.ones(2)
    f, alive = gd.jit(lambda x: x + weights, "cpu"), weakref.ref(weights)
    f(X).unwrap()
    weights = np.zeros(2)
    assert alive() is None


def test_equal_partials_and_methods_share_a_trace():
    apply, traces = counting(lambda f, x: f(x))
    for _ in range(3):
        for f in (functools.partial(gd.sum, axis=0), functools.partial(gd.add, 1), MODEL.apply):
            apply(f, X).unwrap()
    assert len(traces) == 3
    assert apply(np.negative, X).unwrap()[0] == -1
    assert apply(np.sum, X).unwrap() == 2


@dataclasses.dataclass(frozen=True)
class Options:
    value: object


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: frozenset({x}),
        lambda x: [frozenset({(2, frozenset({x}))})],
        lambda x: frozenset({Options(x)}),
        lambda x: {x: 2},
        lambda x: {(x, "a"): 2},
        lambda x: {Options(x): 2},
        lambda x: functools.partial(print, end=x),
    ],
)
def test_equal_static_values_of_other_types_have_their_own_traces(wrap):
    traces = []
    f = gd.jit(lambda c: traces.append(None), "cpu", static="c")
    values = [1, 1.0, True, np.float32(1), 0.0, -0.0, 0j, -0j]
    for x in values * 2:
        f(wrap(x)).unwrap()
    assert len(traces) == len(values)


def test_an_installed_package_is_followed_in_full_only_from_its_own_functions(
    tmp_path, monkeypatch
):
    (folder := tmp_path / "site-packages" / "installed").mkdir(parents=True)
    (folder / "far.py").write_text("K = 1\ndef far(x):\n    return x * K")
    (folder / "__init__.py").write_text("from .far import far as g\ndef near(x):\n    return g(x)")
    monkeypatch.syspath_prepend(folder.parent)
    near = importlib.import_module("installed").near
    f = gd.jit(near, "cpu")
    f(X).unwrap()
    sys.modules["installed.far"].K = 2
    assert f(X).unwrap()[0] == 2
    monkeypatch.setitem(globals(), "TABLE", near)
    assert len(trace(lambda x: TABLE(x), (X,))[0].guard.checks) == len(["TABLE", "g"])


@pytest.mark.parametrize(
    ("statement", "expression"),
    [
        ("import project.config", "project.config.K"),
        ("import project.config as config", "config.K"),
        ("from project.config import K", "K"),
        ("from project.config import factor", "factor()"),
        ("from .. import config", "config.K"),
        ("from ..config import K", "K"),
    ],
)
def test_a_module_that_the_function_imports_itself(statement, expression, tmp_path, monkeypatch):
    (folder := tmp_path / "project" / "models").mkdir(parents=True)
    (folder.parent / "config.py").write_text("K = 1\ndef factor():\n    return K")
    (folder / "dense.py").write_text(f"def f(x):\n    {statement}\n    return x * {expression}")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        f, traces = counting(importlib.import_module("project.models.dense").f)
        for scale in (1, 1, 2, 2):
            if traces:  # The first trace is what imports it.
                sys.modules["project.config"].K = scale
            assert f(X).unwrap()[0] == scale
        assert len(traces) == 2
    finally:
        for name in [x for x in sys.modules if x.partition(".")[0] == "project"]:
            del sys.modules[name]
