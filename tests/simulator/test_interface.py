"""Building, launching and allocating: bad input, threads, Ctrl-C, resources and the compiler."""

import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters.simulator import BuildError, Fault, allocate, build, compiler, native
from tests.simulator.kernels import buffer, kernel, run, source

X = np.arange(128, dtype=np.uint32)
ADD = "y[b * 64 + t] = x[b * 64 + t] + a.n;"


def test_kernels_tell_their_needs(host, language):
    bodies = {
        "plain": "// SHARED u32 s[9]; asm( kernel __global__ double {",
        "tiled": "SHARED u16 s[3]; alignas(16) SHARED float r[SIDE][SIDE + 1];",
    }
    kernels = build(source(language, bodies, "enum { SIDE = 4 };"), language).kernels
    assert [(each.name, each.shared_bytes, each.most_threads) for each in kernels.values()] == [
        ("plain", 0, 64),
        ("tiled", 16 + 80, 64),
    ]


def test_a_kernel_with_no_bound_takes_the_largest_block():
    text = """extern "C" __global__ void k(unsigned* y) {
      __shared__ unsigned s[1024];
      s[threadIdx.x] = threadIdx.x; __syncthreads();
      y[threadIdx.x] = s[blockDim.x - 1 - threadIdx.x];
    }"""
    mirror, y = build(text, "cuda").kernels["k"], allocate(4096)
    assert mirror.most_threads is None
    for threads in (1024, 33):
        mirror.launch(1, threads, [y])
        np.testing.assert_array_equal(y.view(np.uint32)[:threads], np.arange(threads)[::-1])
    with pytest.raises(Fault, match="1025 threads"):
        mirror.launch(1, 1025, [y])


@pytest.mark.parametrize(
    ("language", "body", "message"),
    [
        ("cuda", "y[0] = missing;", r"kernel.txt:4.*missing"),
        ("cuda", "{", "never closed"),
        ("cuda", "void elsewhere(); elsewhere();", "elsewhere"),
        ("cuda", 'asm("popc.b32 %0, %1;" : "=r"(t) : "r"(b));', "unknown PTX instruction `popc"),
        ("cuda", 'float v; asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "r"(t));', "do not fit"),
        ("cuda", 'float v; asm("cvt.f32.f16 %0, %2;" : "=f"(v) : "h"(t));', "do not fit"),
        ("cuda", 'float v; asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(t));', "does not fit"),
        ("cuda", "extern __shared__ u32 s[];", "fixed size"),
        ("cuda", "__shared__ u32 s[4]; y[0] = sizeof(s);", "size of a shared array"),
        ("cuda", "\n#define S __shared__ u32 s[4];\n", "shared"),
        ("cuda", "u32 v[1 << 20]; v[t] = 1;", "frame"),
        ("metal", "double v = 1;", "Metal has no `double`"),
        ("metal", "long long v = 1;", "Metal has no `long long`"),
        ("metal", "y[0] = simd_shuffle_xor(ulong(t), 1);", "64-bit"),
        ("metal", "simdgroup_float8x8 m; y[0] = m.elements[0];", "private"),
    ],
)
def test_text_is_refused(host, language, body, message):
    with pytest.raises(BuildError, match=message):
        kernel(language, body)


def test_metal_buffers_are_numbered_without_repeats():
    with pytest.raises(BuildError, match="no gap or repeat"):
        build(source("metal", {"k": ""}).replace("buffer(1)", "buffer(0)"), "metal")


def test_bad_launches(language):
    add, x, y = kernel(language, ADD), buffer(X), buffer(X)
    for blocks, threads, arguments, message in [
        (1, 65, [x, y, bytes(4)], "65 threads.*1 to 64"),
        (1, 0, [x, y, bytes(4)], "0 threads"),
        (0, 64, [x, y, bytes(4)], "0 blocks"),
        (2**31, 64, [x, y, bytes(4)], "2147483648 blocks"),
        (1, 64, [x, y], "2 arguments for 3"),
        (1, 64, [x, y, bytes(8)], "a takes 4 bytes, and was given 8"),
        (1, 64, [x, bytes(512), bytes(4)], "takes a buffer|read-only"),
        (1, 64, [x, y, allocate(3)], "given a buffer|out-of-bounds"),
        (1, 64, [x[:0], y, bytes(4)], "out-of-bounds"),
        (1, 64, [x[::2], y, bytes(4)], "contiguous uint8"),
        (1, 64, [X, y, bytes(4)], "contiguous uint8"),
        (1, 64, [None, y, bytes(4)], "contiguous uint8"),
    ]:
        with pytest.raises(Fault, match=message):
            add.launch(blocks, threads, arguments)


