"""`gpudsl run`, `check`, `explain` and `profile`, on files good and bad."""

import json
import subprocess
import sys
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors import numpy as safetensors
from typer.testing import CliRunner

import gpudsl as gd
from gpudsl.cli import app, arrays, progress
from gpudsl.cli.loading import value_of
from gpudsl.runtime import registry
from gpudsl.testing.conformance.concurrency import until
from tests.testing.test_check import Skewed, a_thousandth_more

MODULE = """
import gpudsl as gd

def layer(x, weights, scale=1.0):
    y = x @ weights["w"] * scale
    return {"y": y, "parts": (y.sum(), y.astype(gd.int8))}

@gd.jit
def halved(x):
    return x / 2

@gd.do
def positive(data):
    return (yield from gd.filter(lambda v: v > 0, (yield from gd.upload(data))))

def row_sums(data) -> gd.Stream:
    return gd.Stream.of(data).through(gd.upload).map(gd.sum)
"""
X, W = np.float32([[1, -2, 3]]), np.ones((3, 2), np.float32)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_model", raising=False)
    (tmp_path / "my_model.py").write_text(MODULE)
    np.save("x.npy", X)
    np.savez_compressed("w.npz", w=W)
    safetensors.save_file({"w": W}, "w.safetensors", {"format": "np"})
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_run_reads_and_writes_each_format(command):
    assert command("run my_model:layer x.npy w.safetensors scale=-1.5 -o out.npz").exit_code == 0
    with np.load("out.npz") as saved:
        assert {k: x.tolist() for k, x in saved.items()} == {
            "y": [[-3, -3]],
            "parts.0": -6,
            "parts.1": [[-3, -3]],
        }
    assert command("run my_model.py:layer x.npy w.npz -2 --on cpu -o o.safetensors").exit_code == 0
    assert safetensors.load_file("o.safetensors")["parts.1"].tolist() == [[-4, -4]]
    assert command("run my_model:halved w.npz:w -o out.npy").exit_code == 0
    assert np.load("out.npy").tolist() == (W / 2).tolist()
    assert command("run my_model:positive x.npy").output == "result: float32[2]\n[1. 3.]\n"
    assert command("run my_model:row_sums w.npz:w -o sums.npz").exit_code == 0
    with np.load("sums.npz") as saved:
        assert dict(saved) == {"0": 2, "1": 2, "2": 2}


def test_real_dtypes_survives_safetensors(tmp_path):
    every = {str(x): np.ones((2, k % 3), x) for k, x in enumerate(gd.interpreters.CPU().dtypes())}
    every |= {"scalar": np.array(2.5), "transposed": np.arange(6).reshape(2, 3).T}
    arrays.write(tmp_path / "all.safetensors", every)
    back = arrays.read(tmp_path / "all.safetensors")
    assert all(back[k].dtype == x.dtype and np.array_equal(back[k], x) for k, x in every.items())


@pytest.mark.parametrize("name", ["x.npy", "w.npz", "w.safetensors"])
def test_a_file_cut_anywhere_gets_one_line(command, tmp_path, name):
    whole = (tmp_path / name).read_bytes()
    for data in [*(whole[:n] for n in range(0, len(whole), 7)), b"a,b\n1,2\n" * 9]:
        (tmp_path / name).write_bytes(data)
        done = command(f"run my_model:halved {name}")
        assert (done.exit_code, done.output.count("\n")) == (1, 1)
        assert f"{name} cannot be read" in done.output
        assert "cut short" in done.output or "not in the format" in done.output


def test_one_member_is_read_whatever_the_others_are(command):
    big = np.zeros(1 << 22, np.float32)
    np.savez("m.npz", x=X, big=big, odd=np.array(["a"]), objects=np.array([{}]))
    with zipfile.ZipFile("m.npz", "a") as archive:
        archive.writestr("notes", "no array")
    odd = np.zeros(3, ml_dtypes.float8_e4m3fn)
    safetensors.save_file({"x": X, "big": big, "odd": odd}, "m.safetensors")
    for name in ("m.npz", "m.safetensors"):
        assert command(f"run gpudsl:sum {name}:x --on cpu").output.split()[-1] == "2.0"
        assert f"{name}:odd cannot be read" in command(f"run gpudsl:sum {name}").output
        tracemalloc.start()
        try:
            assert value_of(f"{name}:x").tolist() == X.tolist()
            assert tracemalloc.get_traced_memory()[1] < big.nbytes / 8
        finally:
            tracemalloc.stop()
    for member, why in {
        "npz:odd": "strings",
        "npz:objects": "pickled",
        "npz:notes": "not an array",
        "safetensors:odd": "F8_E4M3",
    }.items():
        assert why in command(f"run gpudsl:sum m.{member}").output


