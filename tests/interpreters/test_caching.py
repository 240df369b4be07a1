"""What is compiled once stays compiled, and the caches stand damage and crowds."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import gpudsl as gd
from benchmarks import workloads
from gpudsl.base.disk_cache import Store, fingerprint, hash_tree
from gpudsl.cli import app
from gpudsl.compiler import pipeline
from gpudsl.interpreters import CUDA, LLVM
from gpudsl.interpreters.compiling import MemoryCaches
from gpudsl.interpreters.gpu.device import GPUDevice
from gpudsl.interpreters.llvm import code, machine
from gpudsl.interpreters.llvm.device import LLVMDevice
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from tests.machines import finish_compiling
from tests.tools import in_new_process

X = np.linspace(-1, 1, 40 * 30, dtype=np.float32).reshape(40, 30)


def looped(x, at):
    x = gd.fori_loop(0, 3, lambda _, y: y - y.mean(axis=0), x)
    return gd.cond(x[0, 0] < 0, gd.negative, gd.exp, x)[at]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUDSL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("GPUDSL_CACHE_BYTES")
    return tmp_path / "cache"


def afresh(f, *args, **options):
    """As a new process would run it."""
    LLVMDevice.caches.clear()
    return gd.jit(f, on=LLVM(**options))(*args)


def test_what_is_on_disk_is_neither_planned_nor_compiled(compiles, folder, monkeypatch):
    first = value(afresh(looped, X, np.array([3, 1])))
    np.testing.assert_allclose(first, value(gd.jit(looped, on="cpu")(X, [3, 1])), atol=1e-6)
    compiles.clear()
    assert value(afresh(looped, X[:37], np.array([3, 1]))).shape == (2, 30)
    monkeypatch.setattr(pipeline, "lower", None)
    assert_same(value(afresh(looped, X, np.array([3, 1]))), first)
    assert "index 40 is out of range" in afresh(looped, X, np.array([3, 40])).failure().message
    assert compiles == []


def test_options_and_the_compiler_are_part_of_the_key(compiles, folder, monkeypatch):
    def count(**options):
        compiles.clear()
        value(afresh(lambda x: x * x + x, X, **options))
        return len(compiles)

    assert [count(), count(), count(fast_math=True), count(cache=False)] == [1, 0, 1, 1]
    monkeypatch.setattr("gpudsl.base.disk_cache.fingerprint", lambda: "later")
    assert count() == 1
    monkeypatch.setattr(machine, "host", partial(machine.host()._replace, cpu="generic"))
    assert count() == 1


def test_every_folder_and_kind_of_file_in_the_package_is_part_of_the_key(tmp_path):
    root, bytecode = tmp_path / "gpudsl", shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(gd.__file__).parent, root, ignore=bytecode)
    seen = {hash_tree(root)}
    assert seen == {fingerprint()}
    sample = {(path.parent, path.suffix): path for path in root.rglob("*") if path.is_file()}
    assert {".py", ".ll", ".h", ".cpp"} <= {suffix for _, suffix in sample}
    for path in sample.values():
        path.write_bytes(path.read_bytes() + b" ")
        key = hash_tree(root)
        assert key not in seen, path
        seen.add(key)
    path.rename(path.with_name(path.name + "_"))
    assert hash_tree(root) not in seen


DAMAGE = {
    "truncated": lambda data, _: data[: len(data) // 2],
    "emptied": lambda data, _: b"",
    "altered": lambda data, _: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "swapped": lambda _, other: other,
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_entry_is_made_again(how, compiles, folder):
    value(afresh(gd.negative, X))
    whole = {path: path.read_bytes() for path in folder.glob("*.gpudsl")}
    for (path, data), other in zip(whole.items(), reversed(whole.values()), strict=True):
        path.write_bytes(DAMAGE[how](data, other))
    assert_same(value(afresh(gd.negative, X)), -X)
    assert len(compiles) == 2
    assert {path: path.read_bytes() for path in folder.glob("*.gpudsl")} == whole


def test_a_folder_that_cannot_be_written_only_costs_time(compiles, folder, monkeypatch):
    folder.write_text("a file is in the way")
    assert_same(value(afresh(gd.negative, X)), -X)
    folder.unlink()

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert_same(value(afresh(gd.negative, X)), -X)
    assert list(folder.iterdir()) == []


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    store = Store(tmp_path, 40 << 10)
    (tmp_path / "notes.txt").write_text("mine")
    for number in range(50):
        store.write(store.name(number), bytes(4000))
        os.utime(store._path(store.name(number)), (number, number))
        assert store.read(store.name(0)) == bytes(4000)
        assert sum(each.nbytes for each in store.entries()) <= store.capacity
    assert store.read(store.name(48))
    assert store.read(store.name(1)) is None
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_command(compiles, folder, monkeypatch):
    def command(name):
        return CliRunner().invoke(app, ["cache", name])

    assert "entries  0" in command("info").output
    value(afresh(gd.negative, X))
    assert "entries  2" in command("info").output
    assert "removed 2 entries" in command("clear").output
    assert "entries  0" in command("info").output
    monkeypatch.setenv("GPUDSL_CACHE_BYTES", "1 GB")
    assert (command("info").exit_code, command("info").output.count("\n")) == (1, 1)
    assert "whole number" in afresh(gd.negative, X).failure().message


@pytest.mark.parametrize("interpreter", ["cuda-sim"], indirect=True)
def test_a_gpu_keeps_its_plan_and_its_binary(interpreter, folder, monkeypatch):
    def run():
        monkeypatch.setattr(GPUDevice, "caches", MemoryCaches())
        return value(gd.jit(lambda x: x.sum(axis=0), on=CUDA(simulate=True))(X))

    first = run()
    monkeypatch.setattr(pipeline, "lower", None)
    monkeypatch.setattr(CUDA(simulate=True).driver(0), "binary", None)
    assert_same(run(), first)


def test_eight_processes_share_a_cache_and_a_ninth_compiles_nothing(folder):
    script = """
        import sys
        from gpudsl.interpreters.llvm import native
        compile_text, texts = native.object_code, []
        native.object_code = lambda *a, **k: texts.append(a) or compile_text(*a, **k)
        x = np.arange(1000.0)
        fs = [lambda x, k=k: (x * x)[::k].sum() for k in (1, 2, 3)]
        right = [gd.jit(f)(x).unwrap() == f(x) for f in fs]
        print(all(right), len(texts), "ml_dtypes" in sys.modules)
    """
    start = partial(in_new_process, GPUDSL_BACKEND="llvm")
    with ThreadPoolExecutor(8) as pool:
        assert {each[0] for each in pool.map(start, [script] * 8)} == {"True"}
    assert start(script) == ["True", "0", "False"]


def test_eight_threads_run_and_compile_at_once(folder):
    together, large = threading.Barrier(8, timeout=120), np.arange(300_000.0)
    shared = gd.jit(lambda x: x.cumsum(), on="llvm")

    def work(number):
        together.wait()
        for turn in range(12):
            f = gd.jit(lambda x: x.astype(gd.int64) ** (number + 3) << turn % 3, on="llvm")  # noqa: B023
            assert_same(value(f(large[:50])), np.arange(50) ** (number + 3) << turn % 3)
            assert_same(value(shared(large + number)), (large + number).cumsum())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.skipif(not machine.host().has_tier0, reason="this processor has no tier 0")
@pytest.mark.parametrize("name", ["gelu", "haversine", "softmax", "running_sum", "attention"])
def test_tier0_code_tiers_up_once_and_gives_the_same_bits(name, compiles, monkeypatch):
    monkeypatch.setattr(code, "TIER0_RUNS", 3)
    workload = workloads.WORKLOADS[name]
    xs = workload._replace(shapes=[(37, 19)] * len(workload.shapes)).inputs()
    f = gd.jit(partial(workload.function, gd), on=LLVM())
    first, count = value(f(*xs)), len(compiles)
    for _ in range(6):
        assert_same(value(f(*xs)), first)
        finish_compiling()
    assert sorted(compiles) == sorted(compiles[:count] * 2)


def test_much_work_never_runs_tier0_code(compiles):
    f = gd.jit(gd.negative, on=LLVM())
    value(f(X))
    value(f(np.zeros(5_000_000, np.float32)))
    kernels = LLVMDevice.caches.kernels._entries
    assert not next(reversed(kernels.values())).is_tier0  # The one used last.


@pytest.mark.parametrize("groups", ["0::/a/b", "4:cpu,cpuacct:/a/b\n3:memory:/c"])
def test_a_quota_above_the_process_counts(groups, tmp_path):
    files = {
        "proc/self/cgroup": groups,
        "sys/fs/cgroup/a/b/cpu.max": "max 100000",
        "sys/fs/cgroup/a/cpu.max": "250000 100000",
        "sys/fs/cgroup/cpu,cpuacct/a/b/cpu.cfs_quota_us": "-1",
        "sys/fs/cgroup/cpu,cpuacct/a/b/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(machine.quotas(tmp_path)) == [3]


def test_a_repeated_call_means_what_the_first_did(monkeypatch):
    f, at = gd.jit(lambda x, by, at: {"y": (x * by + np.float32([1, 2]))[at]}), np.array([0])
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    for each in (x, x, x + 1, x[::-1], np.asfortranarray(x), *[x.astype(">f4")] * 2):
        for by in (0.5, 2.0):
            assert_same(value(f(each, by, at))["y"], (each * by + np.float32([1, 2]))[at])
    error = f(x, 0.5, at + 9).failure()
    assert (type(error), __file__ in error.where) == (gd.InvalidArgument, True)
    monkeypatch.setenv("GPUDSL_BACKEND", "nothing")
    assert isinstance(f(x, 0.5, at).failure(), gd.DeviceUnavailable)
