"""On a system that is not POSIX, what cannot work fails with a typed error, and the rest works."""

import subprocess
import sys

import gpudsl as gd

# gpudsl sees `os` and `signal` as Windows has them. The libraries that it uses load before that.
PROGRAM = """
import ctypes.util, logging, os, pathlib, shutil, signal, subprocess, sys, tempfile, types, uuid
import ml_dtypes, numpy as np, platformdirs, rich.table, safetensors, typer.testing

for module, lacking in {
    os: "fork register_at_fork geteuid getuid killpg sysconf sched_getaffinity uname",
    signal: "alarm setitimer pthread_sigmask pthread_kill SIGALRM SIGKILL",
}.items():
    sys.modules[module.__name__] = copy = types.ModuleType(module.__name__)
    vars(copy).update({k: x for k, x in vars(module).items() if k not in lacking.split()})
sys.modules["os"].name = "nt"
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))

import gpudsl as gd, gpudsl.testing
from gpudsl.cli import app
from gpudsl.interpreters import LLVM

x = np.float32([1, 4])
for result in (
    gd.build(gd.sqrt, x, target="llvm"),
    gd.build(gd.sqrt, x, target="llvm", arch="x86-64"),
    gd.explain(gd.sqrt, x, on="llvm"),
    gd.run(gd.pure(1), LLVM()),
    gd.run(gd.pure(1), "cuda-sim"),
    gd.run(gd.pure(1), "metal-sim"),
):
    assert isinstance(result.failure(), gd.DeviceUnavailable), result
assert gd.build(gd.sqrt, x, target="metal", toolchain="none").unwrap()
assert gd.load(sys.argv[1]).unwrap()(x).unwrap().tolist() == [1, 2]
for line, status in {"build gpudsl:exp --spec 1.0 -o m": 1, "cache info": 0}.items():
    done = typer.testing.CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert done.exit_code == status, done.output
"""


def test_windows_gets_typed_errors(tmp_path):
    path = tmp_path / "sqrt.gpudsl"
    gd.build(gd.sqrt, gd.Spec(2, gd.float32), target="llvm").unwrap().save(path).unwrap()
    done = subprocess.run([sys.executable, "-c", PROGRAM, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
