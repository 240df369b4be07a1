"""`scope`: where a name goes, and how the reports group and fold by it."""

import asyncio
import contextlib
import json
import pickle
import threading

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base.location import caller, open_path, scope_of
from gpudsl.effects.do_bodies import suspension
from gpudsl.reports.folding import folded_scopes
from gpudsl.reports.profile import Profile, Span
from tests.reports.test_profile import texts

X, W = np.ones((8, 16), np.float32), np.full((16, 16), 0.01, np.float32)


def operations(f, *args):
    """The scope of each operation, as the oracle plans it."""
    kernels = gd.explain(f, *args, on="cpu").unwrap().kernels
    return {(x.summary.partition(" = ")[2].split(" %")[0], x.scope) for x in kernels}


def scopes_of(name, f, *args):
    return {scope for op, scope in operations(f, *args) if f"'{name}'" in op}


def kernel_scopes(program, on="llvm"):
    found = gd.profile(program, on)
    found.result.unwrap()
    return [y for x, y in zip(found.spans, found.scopes, strict=True) if x.kind == "kernel"]


@gd.scope("inner")
def inner(x):
    """Its docstring."""
    return gd.sin(x)


def test_scopes_nest_and_end_with_their_blocks():
    again = gd.scope("a")

    def f(x):
        with again, again:
            x = inner(gd.exp(x))
        with contextlib.suppress(KeyError), again:
            raise KeyError
        return gd.cos(x)

    assert [scopes_of(op, f, X) for op in ("exp", "sin", "cos")] == [{"a/a"}, {"a/a/inner"}, {""}]
    assert (inner.__name__, inner.__doc__) == ("inner", "Its docstring.")
    assert isinstance(gd.jit(inner)(X, X).failure(), gd.InvalidArgument)


@pytest.mark.parametrize("name", ["", " ", "a/", "a//b", 3, None, inner])
def test_bad_names(name):
    with pytest.raises(gd.InvalidArgument, match="scope takes a name"):
        gd.scope(name)


def test_what_cannot_be_decorated():
    async def items():
        yield 1

    for f in (items, 3):
        with pytest.raises(gd.InvalidArgument, match="decorates a function"):
            gd.scope("a")(f)


THROUGH = {
    "jit": lambda x: gd.jit(inner)(x).unwrap(),
    "fori_loop": lambda x: gd.fori_loop(0, 3, lambda _, y: inner(y), x),
    "scan_loop": lambda x: gd.scan_loop(lambda c, y: (c, inner(y)), 0.0, x)[1],
    "cond": lambda x: gd.cond(x.sum() > 0, inner, gd.exp, x),
    "vmap": gd.vmap(inner),
    "checkpoint": gd.checkpoint(inner),
}


@pytest.mark.parametrize("name", THROUGH)
def test_a_scope_is_kept_through_tracing_and_its_gradient(name):
    f = gd.scope("outer")(THROUGH[name])
    assert scopes_of("sin", f, X) == {"outer/inner"}
    gradient = gd.scope("train")(gd.grad(lambda x: f(x).sum()))
    assert scopes_of("cos", gradient, X) == {"train/outer/inner"}


def test_a_fused_kernel_belongs_to_the_scope_with_most_of_its_work():
    def f(x, w):
        with gd.scope("product"):
            x = x @ w
        with gd.scope("after"):
            return x * 2 + 1 - x * x

    (kernel,) = gd.explain(f, X, W, on="llvm").unwrap().kernels
    assert kernel.scope == "product"


@pytest.mark.parametrize("interpreter", ["cpu", "llvm", "cuda-sim"], indirect=True)
def test_one_trace_and_one_compile_serve_every_scope(interpreter):
    traces = []
    f = gd.jit(lambda x: traces.append(x) or inner(x))
    calls = [gd.scope(name)(f.program)(X) for name in "ab"]
    assert kernel_scopes(gd.sequence([*calls, f.program(X)]), interpreter) == [
        "a/inner",
        "b/inner",
        "inner",
    ]
    assert len(traces) == 1
    found = gd.profile(gd.jit(gd.scope("c")(lambda x: gd.sin(x))).program(X), interpreter)
    assert [x.name for x in found.spans if x.kind == "compile"] == ["cached"]


def test_lazy_tensors_keep_their_own_scopes_wherever_they_are_computed():
    x = gd.asarray(X)
    with gd.scope("a"):
        programs = [gd.download(y) for y in (inner(x), gd.scope("b")(gd.sin)(x))]
    outside = gd.sin(x)
    programs.append(gd.scope("c")(gd.download)(outside))
    programs.append(gd.download(pickle.loads(pickle.dumps(inner(x)))))
    assert kernel_scopes(gd.sequence(programs)) == ["a/inner", "a/b", "", "inner"]