def test_bfloat16_loads_in_a_new_process(tmp_path):
    safetensors.save_file({"x": X.astype(gd.bfloat16)}, tmp_path / "b.safetensors")
    line = [sys.executable, "-m", "gpudsl", "run", "gpudsl:sum", f"{tmp_path}/b.safetensors:x"]
    done = subprocess.run([*line, "--on", "cpu"], capture_output=True, text=True)
    assert done.stdout.startswith("result: bfloat16[]\n2"), done.stderr


def test_a_header_that_claims_more_than_any_memory(command):
    with open("huge.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 58,)}
        np.lib.format.write_array_header_1_0(file, header)
    assert "huge.npy cannot be read: it is damaged" in command("run gpudsl:sum huge.npy").output


def test_a_wrong_number_of_arguments_blames_the_call_in_one_short_line(command):
    np.savez("many.npz", w=W, **{f"layer{k}.bias": X for k in range(50)})
    done = command("build my_model:layer --spec float32[1,3] --spec many.npz -o m.gpudsl")
    assert "many.npz gave only shapes" in done.output
    assert (done.exit_code, done.output.count("warning")) == (0, 1)
    lines = ["build my_model:layer --spec x.npy -o n.gpudsl", "build m.gpudsl -o n.gpudsl"]
    for name in ("run", "check", "explain", "profile"):
        for function in ("my_model:layer", "m.gpudsl"):
            lines += [f"{name} {function} {x}" for x in ("x.npy", "1 2 3 4", "x.npy wrong=1")]
    for line in lines:
        done = command(line)
        assert (done.exit_code, len(done.output) < 200, "(at " in done.output) == (1, True, False)
        takes = "takes 2 argument(s)" if "m.gpudsl" in line else "takes (x, weights, scale=...)"
        assert takes in done.output, line


@pytest.mark.parametrize("line", ["run {} x.npy x.npy", "build {} --spec x.npy --spec 1 -o m"])
def test_no_failure_is_blamed_on_the_commands_own_callers(command, line):
    done = command(line.format("gpudsl:matmul"))
    assert (done.exit_code, "(at " in done.output) == (1, False), done.output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run my_model:halved missing.npy", "missing.npy: No such file"),
        ("run my_model:halved objects.npy", "pickled"),
        ("run my_model:halved x.csv", "is not a .npy"),
        ("run my_model:halved w.npz:v", "it has: w"),
        ("run my_model:halved float32[3]", "no data"),
        ("run my_model:halved", "missing a required argument"),
        ("run my_model:absent x.npy", "no function absent"),
        ("run absent:f x.npy", "No module named"),
        ("run my_model x.npy", "module:function"),
        ("run my_model:layer w.npz:w w.npz", "inner sizes differ"),
        ("run my_model:layer x.npy w.npz -o x.npy", "holds one array"),
        ("run my_model:halved x.npy -o nowhere/x.npy", "no folder"),
        ("check my_model:halved x.npy --on nothing", "no interpreter named"),
        ("profile my_model:halved x.npy --on nothing", "no interpreter named"),
        ("explain my_model:halved float64[3] --on metal --arch apple9", "has no float64"),
        ("explain my_model:positive x.npy", "use profile"),
    ],
)
def test_a_mistake_gets_one_line_and_loses_nothing(command, tmp_path, line, message):
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    done = command(line)
    assert (done.exit_code, done.output.count("\n"), message in done.output) == (1, 1, True)
    assert np.load("x.npy").tolist() == X.tolist()
    assert not list(tmp_path.glob(".*"))


def test_check_explain_and_profile(command, tmp_path, monkeypatch):
    assert "agrees with the oracle" in command("check my_model:layer x.npy w.npz").output
    monkeypatch.setitem(registry._loaded, "skewed", Skewed(a_thousandth_more))
    done = command("check my_model:halved x.npy --on skewed --reproducer again.py")
    assert (done.exit_code, "return x / 2" in done.output) == (1, True)
    assert "gd.divide" in (tmp_path / "again.py").read_text()
    done = command(
        "explain my_model:halved float16[8,3] --on cuda --arch sm_90 --source --svg a.svg"
    )
    assert ("96 bytes at peak" in done.output, "__global__" in done.output) == (True, True)
    assert "kernel" in command("profile my_model:positive x.npy --trace t.json --svg b.svg").output
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert len(list(tmp_path.glob("*.svg"))) == 2


def test_long_work_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0.01)
    with progress.progress("working"):
        gd.jit(gd.exp, on="cpu")(X)
        until(lambda: "1 launch" in capsys.readouterr().err)
