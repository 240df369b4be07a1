"""A serialised function opens as it was, and its reader lets nothing else through."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import aot
from gpudsl.aot import functions
from gpudsl.base import trees
from gpudsl.graph.primitives import Call
from gpudsl.reports.cost import count_flops
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from tests.aot import models
from tests.fuzz.harness import difference, seeds, short_and_long
from tests.fuzz.programs import Features, Program

FIXTURES = Path(__file__).with_name("fixtures")
TEXT = value(aot.serialize(models.everything, *models.arguments()))


def assert_as_traced(got):
    want = value(gd.jit(models.everything, on="cpu")(*models.arguments()))
    assert (type(got[0]).__name__, got[0]._fields, got[2]) == ("Scores", want[0]._fields, "fast")
    for a, b in zip(trees.flatten(got[:2])[0], trees.flatten(want[:2])[0], strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6, strict=True)


@pytest.mark.parametrize("on", ["cpu", "llvm"])
def test_what_each_version_wrote_opens(on):
    texts = [(FIXTURES / f"everything-{version}.json").read_bytes() for version in (1, 2)]
    opened = [aot.deserialize(text, on) for text in texts]
    old, new = (gd.load(FIXTURES / f"everything-{version}.gpudsl", on) for version in (1, 2))
    for f in (*opened, old, new.map(lambda loaded: loaded["everything"])):
        assert_as_traced(value(value(f)(*models.arguments())))
    for rows in value(new)["weighted"].dims["rows"]:
        got = value(value(new)["weighted"](np.ones((rows, 3), np.float32), 2.0))
        assert got.tolist() == (2 * rows * models.WEIGHTS.sum(axis=0)).tolist()


def test_version_1_migrates_to_what_version_2_writes():
    old = functions.read((FIXTURES / "everything-1.json").read_bytes())
    calls = [
        [x.op for x in f.graph.steps if type(x.op) is Call] for f in (old, functions.read(TEXT))
    ]
    assert [op.name for op in calls[0]] == ["matmul", "softmax"]
    assert calls[0] == [op for op in calls[1] if op.name != "sort"]  # That had no name yet.
    assert json.loads(functions.written(old))["version"] == 2


def records_in(data):
    if isinstance(data, dict):
        yield data["$"], tuple(data)
    for each in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from records_in(each)


def test_the_fixture_has_every_primitive_and_its_records_have_not_changed():
    old = dict(records_in(json.loads((FIXTURES / "everything-2.json").read_bytes())))
    assert {each.__name__ for each in gd.graph.primitives.Primitive.__args__} <= old.keys()
    assert dict(records_in(json.loads(TEXT))).items() <= old.items()


@short_and_long
def test_random_programs_come_back_the_same(request):
    for seed in seeds(request, 60, 7_000_000):
        program = Program(seed, Features())
        saved = value(aot.deserialize(value(aot.serialize(program, *program.arguments)), "cpu"))
        got, want = saved(*program.arguments), gd.jit(program, on="cpu")(*program.arguments)
        assert got == want if isinstance(want, gd.GPUFailed) else not difference(program, got, want)


def places(data, path=()):
    yield path, data
    parts = (
        data.items()
        if isinstance(data, dict)
        else enumerate(data)
        if isinstance(data, list)
        else ()
    )
    for key, each in parts:
        yield from places(each, (*path, key))


def mutated(data, every, rng):
    data, (path, old) = copy.deepcopy(data), rng.choice(every[1:])
    alike = rng.choice([x for at, x in every if at[-1:] == path[-1:] and type(x) is type(old)])
    near = (
        [old + 1, old - 1, -old]
        if type(old) is int
        else [old[1:], old + old[:1]]
        if type(old) is list
        else []
    )
    holder = data
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = rng.choice(
        [*near, *near, *[alike] * 6, None, 2**62, 2**70, "x", [], {}, 0.5]
    )
    return data


def test_a_changed_text_is_refused_or_means_the_same_on_both_interpreters(request):
    data, was, outcomes = json.loads(TEXT), functions.read(TEXT).graph, []
    every = [each for each in places(data) if "lines" not in each[0]]
    for seed in seeds(request, 500):
        changed = mutated(data, every, random.Random(seed))
        opened = aot.deserialize(json.dumps(changed), "cpu")
        outcomes.append(isinstance(opened, gd.GPUSuccess))
        if not outcomes[-1]:
            assert isinstance(opened.failure(), gd.InvalidArgument | gd.Unsupported), seed
            continue
        graph = opened.unwrap()._library.source.graph
        loops = [
            [x.op for x in g.steps if type(x.op).__name__ in ("Loop", "Run")] for g in (graph, was)
        ]
        if graph != was and loops[0] == loops[1] and count_flops(graph) < 10**6 and seed % 2:
            f = opened.unwrap()._anywhere()
            if all(x.shape or x.op == y.op for x, y in zip(graph.steps, was.steps, strict=False)):
                gd.testing.assert_agrees(f.program(*models.arguments()), "llvm")
    assert 0.1 < np.mean(outcomes) < 0.5


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (b"", "not JSON"),
        (b"\xff\xfe\x00", "not JSON"),
        (TEXT[:-40], "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "expected Function"),
        (b'"Step"' * 200_001, "200,000 steps"),
        (TEXT.replace(b'"version":2', b'"version":3'), "format 3"),
        (TEXT.replace(b'"Iota"', b'"Popen"'), "Popen"),
        (TEXT.replace(b'"name":"exp"', b'"name":"system"'), "no operation"),
        (TEXT.replace(b'"starts":[2,0]', b'"starts":[3,0]'), "out of bounds"),
        (TEXT.replace(b'"name":"matmul"', b'"name":"attention"'), "do not fit"),
        (TEXT.replace(b'"shape":[4,3]', b'"shape":[4611686018427387904,3]'), "overflows"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refusals_say_why(text, why):
    assert why in aot.deserialize(text).failure().message


@pytest.mark.parametrize(
    ("window", "stride", "dilation", "why"),
    [
        (10_000, 10_001, 10_000, "at most 4,096 parts"),
        (1 << 28, 1 << 28, 1, "do not fit"),
        (3, 2, 1 << 62, "overflows"),
        (3, (1 << 63) - 1, 1, "overflows"),
    ],
)
def test_a_transposed_convolution_of_vast_sizes_is_refused_at_once(window, stride, dilation, why):
    def f(x, w):
        return gd.nn.conv_transpose2d(x, w, stride=2)

    text = value(aot.serialize(f, *(gd.Spec((1, 1, n, n), gd.float32) for n in (2, 3)))).decode()
    text = text.replace("1,1,3,3]", f"1,1,{window},{window}]")
    text = text.replace('"strides",[2,2]', f'"strides",[{stride},{stride}]')
    text = text.replace('"dilations",[1,1]', f'"dilations",[{dilation},{dilation}]')
    data = json.loads(text)
    body = data["graph"]["steps"][4]["op"]["body"]
    body.update(steps=body["steps"][:1], outputs=[0])  # It is valid, whatever the sizes.
    assert why in aot.deserialize(json.dumps(data)).failure().message


@pytest.mark.parametrize("dilation", [1 << 62, 1 << 70])
def test_a_transposed_convolution_whose_size_overflows_cannot_be_saved(dilation):
    x = gd.Spec((1, 1, 3, 3), gd.float32)
    error = aot.serialize(lambda x: gd.nn.conv_transpose2d(x, x, dilation=dilation), x).failure()
    assert isinstance(error, gd.InvalidShape)


def test_limits_of_size_and_depth(monkeypatch):
    data = json.loads(TEXT)
    for _ in range(150):
        data["result"] = {
            "$": "Items",
            "kind": "list",
            "name": "",
            "keys": [],
            "items": [data["result"]],
        }
    assert "nested more than" in aot.deserialize(json.dumps(data)).failure().message
    monkeypatch.setattr(functions, "MOST_BYTES", len(TEXT) - 1)
    assert "at most" in aot.deserialize(TEXT).failure().message


def test_what_cannot_be_saved():
    @gd.extern(symbol="cbrtf")
    def cube_root(x: gd.float32) -> gd.float32:
        return np.cbrt(x)

    x = np.ones(3, np.float32)
    assert "calls C" in aot.serialize(lambda x: gd.map(cube_root, x), x).failure().message
    assert (
        "function cannot be saved" in aot.serialize(lambda x, f: f(x), x, gd.exp).failure().message
    )
    assert "do not broadcast" in aot.serialize(gd.add, x, x[:2]).failure().message


def test_all_dtypes_and_odd_trees():
    xs = {
        k: np.ones((2, k % 2), x)
        for k, x in enumerate(sorted(gd.interpreters.CPU().dtypes(), key=str))
    }
    f = value(
        aot.deserialize(value(aot.serialize(lambda xs, s: (xs, s, -0.0, ()), xs, np.int8(3))))
    )
    back, s, zero, nothing = value(f(dict(reversed(xs.items())), s=np.int8(-4)))
    assert (s, str(zero), nothing) == (-4, "-0.0", ())
    for key, x in xs.items():
        assert_same(back[key], x)