def test_an_errors_line_is_plain():
    def f(x, at):
        return gd.vmap(lambda k: x[k])(at)

    plain, scoped = (gd.jit(g, "llvm")(X, [99]).failure() for g in (f, gd.scope("a")(f)))
    assert (type(scoped.where), scoped.where, str(scoped)) == (str, plain.where, str(plain))
    assert gd.aot.serialize(gd.scope("a")(f), X, [99]).unwrap()


def sine():
    return gd.download(gd.sin(gd.asarray(X)))


def test_a_deferred_callback_runs_in_the_scope_that_built_it():
    with gd.scope("a"):
        programs = [
            gd.defer(sine),
            gd.upload(X).map(gd.sin).flat_map(gd.download),
            gd.fail(gd.Other()).recover(lambda _: sine()),
            gd.traverse(lambda _: sine(), [1]),
            gd.parallel([gd.defer(sine)]),
            gd.Stream.of([X]).through(gd.jit(gd.sin).program).prefetch(1).drain(),
        ]
    assert kernel_scopes(gd.sequence([*programs, gd.defer(sine)])) == ["a"] * 6 + [""]


def test_do_bodies():
    def body():
        yield from sine()
        with gd.scope("block"):
            yield from gd.GPUSuccess(None)
            yield from gd.do(lambda: (yield from sine()))()
        yield from sine()

    a = gd.scope("a")
    for f in (a(gd.do(body)), gd.do(a(body))):
        assert kernel_scopes(f().flat_map(lambda _: sine())) == ["a", "a/block", "a", ""]
        assert open_path() == ""


def test_a_decorated_body_takes_failures_and_its_cleanup_is_seen():
    @gd.scope("a")
    def body():
        try:
            yield from gd.fail(gd.Other())
        except gd.Other:
            return open_path()
        finally:
            yield from gd.pure(None)

    assert gd.run(gd.do(body)(), "cpu").unwrap() == "a"
    next(suspended := body())
    assert not suspension(suspended)[1]
    suspended.send(None)
    assert suspension(suspended)[1]  # So the run loop shields it from cancellation.
    assert list(suspended) == []


def test_a_suspended_generator_keeps_its_scopes_to_itself():
    def items():
        with gd.scope("source"):
            yield open_path()
            yield open_path()

    assert [(x, open_path()) for x in gd.scope("a")(items)()] == [("a/source", "")] * 2
    stream = gd.Stream.of(items).map(lambda x: (x, open_path()))
    assert gd.run(stream.collect(), "cpu").unwrap() == [("source", "")] * 2


def test_a_plain_generator_may_leave_its_scope_out_of_turn():
    def items():
        with gd.scope("early"):
            yield

    next(suspended := items())
    with gd.scope("late"):
        suspended.close()
        assert open_path() == "late"
    assert open_path() == ""


def test_threads_and_tasks_have_scopes_of_their_own():
    seen, barrier = {}, threading.Barrier(2)

    def on_thread(name):
        with gd.scope(name):
            barrier.wait(60)
            seen[name] = scope_of(caller())
            barrier.wait(60)

    @gd.scope("task")
    async def in_task(name):
        with gd.scope(name):
            await asyncio.sleep(0)
            seen[name] = (await gd.run_async(gd.defer(open_path), "cpu")).unwrap()

    async def both():
        await asyncio.gather(in_task("c"), in_task("d"))

    (thread := threading.Thread(target=on_thread, args=["a"])).start()
    on_thread("b")
    thread.join()
    asyncio.run(both())
    assert seen == {"a": "a", "b": "b", "c": "task/c", "d": "task/d"}


NAMINGS = {
    "layer": lambda _: gd.scope("layer"),
    "layer 0-29": lambda number: gd.scope(f"layer {number}"),
    "": lambda _: contextlib.nullcontext(),
}


def transformer(x, weights, naming):
    for number, w in enumerate(weights):
        with naming(number):
            x = gd.nn.attention(x @ w, x, x, causal=True)
    return x


def rows(report):
    return [line.split() for line in str(report).splitlines()[2:]]


