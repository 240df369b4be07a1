"""The serialised functions and bundles that 701d89e wrote open, and give what they gave then."""

import json
import re
import zipfile

import numpy as np
import pytest
from typer.testing import CliRunner

import gpudsl as gd
from gpudsl import aot
from gpudsl.cli import app
from gpudsl.interpreters import CPU, LLVM, Metal
from tests.released import programs
from tests.released.record import FIXTURES
from tests.released.third_party import FromScratch, Wrapping

OUTCOMES = json.loads((FIXTURES / "outcomes.json").read_text())
BUNDLES = sorted(path.name for path in FIXTURES.glob("*.gpudsl"))


def text_of(name):
    return (FIXTURES / f"{name}.function.json").read_bytes()


def assert_calls_as_recorded(f, name):
    for call, arguments in programs.calls(name).items():
        programs.assert_as_recorded(f(*arguments), OUTCOMES[f"{name}: {call}"])


def test_the_fixtures_have_every_primitive_and_statement_that_can_be_saved():
    names = json.loads((FIXTURES / "names.json").read_text())
    wanted = {*names["gpudsl.graph.primitives.Primitive"]["options"]}
    wanted |= {*names["gpudsl.graph.scalar_ir.Statement"]["options"]}
    text = b"".join(map(text_of, programs.GOOD)).decode()
    assert wanted - set(re.findall(r'"\$":"(\w+)"', text)) == {"Extern"}
    assert {name.split(".")[1] for name in BUNDLES} == {"llvm", "cuda", "metal", "opencl", "hip"}


@pytest.mark.parametrize("on", ["cpu", "llvm"])
@pytest.mark.parametrize("name", programs.GOOD)
def test_a_serialised_function(name, on):
    assert_calls_as_recorded(aot.deserialize(text_of(name), on).unwrap(), name)


@pytest.mark.parametrize("name", programs.GOOD)
def test_a_serialised_function_can_be_saved_again(name):
    loaded = aot.deserialize(text_of(name)).unwrap()
    text = aot.serialize(loaded.fn, *programs.GOOD[name]).unwrap()
    outcome = aot.deserialize(text, "cpu").unwrap()(*programs.GOOD[name])
    programs.assert_as_recorded(outcome, OUTCOMES[f"{name}: good"])


@pytest.mark.parametrize("file", BUNDLES)
def test_a_bundle_on_the_oracle(file):
    assert_calls_as_recorded(gd.load(FIXTURES / file, "cpu").unwrap(), file.split(".")[0])


@pytest.mark.parametrize(
    ("file", "interpreter"),
    [
        ("everything.llvm.x86-64.gpudsl", "llvm"),
        ("composites.llvm.aarch64.gpudsl", "llvm"),
        ("everything.cuda.sm_90.gpudsl", "cuda"),
        ("everything.metal.apple7.gpudsl", "metal"),
        pytest.param("everything.cuda.sm_90.gpudsl", "cuda-sim", marks=pytest.mark.sweep),
        pytest.param("everything.metal.apple7.gpudsl", "metal-sim", marks=pytest.mark.sweep),
        pytest.param("everything.opencl.generic.gpudsl", "opencl", marks=pytest.mark.sweep),
    ],
    indirect=["interpreter"],
)
def test_a_bundle_on_its_target(file, interpreter):
    assert_calls_as_recorded(gd.load(FIXTURES / file, interpreter).unwrap(), file.split(".")[0])


@pytest.mark.parametrize("file", BUNDLES)
def test_inspect_lists_every_member_of_a_bundle(file):
    result = CliRunner().invoke(app, ["inspect", str(FIXTURES / file), "--graph"])
    assert result.exit_code == 0, result.output
    with zipfile.ZipFile(FIXTURES / file) as archive:
        assert {x for x in archive.namelist() if x not in result.output} <= {"manifest.json"}


@pytest.mark.parametrize(
    "third_party",
    [FromScratch, lambda: Wrapping(CPU()), lambda: Wrapping(LLVM())],
    ids=["from scratch", "wrapping cpu", "wrapping llvm"],
)
@pytest.mark.parametrize("name", programs.GOOD)
def test_a_third_partys_interpreter_runs_old_files_and_new_traces(name, third_party):
    on = third_party()
    assert_calls_as_recorded(aot.deserialize(text_of(name), on).unwrap(), name)
    assert_calls_as_recorded(gd.jit(programs.FUNCTIONS[name], on=on), name)


@pytest.mark.parametrize("inner", [LLVM(), Metal(simulate=True)], ids=["llvm", "metal-sim"])
def test_a_third_partys_interpreter_may_drop_the_attributes_of_a_call(inner):
    def f(x, w):
        layers = gd.nn.conv2d(x, w, padding=1), gd.nn.conv_transpose2d(x, w, stride=2)
        return *layers, gd.sort(x, axis=1, descending=True), *gd.top_k(x, 2)

    x, w = (np.arange(150, dtype=np.float32).reshape(2, 3, 5, 5) % 7, np.ones((3, 3, 3, 3), "f4"))
    on = Wrapping(inner)
    assert gd.testing.check(gd.jit(f).program(x, w), on).verdict == "identical"
    assert {"convolution", "transposed_convolution", "sort"} <= {step.name for step in on.seen}


def test_a_third_partys_interpreter_reports_a_dynamic_slice_as_ours_do():
    def body(x, start):
        return x, gd.dynamic_slice(x, start, 3)

    f = gd.jit(lambda x, starts: gd.scan_loop(body, x, starts)[1], on=FromScratch())
    assert f([1, 2, 3, 4], [1, 0]).unwrap().tolist() == [[2, 3, 4], [1, 2, 3]]
    error = f([1, 2, 3, 4], [1, 2]).failure()
    assert error.message == "a slice of 3 from 2 is out of range for axis 0 of length 4"
    assert error.where == f"{__file__}:{body.__code__.co_firstlineno + 1}"


def test_a_third_partys_interpreter_finds_composites_by_name():
    on = Wrapping(CPU())
    gd.jit(programs.composites, on=on)(*programs.GOOD["composites"]).unwrap()
    names = [step.name for step in on.seen]
    assert (names.count("matmul"), names.count("softmax")) == (3, 2)
