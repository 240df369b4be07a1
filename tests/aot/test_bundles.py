"""Bundles: built anywhere, the same each time, and run without compiling."""

import dataclasses
import io
import json
import pickle
import zipfile

import numpy as np
import pytest
from typer.testing import CliRunner

import gpudsl as gd
from gpudsl.aot import bundles
from gpudsl.cli import app
from gpudsl.compiler import pipeline
from gpudsl.compiler.plan import execution_plan
from gpudsl.graph import compatibility
from gpudsl.interpreters import CUDA, LLVM, Metal, OpenCL
from gpudsl.interpreters.llvm import machine
from gpudsl.interpreters.llvm.device import LLVMDevice
from gpudsl.testing.conformance.subject import value
from tests.aot import models
from tests.aot.test_functions import assert_as_traced
from tests.tools import in_new_process


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    bundle = value(gd.build(models.everything, *models.arguments(), target="llvm"))
    return value(bundle.save(tmp_path_factory.mktemp("bundles") / "model.gpudsl"))


def test_a_new_process_runs_it_with_no_compiler_and_builds_the_same_bytes(path):
    script = f"""
        from gpudsl.compiler import pipeline
        from gpudsl.interpreters.llvm import native
        kept = pipeline.lower, native.object_code
        pipeline.lower = native.object_code = None
        x = np.arange(12, dtype=np.float32).reshape(4, 3) % 5 - 1
        f = gd.load({str(path)!r}).unwrap()
        print(f(x, {{"at": np.int32([2, -3])}}, 0.5, "fast").unwrap()[0].best.sum())
        pipeline.lower, native.object_code = kept
        from tests.aot import models
        again = gd.build(models.everything, *models.arguments(), target="llvm").unwrap()
        print(bytes(again) == open({str(path)!r}, "rb").read())
    """
    best = value(gd.jit(models.everything, on="cpu")(*models.arguments()))[0].best
    assert in_new_process(script, PYTHONHASHSEED="7") == [str(best.sum()), "True"]
    assert models.__file__.encode() not in path.read_bytes()


def test_it_is_like_a_jit_function(path):
    f, (x, more, _, _) = value(gd.load(path)), models.arguments()
    assert_as_traced(value(pickle.loads(pickle.dumps(f))(x, more, mode="fast", scale=0.5)))
    assert_as_traced(
        value(gd.run(f.program(gd.asarray(x) + 0, more, 0.5, "fast").flat_map(gd.download)))
    )
    assert_as_traced(value(gd.jit(f.fn, on="cpu")(*models.arguments())))
    assert gd.testing.check(f.program(x, more, 3, "fast")).ok
    assert value(gd.explain(f, *models.arguments())).kernels
    error = f(x, {"at": np.int32([0, 3])}, 0.5, "fast").failure()
    assert ("index 3 is out of range" in error.message, error.where[:10]) == (True, "models.py:")


@pytest.mark.parametrize(
    ("at", "wrong", "kind", "why"),
    [
        (
            0,
            np.ones((5, 3), np.float32),
            gd.InvalidShape,
            "x must be float32[4, 3], not float32[5, 3]",
        ),
        (0, np.ones((4, 3)), gd.InvalidArgument, "not float64[4, 3]"),
        (0, None, gd.InvalidArgument, "not NoneType"),
        (0, (np.ones(1), np.ones(1)), gd.InvalidArgument, "container"),
        (1, {"to": 1}, gd.InvalidArgument, "more must be {'at': int32[2]}"),
        (1, 7, gd.InvalidArgument, "more must be"),
        (2, np.ones(2), gd.InvalidArgument, "scale must be float"),
        (3, "slow", gd.InvalidArgument, "mode was fixed as 'fast'"),
        (4, 1, gd.InvalidArgument, "takes 4 argument"),
    ],
)
def test_arguments_that_do_not_fit(path, at, wrong, kind, why):
    given = list(models.arguments())
    given[at : at + 1] = [wrong]
    error = value(gd.load(path))(*given).failure()
    assert (type(error), why in error.message) == (kind, True), error