def test_allocate():
    memory = allocate(1000)
    assert (memory.shape, memory.dtype, memory.ctypes.data % 256) == ((1000,), np.uint8, 0)
    assert (memory.view(np.float32) > 1e30).all()
    with pytest.raises(MemoryError):
        allocate(1 << 60)


def test_buffers_too_large_for_the_kept_arena(language):
    x = np.arange(1 << 23, dtype=np.uint32)
    ends = kernel(language, "y[t + b * a.n] = x[t + b * a.n];")
    got = run(ends, x, x.size, n=x.size - 64)
    np.testing.assert_array_equal(np.flatnonzero(got), np.r_[x[1:64], x[-64:]])
    with pytest.raises(Fault, match=f"offset {x.nbytes} of argument x"):
        run(ends, x, x.size, n=x.size - 63)


def test_threads_build_and_launch_at_once(language):
    def work(n):
        add = kernel(language, f"for (u32 i = 0; i < 700; ++i) {{}} BARRIER; {ADD}")
        return all((run(add, X, 128, n) == X + n).all() for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_signal_ends_a_launch_that_would_not_end(language, monkeypatch):
    monkeypatch.setattr(native, "MOST_STEPS", 1 << 62)
    spin = kernel(language, f"while (a.n) {{}} {ADD}")
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    gc.disable()  # Python drops what is raised in the collector's callbacks.
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            run(spin, X, 128, n=1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
        gc.enable()
    np.testing.assert_array_equal(run(spin, X, 128), X)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_launches_and_dropped_programs_leave_nothing_behind():
    def usage():
        gc.collect()
        status = Path("/proc/self/status").read_text()
        kilobytes = int(status.partition("VmSize:")[2].split()[0])
        libraries = Path("/proc/self/maps").read_text().count("unit.so")
        return kilobytes, libraries, len(os.listdir("/proc/self/fd"))

    def work():
        add, x = kernel("cuda", ADD), buffer(X)
        for size, launches in [(1 << 16, 1000), (1 << 25, 3)]:
            y = allocate(size)
            for _ in range(launches):
                add.launch(2, 64, [x, y, bytes(4)])

    work()
    before = usage()
    work()
    after = usage()
    assert after[1:] == before[1:]
    assert after[0] - before[0] < 64 << 10  # Each kind of launch maps over 200 MB in all.


@pytest.mark.parametrize("command", ["no-such-compiler", "false", "'"])
def test_a_bad_compiler_is_unavailable(command, monkeypatch):
    monkeypatch.setenv("CXX", command)
    with pytest.raises(gd.DeviceUnavailable, match="CXX"):
        kernel("cuda", "")


def test_no_compiler_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(gd.DeviceUnavailable, match="install"):
        compiler()


@pytest.mark.parametrize("usable", [True, False])
def test_processes_race_to_fill_the_cache_or_do_without(tmp_path, usable):
    home = tmp_path / "a home, or not"
    home.mkdir() if usable else home.touch()
    code = "from tests.simulator.kernels import kernel, run\n"
    code += f"print(run(kernel('cuda', '{ADD}'), [0] * 128, 128, 7)[0])"
    environment = {
        **os.environ,
        "GPUDSL_CACHE_DIR": os.path.relpath(home, Path(__file__).parents[2]),
    }
    children = [
        subprocess.Popen(
            [sys.executable, "-W", "error", "-c", code],
            env=environment,
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for _ in range(1 + usable)
    ]
    assert {child.communicate()[0].strip() for child in children} == {b"7"}
    assert len(list(tmp_path.glob("**/simulator/*"))) == usable
