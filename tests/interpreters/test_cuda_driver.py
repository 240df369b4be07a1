"""The CUDA driver, on hand-written kernels, with faults injected through the stand-ins."""

import ctypes
import gc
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
from gpudsl.interpreters.cuda.driver import CUDADriver
from gpudsl.interpreters.cuda.nvrtc import compile_cubin
from gpudsl.interpreters.cuda.stand_in import CUDAError
from gpudsl.interpreters.gpu.driver import Dispatch, LibraryCall, Span
from gpudsl.interpreters.gpu.loading import Once, Owner
from gpudsl.runtime.registry import lookup
from tests import nvidia
from tests.tools import require

SOURCE = """
typedef unsigned int u32; typedef float f32;
struct add_arguments { u32 count; f32 amount; };
extern "C" __global__ void __launch_bounds__(64) add(
    const f32* __restrict__ b0, f32* __restrict__ b1, const add_arguments a) {
  u32 i = blockIdx.x * 64 + threadIdx.x;
  if (i < a.count) b1[i] = b0[i] * b0[i] + a.amount;
}
"""
X = np.arange(64, dtype=np.float32)


def fresh(arch="sm_90", **changes):
    try:
        found = stand_in.stand_ins(arch)
    except gd.DeviceUnavailable as error:
        require(False, error.message)
    return CUDADriver(found._replace(**changes), 0)


@pytest.fixture(scope="module")
def driver():
    return fresh()


@pytest.fixture(scope="module")
def kernel(driver):
    return driver.build(SOURCE, ["add"], debug=False)[0]


def put(driver, array):
    return Span(driver.write(array.reshape(-1).view(np.uint8)), 0, array.nbytes)


def get(driver, memory, dtype=np.float32):
    into = np.empty(memory.size, np.uint8)
    driver.read(memory, into)
    return into.view(dtype)


def add(kernel, source, target, count=64):
    return Dispatch(kernel, 1, 64, [source, target], struct.pack("If", count, 1), "the adder")


def run(driver, kernel, *, debug=False, **changes):
    middle, out = Span(driver.allocate(1024), 256, 256), Span(driver.allocate(256), 0, 256)
    first = add(kernel, put(driver, X), middle)._replace(**changes)
    driver.submit([first, add(kernel, middle, out)], debug=debug)
    return get(driver, out.memory)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_kernels_run_in_order_from_many_threads(driver, kernel):
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: run(driver, kernel), range(16)):
            np.testing.assert_array_equal(result, (X * X + 1) ** 2 + 1)


def test_only_debug_waits_before_a_read(driver, kernel, monkeypatch):
    waits = []
    monkeypatch.setattr(stand_in.Stream, "synchronize", lambda _: waits.append(1))
    run(driver, kernel)
    assert not waits
    run(driver, kernel, debug=True)
    assert len(waits) == 2


def test_uploads_wait_only_once_too_many_bytes_are_staged(monkeypatch):
    driver, waits = fresh(), []
    monkeypatch.setattr("gpudsl.interpreters.cuda.driver.MOST_BYTES", 2 * X.nbytes)
    monkeypatch.setattr(stand_in.Stream, "synchronize", lambda _: waits.append(1))
    for _ in range(9):
        get(driver, put(driver, X).memory)
    assert not waits
    for _ in range(9):
        put(driver, X)
    assert len(waits) == 2


class Busy(stand_in.Stream):
    """A non-blocking stream, whose work is done only once something waits for it."""

    def __init__(self):
        self.work, self.waited_for = [], []

    def record(self):
        return self

    def wait_event(self, event):
        self.waited_for.append(event)


@pytest.fixture
def busy(driver, monkeypatch):
    """The caller's current stream."""
    null = driver._cupy.cuda.Stream.null
    monkeypatch.setattr(null, "wait_event", lambda event: [work() for work in event.work])
    yield Busy().use()
    null.use()


