"""The CUDA driver, on hand-written kernels, with faults injected through the stand-ins."""

import ctypes
import itertools
import os
import pickle
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.schedule.gpu.library import Gemm, Matrices
from gpudsl.interpreters import CUDA
from gpudsl.interpreters.cuda import blas, libraries, stand_in, stand_in_blas
from gpudsl.interpreters.cuda.nvrtc import compile_cubin
from gpudsl.interpreters.cuda.stand_in_errors import CUDAError
from gpudsl.interpreters.gpu.driver import LibraryCall, Span
from gpudsl.interpreters.gpu.loading import Once, Owner
from gpudsl.runtime.registry import lookup
from tests import nvidia
from tests.cuda_rig import SOURCE, X, add, fresh, get, put, raising, spy


@pytest.fixture(scope="module")
def driver():
    return fresh()


@pytest.fixture(scope="module")
def kernel(driver):
    return driver.build(SOURCE, ["add"], debug=False)[0]


def run(driver, kernel, *, debug=False, **changes):
    middle, out = Span(driver.allocate(1024), 256, 256), Span(driver.allocate(256), 0, 256)
    first = add(kernel, put(driver, X), middle)._replace(**changes)
    driver.submit([first, add(kernel, middle, out)], debug=debug)
    return get(driver, out.memory)


def test_kernels_run_in_order_from_many_threads(driver, kernel):
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: run(driver, kernel), range(16)):
            np.testing.assert_array_equal(result, (X * X + 1) ** 2 + 1)


def test_only_debug_waits_before_a_read(driver, kernel, monkeypatch):
    waits = spy(monkeypatch, driver, "cuStreamSynchronize")
    run(driver, kernel)
    assert len(waits) == 1
    run(driver, kernel, debug=True)
    assert len(waits) == 1 + 3


@pytest.mark.parametrize("callers_context", [0, 99])
def test_the_callers_context_and_stream_are_put_back(driver, kernel, monkeypatch, callers_context):
    api, cupy, streams = driver._context.api, driver._context.cupy, []
    monkeypatch.setattr(api._local, "context", callers_context, raising=False)
    monkeypatch.setattr(cupy._local, "stream", callers := cupy.cuda.Stream(), raising=False)
    alloc = driver._alloc
    monkeypatch.setattr(
        driver, "_alloc", lambda n: streams.append(cupy.cuda.get_current_stream()) or alloc(n)
    )
    run(driver, kernel)
    assert streams == [driver._context.streams.default.cupy_stream] * 3  # Each has its own arena.
    with pytest.raises(gd.KernelFailed):
        run(driver, kernel, blocks=0)
    assert cupy.cuda.get_current_stream() == callers
    # To have no context is to be on device 0. The null driver's tests have another device.
    assert api.cuCtxGetCurrent()[1] == (callers_context or driver._context._handle)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threads": 128}, "128 threads"),
        ({"blocks": 0}, "0 blocks"),
        ({"blocks": 1 << 31}, "blocks"),
        ({"blocks": 2, "constants": struct.pack("If", 65, 0)}, "bounds"),
    ],
)
def test_limits_and_faults_are_typed_and_leave_the_device_usable(driver, kernel, changes, message):
    with pytest.raises(gd.KernelFailed, match=f"(?s)the adder: .*{message}"):
        run(driver, kernel, **changes)
    assert run(driver, kernel)[0] == 2


def test_what_the_assembler_would_refuse_is_refused(driver):
    hoard = SOURCE.replace("u32 i =", "__shared__ f32 s0[12289]; s0[0] = 0; u32 i =")
    with pytest.raises(gd.KernelFailed, match="49156 bytes of shared memory"):
        driver.build(hoard, ["add"], debug=False)
    with pytest.raises(gd.KernelFailed, match="4104 bytes of arguments"):
        driver.build(SOURCE.replace("f32 amount;", "f32 amount, more[1020];"), ["add"], debug=False)
    with pytest.raises(gd.KernelFailed, match="needs sm_80"):
        fresh("sm_75").build('asm("mma.sync.aligned");', [], debug=False)
    with pytest.raises(gd.KernelFailed, match=r"(?s)does not compile.*nonsense"):
        driver.build(SOURCE.replace("a.amount", "nonsense"), ["add"], debug=False)