@dataclasses.dataclass
class Pair:
    a: object
    b: object


def test_a_scan_over_dynamic_slices_is_saved_checked_and_profiled(tmp_path):
    def windows(x, starts):
        def body(x, start):
            part = gd.dynamic_slice(x, start, 2)
            return gd.dynamic_update_slice(x, -part, start), part

        x, parts = gd.scan_loop(body, x, starts, reverse=True)
        return gd.fori_loop(3, 0, lambda i, x: x.at[i].add(10), x, step=-2), parts

    x, starts = np.float32([1, 2, 3, 4]), np.int32([0, 2, 1])
    bundle = value(gd.build(windows, x, starts, target="llvm"))
    f = value(gd.load(value(bundle.save(tmp_path / "windows.gpudsl"))))
    for each in (f, gd.jit(f.fn, on="cpu")):
        np.testing.assert_equal(
            value(each(x, starts)), ([-1, 12, 3, 6], [[1, -2], [-3, 4], [2, 3]])
        )
        error = each(x, starts + 1).failure()
        assert error.message == "a slice of 2 from 3 is out of range for axis 0 of length 4"
    assert f(x, starts + 1).failure().where.endswith(f":{windows.__code__.co_firstlineno + 2}")
    assert gd.testing.check(f.program(x, starts), "llvm").verdict == "identical"
    assert any(span.kind == "kernel" for span in gd.profile(f.program(x, starts), on="llvm").spans)


def test_a_repeated_call_and_a_dataclass():
    x = np.arange(4.0)
    f = value(gd.load(value(gd.build(lambda x, s: Pair(x * s, x), x, 1.0, target="llvm"))))
    assert [value(f(x, s)).a.tolist() for s in (2.0, 3.0, 4.0)] == [
        (x * s).tolist() for s in (2, 3, 4)
    ]
    g = value(gd.load(value(gd.build(lambda p: p.a - p.b, Pair(x, x), target="llvm"))))
    assert value(g(value(f(x, 2.0)))).tolist() == x.tolist()


@pytest.mark.parametrize("arch", machine.ARCHITECTURES)
def test_other_hardware_compiles_from_the_graph(arch, compiles):
    f = value(gd.load(value(gd.build(gd.exp, gd.Spec(9, gd.float32), target="llvm", arch=arch))))
    compiles.clear()
    np.testing.assert_allclose(value(f(np.ones(9, np.float32))), np.e, rtol=1e-6)
    host, wanted = machine.host(), machine.named(arch)
    fits = host.is_arm == wanted.is_arm and ("apple" in host.triple) == ("apple" in wanted.triple)
    fits &= "v4" not in arch or host.has("avx512vl")
    assert bool(compiles) != fits


def test_other_options_and_another_plan_version_compile_from_the_graph(path, compiles, monkeypatch):
    for on in (LLVM(fast_math=True), "cpu"):
        assert_as_traced(value(value(gd.load(path, on))(*models.arguments())))
    count = len(compiles)
    LLVMDevice.caches.clear()  # With nothing to contract, `fast_math` made the same kernels.
    monkeypatch.setattr(execution_plan, "VERSION", execution_plan.VERSION + 1)
    assert_as_traced(value(value(gd.load(path, LLVM()))(*models.arguments())))
    assert 0 < count < len(compiles)


GPUS = {
    "cuda-sim": ("cuda", "sm_90", None, lambda: CUDA(simulate=True)),
    "metal-sim": ("metal", None, "none", lambda: Metal(simulate=True)),
    "opencl": ("opencl", None, "none", OpenCL),
}