def test_every_call_has_the_device_and_the_stream_current(driver, kernel, busy, monkeypatch):
    cuda, devices, seen = driver._cupy.cuda, [], []
    monkeypatch.setattr(stand_in.Device, "__enter__", lambda self: devices.append(self.id))
    monkeypatch.setattr(stand_in.Device, "__exit__", lambda *_: devices.pop() and None)

    def watch(owner, name):
        def watched(*args, **options):
            seen.append([*devices, cuda.get_current_stream()])
            return call(*args, **options)

        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    watch(stand_in.Cupy, "empty")
    watch(stand_in.RawKernel, "__call__")
    watch(stand_in.DeviceArray, "get")
    run(driver, kernel)
    assert seen == [[0, cuda.Stream.null]] * 6
    with pytest.raises(gd.KernelFailed):
        run(driver, kernel, blocks=0)
    assert (devices, cuda.get_current_stream()) == ([], busy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threads": 128}, "128 threads"),
        ({"blocks": 0}, "0 blocks"),
        ({"blocks": 1 << 31}, "blocks"),
        ({"constants": bytes(4088)}, "4104 bytes of arguments"),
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
    with pytest.raises(gd.KernelFailed, match="needs sm_80"):
        fresh("sm_75").build('asm("mma.sync.aligned");', [], debug=False)
    with pytest.raises(gd.KernelFailed, match=r"(?s)does not compile.*nonsense"):
        driver.build(SOURCE.replace("a.amount", "nonsense"), ["add"], debug=False)


def test_device_memory_is_limited_and_comes_back(monkeypatch):
    monkeypatch.setattr(stand_in, "MEMORY_BYTES", 1000)
    driver = fresh()
    view = driver.allocate(600)[256:]
    gc.collect()
    with pytest.raises(gd.OutOfMemory, match="600 in use"):
        driver.allocate(600)
    del view
    assert driver.allocate(600).size == 600


@pytest.mark.parametrize(
    ("owner", "method", "error", "kind"),
    [
        (stand_in.Cupy, "empty", MemoryError(), gd.OutOfMemory),
        (stand_in.Cupy, "empty", CUDAError(2), gd.OutOfMemory),
        (stand_in.Cupy, "empty", CUDAError(700), gd.KernelFailed),
        (stand_in.Cupy, "empty", CUDAError(999), gd.Other),
        (stand_in.Cupy, "array", CUDAError(1), gd.TransferFailed),
        (stand_in.RawKernel, "__call__", CUDAError(701), gd.KernelFailed),
        (stand_in.DeviceArray, "get", CUDAError(1), gd.TransferFailed),
        (stand_in.DeviceArray, "get", CUDAError(716), gd.KernelFailed),
    ],
)
def test_errors_get_their_kinds(driver, kernel, monkeypatch, owner, method, error, kind):
    monkeypatch.setattr(owner, method, raising(error))
    with pytest.raises(kind) as caught:
        run(driver, kernel)
    assert kind is not gd.Other or caught.value.code == 999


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


def foreign(array, device=(2, 0)):
    return SimpleNamespace(__dlpack__=array.__dlpack__, __dlpack_device__=lambda: device)


@pytest.mark.parametrize("device", [(2, 0), (13, 0)])
@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.int64])
def test_borrowing_copies_only_when_it_must(driver, dtype, device):
    base = stand_in.simulator.allocate(48 * 8).view(dtype)[:48]
    base[:] = np.arange(48) % 5
    grid = base.reshape(6, 8)
    for array, copy, shared in [
        (grid, False, True),
        (base[:1].reshape(()), False, True),
        (grid, True, False),
        (grid.T, False, False),
        (base[1:], False, False),
        (base[::-2], False, False),
    ]:
        memory, shape, found = driver.borrow(foreign(array, device), copy=copy)
        assert (shape, found) == (array.shape, dtype)
        assert (memory.data.ptr == array.ctypes.data) == shared
        assert memory.data.ptr % 16 == 0
        np.testing.assert_array_equal(get(driver, memory, dtype), array.ravel())
    assert driver.borrow(foreign(grid[:0]), copy=True) == (None, (0, 8), dtype)


@pytest.mark.parametrize("copy", [False, True])
def test_an_array_is_not_read_before_the_current_stream_has_made_it(driver, busy, copy):
    host = stand_in.simulator.allocate(X.nbytes).view(np.float32)
    busy.work.append(lambda: np.copyto(host, X))
    memory, _, _ = driver.borrow(foreign(host), copy=copy)
    np.testing.assert_array_equal(get(driver, memory), X)


def test_cupys_stream_waits_for_a_copy_and_for_others_the_host_does(driver, busy, monkeypatch):
    null, waits = driver._cupy.cuda.Stream.null, []
    monkeypatch.setattr(null, "synchronize", lambda: waits.append(1))
    monkeypatch.setattr(null, "record", lambda: "the copy")
    own = driver._cupy.array(X)
    vars(own).update(vars(foreign(own._host)))
    driver.borrow(own, copy=True)
    assert (busy.waited_for, waits) == (["the copy"], [])
    driver.borrow(foreign(X), copy=True)
    assert (busy.waited_for, waits) == (["the copy"], [1])


def test_a_system_with_no_fork_can_open_a_device(monkeypatch):
    monkeypatch.delattr(os, "register_at_fork")
    assert fresh().profile.blas


def test_what_cannot_be_borrowed_says_why(driver):
    needs_grad = foreign(X)
    needs_grad.__dlpack__ = raising(BufferError("requires gradient, use tensor.detach()"))
    for obj, message in [
        (needs_grad, "detach"),
        (foreign(X, (2, 1)), "on CUDA device 1"),
        (X, "not in CUDA memory"),
        (foreign(X.astype(np.complex64)), "complex"),
        (object(), "__dlpack_device__"),
    ]:
        with pytest.raises(gd.InvalidArgument, match=message):
            driver.borrow(obj, copy=False)


def test_a_forked_child_is_told_to_spawn(monkeypatch):
    driver = fresh(owner=Owner("CUDA"))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(gd.DeviceUnavailable, match="spawn"):
        driver.allocate(8)


def test_each_missing_piece_names_its_remedy(kernel, monkeypatch):
    found = stand_in.stand_ins("sm_90")
    monkeypatch.setattr(ctypes, "CDLL", raising(OSError()))
    with pytest.raises(gd.DeviceUnavailable, match="ubuntu-drivers install"):
        libraries.load()
    monkeypatch.setattr(ctypes, "CDLL", lambda _: None)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(gd.DeviceUnavailable, match="pip install cupy-cuda13x"):
        libraries.load()
    with pytest.raises(gd.DeviceUnavailable, match=r"sm_90.*upgrade nvidia-cuda-nvrtc"):
        libraries.usable_devices(found._replace(nvrtc=stand_in.Nvrtc("sm_75")))
    monkeypatch.setattr(stand_in.Runtime, "getDeviceCount", raising(CUDAError(100)))
    with pytest.raises(gd.DeviceUnavailable, match="nvidia-smi"):
        libraries.usable_devices(found)


def test_a_missing_cublas_is_no_error(monkeypatch):
    nvidia.nvrtc()
    cuda = type("Cuda", (), {"cublas": property(raising(ImportError("libcublas")))})()
    monkeypatch.setattr(ctypes, "CDLL", lambda _: None)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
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