@pytest.mark.parametrize("name", NAMINGS)
def test_thirty_layers_and_repeated_calls_fold(name):
    f, weights = gd.jit(transformer), [W + k for k in range(30)]
    plan = gd.explain(f, X, weights, NAMINGS[name], on="llvm").unwrap()
    assert len(plan.kernels) == 60
    assert [row[:2] for row in rows(plan)[:-1]] == [["0", "30"], ["1", "30"]]
    assert ("scope" in str(plan).splitlines()[1], name in str(plan)) == (bool(name), True)
    found = gd.profile(gd.sequence([f.program(X, weights, NAMINGS[name])] * 3), "llvm")
    assert sum(x.kind == "kernel" for x in found.spans) == 180
    assert [row[2] for row in rows(found) if "kernel" in row] == ["90", "90"]
    assert str(found).count(f" {name}:\n") == bool(name)
    assert len(found.by_scope()) == {"layer": 2, "layer 0-29": 31, "": 1}[name]


def test_the_oracles_steps_fold_too():
    short, long = (
        gd.explain(transformer, X, [W] * count, NAMINGS["layer 0-29"], on="cpu").unwrap()
        for count in (1, 30)
    )
    assert len(rows(short)) == len(rows(long))


def test_loops_fold_only_as_a_whole():
    def table(*functions):
        def f(x):
            for g in functions:
                x = gd.fori_loop(0, 3, lambda _, y, g=g: g(gd.sort(y)), x)
            return x

        return str(gd.explain(f, gd.Spec((512, 512), gd.float32), on="llvm").unwrap())

    once, twice, both = table(gd.sin), table(gd.sin, gd.sin), table(gd.sin, gd.cos)
    assert [x.count("for 3:") for x in (once, twice, both)] == [1, 1, 2]
    assert [x.count("] sort") for x in (once, twice, both)] == [1, 1, 2]


def test_numbered_scopes_fold_only_if_they_share_a_kernel():
    pairs = [(f"h.{k}/fc{n}", n) for k in (0, 1, 2, 5) for n in (1, 2)]
    pairs += [("h.0/fc1", "first"), ("other", 1), *((f"odd {k}", 1) for k in range(1, 99, 2))]
    names = {"h.0-2,5/fc1", "h.0-2,5/fc2", "other", "odd 1,3,...,97"}
    assert set(folded_scopes(pairs).values()) == names


def synthetic(scopes):
    spans = (Span("kernel", f"k{k}", "llvm", (), k, k + 1) for k in range(len(scopes)))
    return Profile(gd.GPUSuccess(None), 10_000, tuple(spans), scopes=tuple(scopes))


def test_by_scope():
    found = synthetic(["a/x", "a", "", "a/x", "b/x"])
    assert list(found.by_scope().items()) == [("a/x", 5), ("b/x", 5), ("", 3), ("a", 2)]
    assert list(found.by_scope(1).items()) == [("a", 7), ("b", 5), ("", 3)]
    for depth in (0, "1"):
        with pytest.raises(gd.InvalidArgument, match="depth"):
            found.by_scope(depth)


def test_a_long_table_keeps_the_slowest_rows_and_all_the_time():
    shown = rows(synthetic(["quick"] * 10 + ["slow"] * 90))
    assert [row[-1] for row in shown[:41]] == ["slow:", *(f"k{k}" for k in range(60, 100))]
    assert [" ".join(row[3:]) for row in shown[41:]] == [
        "and 50 more",
        "and 10 more, in other scopes",
    ]
    assert sum(float(row[0]) for row in shown[1:]) == 1e3 * sum(range(101))


def test_the_trace_and_the_pictures_show_scopes_as_text():
    f = gd.jit(gd.scope("<b>\x1b")(inner))
    plan, found = gd.explain(f, X, on="llvm").unwrap(), gd.profile(f.program(X), "llvm")
    for report in (plan, found):
        assert any(each.endswith(", in <b>\\x1b/inner") for each in texts(report.svg()))
        assert "<b>\\x1b/inner" in str(report)
    event = json.loads(found.chrome_trace())["traceEvents"][-1]
    assert event["name"].startswith(event["args"]["scope"] + ": kernel")
    assert event["args"]["scope"] == "<b>\x1b/inner"


def test_saved_functions_keep_their_scopes_and_plain_lines():
    @gd.scope("a:1 in b")
    def f(x, at):
        return gd.fori_loop(0, 2, lambda _, y: inner(y), x)[at]

    at = np.int32([0])
    for saved in (
        gd.aot.deserialize(gd.aot.serialize(f, X, at).unwrap(), "llvm").unwrap(),
        gd.load(gd.build(f, X, at, target="llvm").unwrap()).unwrap(),
    ):
        assert "a:1 in b/inner" in kernel_scopes(saved.program(X, at))
        assert scopes_of("sin", gd.scope("c")(saved.fn), X, at) == {"c/a:1 in b/inner"}
        line = f.__wrapped__.__code__.co_firstlineno + 2
        assert saved(X, at + 99).failure().where == f"test_scopes.py:{line}"
