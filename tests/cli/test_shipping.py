"""`gpudsl build`, `inspect` and `run`, for bundles of several entries and lengths."""

import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from gpudsl.aot import bundles
from gpudsl.cli import app

MODEL = """
import gpudsl as gd

def twice(x): return x * 2
def total(x, scale): return x.sum() * scale

VECTOR = gd.Spec(gd.Dim("n", [1, 2, 3, 8]), gd.float32)
TWICE = gd.Entry(twice, VECTOR)
BOTH = [TWICE, gd.Entry(total, VECTOR, 1.0)]
"""
SPECS = "--spec twice=float32[n] --spec total=float32[n] --spec total=1.0"


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("shipping"))
        patch.setattr(sys, "path", list(sys.path))
        (folder / "shipped.py").write_text(MODEL)
        np.save("x.npy", np.float32([1, 4]))
        np.save("four.npy", np.ones(4, np.float32))
        assert command("build shipped.py:BOTH -o m.gpudsl").exit_code == 0
        yield folder
    del sys.modules["shipped"]


@pytest.mark.parametrize(
    "words",
    [
        f"shipped.py:twice shipped.py:total {SPECS}",
        "shipped.py:TWICE shipped.py:total --spec float32[n] --spec 1.0",
    ],
)
def test_functions_with_specs_give_what_entries_do(folder, words):
    assert command(f"build {words} --dim n=1..3,8 -o again.gpudsl").exit_code == 0
    assert (folder / "again.gpudsl").read_bytes() == (folder / "m.gpudsl").read_bytes()


def test_an_entry_is_run_checked_and_explained_by_name():
    assert "[2. 8.]" in command("run m.gpudsl:twice x.npy").output
    assert "agrees" in command("check m.gpudsl:total x.npy 0.5").output
    assert command("explain m.gpudsl:twice float32[8] --on llvm").exit_code == 0


def test_inspect_shows_entries_lengths_and_graphs(monkeypatch):
    output = command("inspect m.gpudsl --graph").output
    for part in ("total(float32[n], float)", "n in 1..3, 8", "twice with n=1", "variants/7"):
        assert part in output
    assert "total with n=8\n%0: float32[8]" in command("inspect m.gpudsl --dim n=8").output
    monkeypatch.setattr(bundles, "_MOST_FILES_SHOWN", 10)
    assert "variants/ (8)" in command("inspect m.gpudsl").output


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("run m.gpudsl x.npy", "choose one, as in m.gpudsl:twice"),
        ("run m.gpudsl:thrice x.npy", "no entry 'thrice'; there are: twice, total"),
        ("run m.gpudsl:twice four.npy", "InvalidShape: x must be float32[n] with n in 1..3, 8"),
        ("run gone/m.gpudsl:twice x.npy", "a bundle cannot be read"),
        ("explain shipped.py:twice float32[n]", "only build takes a named length"),
        ("inspect m.gpudsl --dim n=4", "twice has n in 1..3, 8"),
        ("inspect m.gpudsl --dim k=1", "no length named k"),
        ("build shipped.py:twice --spec float32[n]", "as in --dim n=1..8"),
        ("build shipped.py:twice --spec float32[2] --dim n=2", "no --spec has the length n"),
        ("build shipped.py:twice --spec float32[n] --dim n=3..1", "a name and lengths"),
        ("build shipped.py:twice --spec float32[n] --dim n", "a name and lengths"),
        ("build shipped.py:twice --spec float32[n] --dim n=1..9999999999", "1 to 1,024 lengths"),
        ("build shipped.py:twice --spec float32[n] --dim n=1 --dim n=2", "given twice"),
        ("build shipped.py:twice shipped.py:total --spec 1.0", "must start with twice= or total="),
        ("build shipped.py:BOTH --spec 1.0", "takes no --spec"),
        ("build shipped.py:BOTH shipped.py:TWICE", "two entries are named 'twice'"),
        ("build shipped.py:VECTOR", "has no function VECTOR"),
    ],
)
def test_a_mistake_gets_one_line(folder, line, why):
    done = command(line + " -o bad.gpudsl" * line.startswith("build"))
    assert (done.exit_code, done.output.count("\n"), why in done.output) == (1, 1, True), (
        done.output
    )
    assert not (folder / "bad.gpudsl").exists()
