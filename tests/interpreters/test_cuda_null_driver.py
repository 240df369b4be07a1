"""`cuda` over the real cupy, cuda-bindings and NVRTC, and a driver that only logs its calls."""

import inspect
import os
import platform
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import gpudsl as gd
from benchmarks import null_driver
from gpudsl.interpreters.cuda import blocks, staging
from tests import nvidia
from tests.tools import require

pytestmark = pytest.mark.sweep

ROOT = Path(__file__).parents[2]
PRELUDE = """
import os, sys
import numpy as np
from benchmarks import null_driver
null_driver.install(sys.argv[1])
import gpudsl as gd

def phase(name):
    with open(os.environ["NULL_DRIVER_LOG"], "a") as log:
        print("phase", name, file=log)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    nvidia.nvrtc()
    require(platform.system() == "Linux" and shutil.which("cc"), "it needs Linux and a C compiler")
    return null_driver.build(tmp_path_factory.mktemp("null_driver"))


def logged(library, scenario, **environment):
    """Runs a function in a process of its own. It gives the calls of each phase, and stderr."""
    log = library.with_name(scenario.__name__)
    script = (
        f"{PRELUDE}\n{textwrap.dedent(inspect.getsource(scenario))}\n{scenario.__name__}(phase)"
    )
    environment |= {"NULL_DRIVER_LOG": str(log), "CUPY_CACHE_DIR": str(library.parent)}
    inherited = {key: text for key, text in os.environ.items() if key != "GPUDSL_BACKEND"}
    done = subprocess.run(
        [sys.executable, "-c", script, library],
        cwd=ROOT,
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    phases = {"start": (calls := [])}
    for name, *words in map(str.split, log.read_text().splitlines()):
        if name == "phase":
            phases[words[0]] = calls = []
        else:
            calls.append((name, *map(int, words)))
    return phases, done.stderr


def named(calls, *names):
    return [call for call in calls if call[0] in names]


def on_the_second_device(phase):
    import gc

    from cuda.bindings import driver as api

    from gpudsl.interpreters import CUDA
    from gpudsl.interpreters.gpu.device import GPUDevice

    def chain(x, rate):
        y = x
        for _ in range(9):
            y = y @ x + rate
        return y

    def program(f):
        x = yield from gd.upload(np.ones((64, 64), np.float32))
        yield from gd.upload(np.ones(40 << 20, np.uint8))
        for name, rate in (("first", 1.0), ("second", 2.0), ("warm", 3.0)):
            phase(name)
            y = yield from f.program(x, rate)
            assert not int(api.cuCtxGetCurrent()[1])
        phase("products")
        for dtype in (np.float32, np.float16):
            large = yield from gd.upload(np.ones((1024, 4096), dtype))
            yield from gd.compute(large @ large.T)
        phase("read")
        yield from gd.download(y)

    target = CUDA()
    gd.explain(chain, gd.Spec((64, 64), gd.float32), 1.0, on=target).unwrap()
    session = gd.run(gd.open_session(target, 1)).unwrap()
    gd.run(gd.do(program)(gd.jit(chain)), session).unwrap()
    phase("dropped")
    gd.run(gd.close_session(session)).unwrap()
    GPUDevice.caches.clear()
    gc.collect()
    driver = target.driver(1)
    driver.read(driver.allocate(1), np.empty(1, np.uint8))
    assert not int(api.cuCtxGetCurrent()[1])


def test_a_session_keeps_to_its_device_and_stream_and_replays_a_graph(library):
    phases, _ = logged(
        library,
        on_the_second_device,
        CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1",
        CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1",
        GPUDSL_BACKEND="cpu",
    )
    calls = [call for each in phases.values() for call in each]
    assert named(calls, "context", "cudaSetDevice") == [("context", 1)]
    ((_, stream, flags),) = named(calls, "cudaStreamCreateWithPriority")
    assert flags == 0  # It is a blocking stream.
    work = ["cuLaunchKernel", "cuGraphLaunch", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"]
    assert {call[1] for call in named(calls, *work, "cuEventRecord", "cublasSetStream_v2")} == {
        stream
    }
    assert named(phases["products"], "cublasSgemmStridedBatched")
    assert named(phases["products"], "cublasGemmStridedBatchedEx")
    pinned = named(calls, "cuMemHostAlloc", "cudaHostAlloc")
    assert pinned == [("cuMemHostAlloc", staging.CHUNKS * staging.CHUNK_BYTES)]

    allocated = [range(start, start + size) for _, start, size in named(calls, "cudaMalloc")]
    launches = named(phases["first"], "cuLaunchKernel")
    assert len(launches) == 9
    assert all(any(x in block for block in allocated) for call in launches for x in call[4:])
    nodes = named(phases["second"], "cuGraphAddKernelNode")[-10:]
    assert [node[2] for node in nodes] == [0, *(node[1] for node in nodes[:-1])]
    assert [node[3:5] for node in nodes[1:]] == [call[2:4] for call in launches]
    assert {call[1:] for call in named(calls, "cuGraphKernelNodeSetAttribute")} == {(13, 1)}
    warm = [call[0] for call in named(phases["warm"], *work, "cuStreamSynchronize")]
    assert warm == ["cuLaunchKernel", "cuGraphLaunch"]

    freed = named(phases["dropped"], "cuGraphExecDestroy", "cuModuleUnload")
    assert [call[0] for call in freed] == ["cuGraphExecDestroy", "cuModuleUnload"]
    assert freed[1][1] == named(calls, "cuModuleLoadData")[0][1]


def exchanging_arrays(phase):
    import cupy

    from gpudsl.interpreters import CUDA

    driver, pool = CUDA().driver(0), cupy.get_default_memory_pool()
    with cupy.cuda.Stream(non_blocking=True):
        for dtype in map(np.dtype, (gd.bfloat16, np.bool_, np.float64)):
            for shape in [(), (4, 6), (0, 3)]:
                nbytes = np.empty(shape, dtype).nbytes
                memory = driver.allocate(nbytes) if nbytes else None
                phase("export")
                array = cupy.from_dlpack(driver.export(memory, shape, dtype))
                phase("borrow")
                back, *found = driver.borrow(array, copy=False)
                phase("after")
                assert [array.shape, array.dtype] == found == [shape, dtype]
                assert back is memory or back.ptr == array.data.ptr == memory.ptr
                del memory, back
                assert pool.used_bytes()
                del array
                assert not pool.used_bytes()
        memory = driver.allocate(96)
        array = cupy.from_dlpack(driver.export(memory, (4, 6), np.dtype(np.float32)))
        assert driver.borrow(array.T, copy=False)[0].ptr != memory.ptr
        assert (
            cupy.from_dlpack(driver.export(memory, (96,), np.dtype("u1")), copy=True).data.ptr
            != memory.ptr
        )
        assert np.from_dlpack(driver.export(memory, (96,), np.dtype("u1")), device="cpu").shape == (
            96,
        )
        y = cupy.from_dlpack(gd.run(gd.jit(gd.exp, on="cuda").program(array)).unwrap())
        assert (y.shape, y.dtype) == ((4, 6), np.float32)


def test_cupy_and_gpudsl_take_each_others_arrays_in_stream_order(library):
    phases, _ = logged(library, exchanging_arrays)
    theirs, ours = (call[1] for call in named(phases["start"], "cudaStreamCreateWithPriority"))
    for name, first, then in [("export", ours, theirs), ("borrow", theirs, ours)]:
        found = named(phases[name], "cudaEventRecord", "cudaStreamWaitEvent")
        assert found == [("cudaEventRecord", first), ("cudaStreamWaitEvent", then)]
        assert not named(phases[name], "cuStreamSynchronize", "cudaStreamSynchronize")


def in_a_pipeline(phase):
    import cupy

    from gpudsl.interpreters import CUDA

    target, chunk = CUDA(), np.ones(1 << 16, np.float32)
    start = gd.run(gd.upload(chunk), target).unwrap()
    phase("stream")
    items = gd.Stream.of([chunk] * 100).through(gd.upload).prefetch(2)
    gd.run(items.fold(gd.add, start), target).unwrap()
    phase("products")
    large = gd.run(gd.upload(np.ones((1024, 4096), np.float32)), target).unwrap()
    square = gd.jit(lambda x: x @ x.T).program(large)
    gd.run(square, target).unwrap()
    (result,) = gd.run(
        gd.Stream.of([square]).through(lambda x: x).prefetch(1).collect(), target
    ).unwrap()
    phase("export")
    assert cupy.from_dlpack(result).shape == (1024, 1024)


def test_a_pipeline_orders_two_streams_by_events_in_a_pool_that_stays_small(library):
    phases, _ = logged(library, in_a_pipeline, NULL_DRIVER_SLOW="1")
    calls, items = [call for each in phases.values() for call in each], phases["stream"]
    (_, default, _), (_, leased, flags), *_ = named(calls, "cudaStreamCreateWithPriority")
    assert flags == 1  # It is non-blocking.
    assert [call[1] for call in named(items, "cuLaunchKernel")] == [default] * 100
    assert {call[1] for call in named(items, "cuMemcpyHtoDAsync")} == {leased}
    assert not named(items, "cuStreamSynchronize")
    uploaded, covers, waited = 0, {}, []
    for name, *words in items:
        if name == "cuMemcpyHtoDAsync":
            uploaded += 1
        elif name == "cuEventRecord" and words[0] == leased:
            covers[words[1]] = uploaded
        elif name == "cuStreamWaitEvent" and words[0] == default:
            waited.append(covers[words[1]])
    assert waited == list(range(1, 101))
    assert len(named(items, "cudaMalloc")) <= blocks.MOST_HELD + 8
    streams, handles = zip(*(x[1:] for x in named(calls, "cublasSetStream_v2")), strict=True)
    assert len(set(streams)) == len(set(handles)) == len(streams) == 2
    assert [call[1] for call in named(phases["export"], "cuStreamWaitEvent")] == [default]


def under_the_default_target(phase):
    assert gd.run(gd.active_backend()).unwrap() != "cuda"


def test_a_driver_that_is_older_than_nvrtc_gets_a_warning_with_the_cure(library):
    require(nvidia.nvrtc().nvrtcVersion()[1] > 12, "it needs NVRTC 13")
    _, warning = logged(
        library, under_the_default_target, NULL_DRIVER_VERSION="12040", CUDA_VISIBLE_DEVICES="0"
    )
    assert "passes over this machine's GPU" in warning
    assert "cuda12 extra" in warning


def test_the_benchmark_prints_each_cost_and_its_ratio(library):
    command = [sys.executable, "-m", "benchmarks.host_cost", "--seconds=0", f"--driver={library}"]
    environment = os.environ | {"CUPY_CACHE_DIR": str(library.parent)}
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=300)
    heading, *rows = (line.split()[-3:] for line in printed.splitlines())
    assert (heading, len(rows)) == (["gpudsl", "cupy", "ratio"], 3)
    ours, theirs, ratio = map(float, rows[0])
    assert ratio == pytest.approx(ours / theirs, rel=0.02)
