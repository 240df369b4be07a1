"""`profile`, and the tables and pictures that it shares with `explain`."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base.text import source_at

X = np.ones((20, 30), np.float32)


def smooth(x):
    y = gd.tanh(x @ x.T)
    return gd.fori_loop(0, 5, lambda _, z: z[::-1] * 0.5 + y, y)


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).iterfind(".//{*}text")]


@pytest.mark.parametrize("interpreter", ["llvm", "cuda-sim"], indirect=True)
def test_each_kernel_has_its_time_bytes_and_lines(interpreter, tmp_path):
    found = gd.profile(gd.jit(smooth).program(X).flat_map(gd.download), interpreter)
    np.testing.assert_allclose(found.result.unwrap(), gd.jit(smooth, on="cpu")(X).unwrap(), 1e-6)
    moved = [(x.kind, x.nbytes) for x in found.spans if x.kind in ("upload", "download")]
    assert moved == [("upload", 2400), ("download", 1600)]
    (product,) = (x for x in found.spans if "sum[30]" in x.name)
    assert (source_at(product.where[0]), product.count) == ("y = gd.tanh(x @ x.T)", 1)
    assert (5, 5 * 3 * 1600) in [(x.count, x.nbytes) for x in found.spans]
    assert sum(found.by_line().values()) <= found.seconds
    assert "test_profile.py:" in str(found)
    found.chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [(x["cat"], x["ph"]) for x in events] == [(x.kind, "X") for x in found.spans]
    assert any(each.startswith("tanh") for each in texts(found.svg()))


def test_an_interpreter_without_kernels_and_a_failure():
    found = gd.profile(gd.jit(lambda x, at: x[at]).program(X, np.array([99])), "cpu")
    assert ("out of range" in str(found), found.spans[-1].name) == (True, "the whole graph")
    assert texts(found.svg()) == []


@pytest.mark.parametrize(("on", "arch"), [("cpu", None), ("llvm", None), ("metal", "apple9")])
def test_the_picture_has_every_kernel_and_names_stay_text(on, arch):
    hostile = "<script>&\x01\x1b]]>.py"
    exec(compile("f = lambda x: gd.exp(smooth(x))", hostile, "exec"), names := dict(globals()))
    plan = gd.explain(names["f"], X, on=on, arch=arch).unwrap()
    shown = texts(plan._repr_svg_())
    assert sum(each.startswith("kernel ") for each in shown) == len(plan.kernels)
    assert {"input 0", "output 0"} <= set(shown)
    assert any("<script>&\\x01" in each for each in shown)
    page = gd.profile(gd.jit(names["f"]).program(X), "llvm")._repr_html_()
    assert not any(each in page + plan.svg() for each in ("<script", "\x01", "\x1b"))
    assert "\x1b" not in str(plan)


def test_a_product_is_drawn_only_in_the_kernel_that_computes_it():
    x = gd.Spec((256, 256), gd.float32)
    plan = gd.explain(lambda a, b: gd.nn.softmax(a @ b), x, x, on="llvm").unwrap()
    assert len(plan.kernels) == 2
    assert sum(each.startswith("matmul ") for each in texts(plan.svg())) == 1
