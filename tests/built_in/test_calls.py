"""`Call` as an extension point: a composite that no interpreter knows means its body on all."""

import json

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import aot, testing
from gpudsl.compiler.schedule.attention_pattern import SCORES
from gpudsl.graph import composites, node
from gpudsl.graph.freeze import define
from gpudsl.graph.primitives import Call
from gpudsl.interpreters import CPU, LLVM
from gpudsl.tensor.operands import node_of
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from tests.fakes import Single
from tests.released.third_party import FromScratch, Wrapping

X = np.float32([[1, -2, 3], [4, 5, -6], [0, 8, 7]])


def composite(name, f, *tensors, **attributes):
    def body(*nodes):
        return [node_of(x) for x in f(*map(gd.Tensor, nodes))]

    operands = [node_of(x) for x in tensors]
    op = Call(name, define(body, *operands), tuple(sorted(attributes.items())))
    return [gd.Tensor(x) for x in node.call(op, operands)]


def pick(x, rows):
    return composite("pick", lambda x, rows: [x[rows]], x, rows, axis=0)[0]


@gd.kernel
def halve(n: int) -> int:
    assert n % 2 == 0, "odd"
    return n // 2


def several(x, rows):
    def body(x, rows):
        looped = gd.fori_loop(0, 3, lambda _, y: y.at[rows].add(1), x)
        return [pick(looped, rows), x @ x, gd.map(halve, 2 * rows), x[:0]]

    return composite("several", body, x, rows, mode="test", sizes=(1, 2))


def several_in_numpy(x, rows):
    looped = x.copy()
    np.add.at(looped, rows, 3)
    return [looped[rows], x @ x, rows.astype(np.int64), x[:0]]


def test_a_body_may_index_loop_and_give_several_results(interpreter):
    rows = np.int32([-1, 0])
    got = value(gd.jit(lambda *xs: [pick(*xs), *several(*xs)], on=interpreter)(X, rows))
    for a, b in zip(got, [X[rows], *several_in_numpy(X, rows)], strict=True):
        assert_same(a, b)