def test_device_memory_is_limited_and_comes_back(monkeypatch):
    monkeypatch.setattr(stand_in, "MEMORY_BYTES", 1000)
    driver = fresh()
    memory = driver.allocate(600)
    with pytest.raises(gd.OutOfMemory, match="600 in use"):
        driver.allocate(600)
    del memory
    assert driver.allocate(600).pointer.mem.size == 600


@pytest.mark.parametrize(
    ("failing", "error", "kind"),
    [
        ("alloc", MemoryError(), gd.OutOfMemory),
        ("alloc", CUDAError(2), gd.OutOfMemory),
        ("alloc", CUDAError(700), gd.KernelFailed),
        ("alloc", CUDAError(999), gd.Other),
        ("cuCtxSetCurrent", 999, gd.Other),
        ("cuMemcpyHtoDAsync", 1, gd.TransferFailed),
        ("cuLaunchKernel", 701, gd.KernelFailed),
        ("cuLaunchKernel", 2, gd.OutOfMemory),  # There is no room for its stack.
        ("cuMemcpyDtoHAsync", 1, gd.TransferFailed),
        ("cuStreamSynchronize", 716, gd.KernelFailed),
    ],
)
def test_errors_get_their_kinds(driver, kernel, monkeypatch, failing, error, kind):
    monkeypatch.setattr(driver._context.api._local, "context", 99, raising=False)
    if failing == "alloc":
        monkeypatch.setattr(driver, "_alloc", raising(error))
    else:
        monkeypatch.setattr(driver._context.api, failing, lambda *_: (error,))
    with pytest.raises(kind) as caught:
        run(driver, kernel)
    assert kind is not gd.Other or caught.value.code == 999


def test_a_device_that_is_busy_is_unavailable_but_can_be_planned_for(driver, monkeypatch):
    monkeypatch.setattr(stand_in.Api, "cuDevicePrimaryCtxRetain", lambda *_: (46, None))
    target = CUDA(simulate=True, arch="sm_121")
    assert gd.explain(gd.exp, X, on=target).unwrap().kernels
    error = gd.jit(gd.exp, on=target)(X).failure()
    assert isinstance(error, gd.DeviceUnavailable)
    assert "error 46" in error.message