@pytest.mark.sweep
@pytest.mark.parametrize("interpreter", GPUS, indirect=True)
def test_a_gpu_follows_the_plan_in_the_bundle(interpreter, monkeypatch):
    target, arch, toolchain, on = GPUS[interpreter]
    options = {"target": target, "arch": arch, "toolchain": toolchain}
    bundle = value(gd.build(models.everything, *models.arguments(), **options))
    assert_as_traced(value(value(gd.load(bundle, "llvm"))(*models.arguments())))
    monkeypatch.setattr(pipeline, "lower", None)
    assert_as_traced(value(value(gd.load(bundle, on()))(*models.arguments())))


def rewritten(data, name, change):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for each in old.namelist():
            if (contents := change(old.read(each)) if name in each else old.read(each)) is not None:
                new.writestr(each, contents)
    return out.getvalue()


def test_damage_and_a_later_version_are_typed(path, tmp_path):
    data, file = path.read_bytes(), tmp_path / "bad.gpudsl"
    cases = [data[:n] for n in range(0, len(data), len(data) // 40)]
    cases += [
        rewritten(data, x, f)
        for x in ("manifest", "arrays", "binaries", "plan")
        for f in (lambda _: None, lambda x: bytes([x[0] ^ 1]) + x[1:])
    ]
    for each in cases:
        file.write_bytes(each)
        assert "damaged" in gd.load(file).failure().message
    original = bundles.parse(data).files
    for at in range(0, len(data), len(data) // 300):
        file.write_bytes(data[:at] + bytes([data[at] ^ 0x21]) + data[at + 1 :])
        assert isinstance(gd.load(file), gd.GPUFailed) or bundles.read(file).files == original
    file.write_bytes(
        rewritten(data, "manifest", lambda x: x.replace(b'"version": 2', b'"version": 3'))
    )
    assert isinstance(gd.load(file).failure(), gd.Unsupported)
    for bad in (tmp_path / "absent", tmp_path, None):
        assert isinstance(gd.load(bad).failure(), gd.InvalidArgument)
    assert isinstance(bundles.read(path).save(tmp_path / "no" / "x").failure(), gd.InvalidArgument)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"target": "cpu"}, "target must be one of"),
        ({"target": "cuda"}, "arch for cuda must be one of"),
        ({"target": "llvm", "arch": "sm_90"}, "arch for llvm"),
        ({"target": "metal"}, "has no float64"),
        ({"target": "hip", "arch": "gfx90a", "toolchain": "gcc"}, "toolchain for hip is hipcc"),
        ({"target": "llvm", "timeout": 0}, "timeout"),
    ],
)
def test_what_cannot_be_built(options, why):
    assert why in gd.build(gd.exp, np.ones(3), **options).failure().message


def test_a_stored_call_keeps_its_name_only_with_todays_body(monkeypatch):
    bundle = value(gd.build(gd.nn.softmax, gd.Spec(3, gd.float32), target="llvm"))
    assert bundles.variant_in(bundle, 0).function.graph.steps[-1].name == "softmax"
    monkeypatch.setattr(compatibility, "instantiate", lambda *_: None)
    assert bundles.variant_in(bundle, 0).function.graph.steps[-1].name == "stored softmax"


def test_the_commands(tmp_path, monkeypatch):
    def command(line):
        return CliRunner().invoke(app, line.split(), catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.float32([1, 4]))
    assert command("build gpudsl:pow --spec float32[2] --spec 1.0 -o m.gpudsl").exit_code == 0
    assert "pow(float32[2], float)" in command("inspect m.gpudsl --graph").output
    assert json.loads(command("inspect m.gpudsl --json").output)["emitters"] == ["general"]
    assert "[1. 2.]" in command("run m.gpudsl x.npy 0.5").output
    assert "agrees" in command("check m.gpudsl x.npy 0.5").output
    for line in (
        "inspect x.npy",
        "build gpudsl:exp --spec float33[2] -o m.gpudsl",
        "serve --host 0.0.0.0",
    ):
        done = command(line)
        assert (done.exit_code, done.output.count("\n")) == (1, 1)