def test_a_failure_in_a_body_names_the_call_and_the_first_written_wins(interpreter):
    def f(x, rows, n):
        first = composite("first", lambda x, rows: [x[rows], -x], x, rows)[1]
        return composite("second", lambda n: [gd.map(halve, n)], n)[0], first

    even, odd = np.int64([2]), np.int64([3])
    run = gd.jit(f, on=interpreter)
    for n in (even, odd):
        error = run(X, np.int32([0, 3]), n).failure()
        assert error == gd.InvalidArgument("index 3 is out of range for axis 0 of length 3")
        assert error.where == f"{__file__}:{composite.__code__.co_firstlineno + 6}"
    assert "odd" in run(X, np.int32([0, 2]), odd).failure().message
    assert_same(value(run(X, np.int32([0, 2]), even))[0], even // 2)


def test_a_call_in_a_loop_stops_it_at_a_bad_index(interpreter):
    def f(x):
        return gd.while_loop(
            lambda c: c[1] < 1e30, lambda c: (c[0] + 1, pick(x, c[0])[0]), (0, x[0, 0])
        )

    assert "index 3 is out of range" in gd.jit(f, on=interpreter)(X).failure().message


def test_an_interpreter_that_knows_only_single_results_is_given_those():
    rows = np.int32([1, -3])
    got = value(gd.jit(lambda *xs: [*gd.top_k(xs[0], 2), *several(*xs)], on=FromScratch())(X, rows))
    order = np.argsort(-X)[:, :2]
    want = [np.take_along_axis(X, order, 1), order, *several_in_numpy(X, rows)]
    for a, b in zip(got, want, strict=True):
        assert_same(a, b)


def test_a_call_that_is_split_into_single_results_still_fails_in_its_turn():
    def f(x, rows):
        pair = composite("pair", lambda x, rows: [x[rows], -x], x, rows)
        return x[rows + 1], pair[1]

    for on in ("cpu", FromScratch()):
        assert "index 3 is" in gd.jit(f, on=on)(X, np.int32([3])).failure().message


def edited(f, *args, edit):
    """The serialised `f`, after `edit` has changed its JSON and that of its first call."""
    data = json.loads(value(aot.serialize(f, *args)))
    edit(data["graph"], next(x for x in data["graph"]["steps"] if x["op"]["$"] == "Call"))
    return json.dumps(data)


def test_a_call_with_no_results_still_fails(interpreter):
    def without_results(graph, call):
        call["op"]["body"]["outputs"], call["shape"], call["dtype"] = [], [], "bool"
        graph["outputs"] = call["operands"][:1]

    text = edited(pick, X, np.int32([0]), edit=without_results)
    for on in (interpreter, FromScratch()):
        f = value(aot.deserialize(text, on))
        assert_same(value(f(X, np.int32([2]))), X)
        assert "index 3 is" in f(X, np.int32([3])).failure().message


def test_a_body_may_take_nothing_and_pass_an_operand_through(interpreter):
    def f(x):
        (iota,) = composite("nullary", lambda: [gd.arange(3)])
        return composite("through", lambda x, y: [y, x, x, x[:0].sum(0)], x, iota)

    want = [np.arange(3), X, X, np.zeros(3, np.float32)]
    for a, b in zip(value(gd.jit(f, on=interpreter)(X)), want, strict=True):
        assert_same(a, b)


@pytest.mark.parametrize("name", ["scores", SCORES])
def test_a_stored_call_cannot_pass_for_one_that_a_pass_has_marked(interpreter, name):
    x = np.float32(np.arange(64).reshape(8, 8))
    text = value(aot.serialize(lambda *xs: composite(name, lambda a, b: [a - 2 * b], *xs), x, x))
    assert_same(*value(value(aot.deserialize(text, interpreter))(x, x)), x - 2 * x)


def test_without_float64_a_body_is_legalised_as_if_it_were_written_in_place():
    def scaled(x, s):
        return [x * (1 - s / 3).astype(gd.float32)]

    def f(x, s):
        return composite("scaled", scaled, x, s)[0]

    def widened(x):
        return composite("wide", lambda x: [x.astype(gd.float64).sum().astype(gd.float32)], x)

    narrow = Single()
    assert_same(value(gd.jit(f, on=narrow)(X, 0.1)), value(gd.jit(f, on="cpu")(X, 0.1)))
    error = gd.jit(widened, on=narrow)(X).failure()
    assert isinstance(error, gd.Unsupported)
    assert "casting or promoting float32" in error.message
    assert error.where == f"{__file__}:{composite.__code__.co_firstlineno + 6}"


@pytest.mark.parametrize("on", ["cpu", "llvm"])
def test_calls_are_saved_with_their_attributes(on, tmp_path):
    rows = np.int32([2, -2])
    value(gd.build(several, X, rows, target="llvm")).save(tmp_path / "f.gpudsl")
    text = value(aot.serialize(several, X, rows))
    assert b'"attributes":[["mode","test"],["sizes",[1,2]]]' in text
    for f in (aot.deserialize(text, on), gd.load(tmp_path / "f.gpudsl", on)):
        for a, b in zip(value(value(f)(X, rows)), several_in_numpy(X, rows), strict=True):
            assert_same(a, b)


def test_a_stored_call_means_its_body_whatever_its_name(interpreter):
    x = np.float32(np.arange(64).reshape(8, 8) % 5)
    text = value(aot.serialize(gd.matmul, x, x)).replace(b'"multiply"', b'"add"')
    got = value(value(aot.deserialize(text, interpreter))(x, x))
    assert_same(got, (x[:, :, None] + x).sum(1))


@pytest.mark.parametrize(
    "attributes",
    [
        [],
        [["axis", 1], ["k", 3]],
        [["axis", 2], ["k", 2]],
        [["axis", 1], ["k", "2"]],
        [["k", 2], ["axis", 1]],
        [["axis", 1], ["k", 2], ["x", 0]],
    ],
)
def test_a_known_composite_with_wrong_attributes_is_refused(attributes):
    data = json.loads(value(aot.serialize(lambda x: gd.top_k(x, 2), X)))
    (call,) = (x["op"] for x in data["graph"]["steps"] if x["op"]["$"] == "Call")
    call["attributes"] = attributes
    error = aot.deserialize(json.dumps(data)).failure()
    assert isinstance(error, gd.InvalidArgument)
    assert "Call" in error.message


def convolutions(x, w):
    options = {"stride": (2, 1), "padding": ((1, 0), (2, 1)), "dilation": (1, 2)}
    return gd.nn.conv2d(x, w, **options), gd.nn.conv2d(x, w[:4, :1], groups=2, **options)


CONVOLVED = [np.float32(np.arange(n * 84).reshape(n, 2, 6, 7) % 5) for n in (2, 6)]
CONVOLVED[1] = CONVOLVED[1][..., :3, :2].copy()


@pytest.mark.parametrize("on", ["llvm", FromScratch()], ids=["llvm", "a third party's"])
def test_a_stored_convolution_keeps_its_name_and_attributes(on):
    text = value(aot.serialize(convolutions, *CONVOLVED))
    assert b'["after",[0,1]],["before",[1,2]],["dilations",[1,2]],["strides",[2,1]]' in text
    expected = value(gd.jit(convolutions, on="cpu")(*CONVOLVED))
    for a, b in zip(value(value(aot.deserialize(text, on))(*CONVOLVED)), expected, strict=True):
        assert_same(a, b)
    wrapper = Wrapping(CPU())
    value(value(aot.deserialize(text, wrapper))(*CONVOLVED))
    assert [step.name for step in wrapper.seen].count("convolution") == 2


@pytest.mark.parametrize("strides", [b"[0,1]", b"[2]", b"2", b"[9,1]", b"null", b'"21"'])
def test_a_stored_convolution_with_wrong_strides_is_refused(strides):
    text = value(aot.serialize(convolutions, *CONVOLVED))
    error = aot.deserialize(text.replace(b'"strides",[2,1]', b'"strides",' + strides)).failure()
    assert isinstance(error, gd.InvalidArgument)


@pytest.mark.parametrize("policy", ["general", "cross_check"])
def test_a_convolution_agrees_under_each_policy(policy):
    inexact = [x / 3 for x in CONVOLVED]
    testing.assert_agrees(gd.jit(convolutions).program(*inexact), LLVM(policy=policy))


@pytest.mark.parametrize("keys", [3, 40])
def test_attention_as_a_call_of_its_own_is_claimed_only_where_it_fits(compiling, keys):
    def f(scores, values):
        return gd.Tensor(
            *composites.call("attention", node_of(scores), node_of(values), guarded=True)
        )

    random = np.random.default_rng(0)
    args = [random.standard_normal(shape, np.float32) for shape in ((32, keys), (keys, 8))]
    testing.assert_agrees(gd.jit(f).program(*args), compiling())
    emitters = {kernel.emitter for kernel in value(gd.explain(f, *args, on=compiling())).kernels}
    assert any(name.endswith("attention") for name in emitters) == (keys > 3)


def test_trace_nan_follows_a_value_through_a_call():
    report = testing.trace_nan(gd.jit(lambda x: gd.top_k(gd.log(x), 2).values).program(X))
    assert (report.operation, report.operands) == ("log", (-2,))