def laid_out(array, transposed):
    """`array` in a padded buffer of NaNs, and where it lies there."""
    stored = array.swapaxes(1, 2) if transposed else array
    batch, lines, width = stored.shape
    room = np.full((batch, lines + 2, width + 3), np.nan, array.dtype)
    room[:, 1:-1, :width] = stored
    pitch = width + 3 if lines > 1 else 0
    return room, Matrices(width + 3, room[0].size, pitch, transposed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sizes", [(2, 3, 4, 5), (1, 1, 4, 5), (3, 4, 1, 1)])
def test_row_major_products_reach_column_major_blas(driver, dtype, sizes):
    batch, rows, columns, terms = sizes
    draw = np.random.default_rng(0).integers
    a, b, c = (
        draw(-9, 9, (batch, *shape)).astype(dtype)
        for shape in [(rows, terms), (terms, columns), (rows, columns)]
    )
    for flip_a, flip_b, accumulate in itertools.product([False, True], repeat=3):
        start = c if accumulate else c * np.nan
        rooms, places = zip(*map(laid_out, (a, b, start), (flip_a, flip_b, False)), strict=True)
        spans = [
            Span(
                put(driver, np.append(np.zeros(256 // a.itemsize, dtype), x)).memory, 256, x.nbytes
            )
            for x in rooms
        ]
        gemm = Gemm(np.dtype(dtype), *sizes, *places, accumulate)
        driver.submit([LibraryCall(gemm, *spans)], debug=False)
        found = get(driver, spans[2].memory, dtype)[256 // a.itemsize :]
        np.testing.assert_array_equal(found, laid_out(a @ b + c * accumulate, False)[0].ravel())


def square(driver, dtype, pitch=4):
    spans = [put(driver, np.ones((4, 4), dtype)) for _ in range(3)]
    gemm = Gemm(np.dtype(dtype), 1, 4, 4, 4, *[Matrices(0, 0, pitch, False)] * 3, False)
    driver.submit([LibraryCall(gemm, *spans)], debug=False)


def test_blas_has_its_own_math_mode_and_typed_errors(driver, monkeypatch):
    modes = []
    monkeypatch.setattr(stand_in_blas.Cublas, "setMathMode", lambda *args: modes.append(args[2]))
    square(driver, np.float32)
    square(driver, np.float64)
    assert modes == [blas.PEDANTIC_MATH, 0]
    with pytest.raises(gd.KernelFailed, match="cuBLAS: lda is 3"):
        square(driver, np.float32, pitch=3)
    with pytest.raises(gd.KernelFailed, match="out of bounds"):
        square(driver, np.float32, pitch=5)
    monkeypatch.setattr(stand_in_blas.Cublas, "create", raising(stand_in_blas.CUBLASError(3)))
    with pytest.raises(gd.OutOfMemory):
        square(fresh(), np.float32)
    assert not fresh(cublas=None).profile.blas


def test_a_system_with_no_fork_can_open_a_device(monkeypatch):
    monkeypatch.delattr(os, "register_at_fork")
    assert fresh().profile.blas


def test_a_forked_child_is_told_to_spawn(monkeypatch):
    driver = fresh(owner=Owner("CUDA"))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    driver._context._reset_lock()  # As a fork does.
    with pytest.raises(gd.DeviceUnavailable, match="spawn"):
        driver.allocate(8)


def machine(monkeypatch, *, driver, nvrtc=(13, 0), cupy=None):
    """Gives `libraries.load` a driver and an NVRTC of these versions."""
    library = SimpleNamespace(cuDriverGetVersion=lambda out: setattr(out.contents, "value", driver))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    compiler = SimpleNamespace(nvrtcVersion=lambda: (0, *nvrtc))
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", compiler)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "cupy", cupy)


@pytest.mark.parametrize(
    ("driver", "nvrtc", "message"),
    [
        (11080, (13, 0), "CUDA 11.8, which is too old.*ubuntu-drivers install"),
        (12040, (13, 5), "CUDA 12.4, and cannot be used with NVRTC 13.5.*the cuda12 extra"),
        (12040, (12, 9), "needs the cuda12 extra, or `pip install cupy-cuda12x"),
        (13000, (13, 5), "needs the cuda extra, or `pip install cupy-cuda13x"),
        (14000, (13, 5), "needs the cuda extra"),
    ],
)
def test_the_driver_decides_what_to_install(monkeypatch, driver, nvrtc, message):
    machine(monkeypatch, driver=driver, nvrtc=nvrtc)
    with pytest.raises(gd.DeviceUnavailable, match=message):
        libraries.load()


def test_each_missing_piece_names_its_remedy(kernel, monkeypatch):
    found = stand_in.stand_ins("sm_90")
    monkeypatch.setattr(ctypes, "CDLL", raising(OSError()))
    with pytest.raises(gd.DeviceUnavailable, match="ubuntu-drivers install"):
        libraries.load()
    with pytest.raises(gd.DeviceUnavailable, match=r"sm_90.*upgrade nvidia-cuda-nvrtc"):
        libraries.usable_devices(found._replace(nvrtc=stand_in.Nvrtc("sm_75")))
    monkeypatch.setattr(stand_in.Runtime, "getDeviceCount", raising(CUDAError(100)))
    with pytest.raises(gd.DeviceUnavailable, match="nvidia-smi"):
        libraries.usable_devices(found)
    monkeypatch.setattr(stand_in.Runtime, "getDeviceCount", raising(CUDAError(35)))
    monkeypatch.setattr(found.api, "cuDriverGetVersion", lambda: (0, 12020))
    with pytest.raises(gd.DeviceUnavailable, match=r"12\.2.*this build of cupy.*cuda12"):
        libraries.usable_devices(found)


def test_a_missing_cublas_is_no_error(monkeypatch):
    cuda = type("Cuda", (), {"cublas": property(raising(ImportError("libcublas")))})()
    machine(monkeypatch, driver=13000, cupy=SimpleNamespace(cuda=cuda))
    assert libraries.load().cublas is None


def test_loading_happens_once_whatever_comes_of_it():
    calls = []

    @Once
    def load(works):
        calls.append(works)
        return object() if works else raising(gd.DeviceUnavailable("no"))()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(load, [True] * 40))) == 1
    for _ in range(2):
        with pytest.raises(gd.DeviceUnavailable, match="no"):
            load(False)
    assert calls == [True, False]


def test_no_library_is_imported_until_it_could_be_used():
    script = """
import ctypes, sys
load = ctypes.CDLL
ctypes.CDLL = lambda name, *args, **kw: load("absent" if "cuda" in str(name) else name, *args, **kw)
from gpudsl.interpreters import CUDA, Metal, OpenCL
import gpudsl as gd
assert isinstance(gd.run(gd.list_devices(), CUDA()).failure(), gd.DeviceUnavailable)
assert not {"cupy", "cuda.bindings", "Metal", "pyopencl"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_names_options_and_profiles(driver):
    turing = CUDA(simulate=True, arch="sm_75")
    copy = pickle.loads(pickle.dumps(turing))
    assert (CUDA().name, copy.name, lookup("cuda-sim").arch) == ("cuda", "cuda-sim", "sm_90")
    assert copy.driver(0) is turing.driver(0)
    assert copy.driver(0).profile == CUDA().profile("sm_75")
    assert [CUDA().profile(arch).matrix_unit for arch in ("sm_75", "sm_80")] == [None, "mma"]
    for bad in ("sm_70", "", 90, ["sm_90"]):
        with pytest.raises(gd.InvalidArgument, match="sm_75, sm_80"):
            CUDA(simulate=True, arch=bad)
    with pytest.raises(gd.InvalidArgument, match="simulate=True"):
        CUDA(arch="sm_90")
    with pytest.raises(gd.DeviceUnavailable, match="no device 1"):
        turing.driver(1)


def test_real_nvrtc_keeps_arithmetic_exact():
    code, log = nvidia.cubin(SOURCE, "sm_90")
    text = nvidia.sass(code)
    assert "FMUL" in text
    assert "FADD" in text
    assert "FFMA" not in text
    assert ".FTZ" not in text
    assert nvidia.spills(log) == 0
    quotient = nvidia.sass(nvidia.cubin(SOURCE.replace("] * b0", "] / b1"), "sm_90")[0])
    assert "FCHK" in quotient  # The test for operands that the quick division cannot round.


def test_real_nvrtc_reports_errors_spills_and_lines():
    with pytest.raises(gd.KernelFailed, match=r"(?s)sm_75.*nonsense"):
        nvidia.cubin(SOURCE.replace("a.amount", "nonsense"), "sm_75")
    with pytest.raises(gd.Other, match="architecture"):
        nvidia.cubin(SOURCE, "sm_11")
    for debug in (False, True):
        code, _ = compile_cubin(nvidia.nvrtc(), SOURCE, "sm_90", debug=debug)
        assert (b".debug_line" in code) == debug
    assert nvidia.spills("8 bytes stack frame, 4 bytes spill stores, 12 bytes spill loads") == 16


@pytest.mark.parametrize("name", ["cuda-sim", "metal-sim"])
def test_a_simulator_goes_on_working_after_fork(driver, name):
    script = f"""
import os, gpudsl as gd
twice = gd.jit(lambda x: x + x, on={name!r})
assert twice([1, 2]).unwrap().tolist() == [2, 4]
if not os.fork():
    os._exit(twice([1, 2, 3]).unwrap().tolist() != [2, 4, 6])
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
