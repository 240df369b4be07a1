"""What a warm call costs the host on CUDA, and that replaying it as a graph changes no result."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import Metal
from gpudsl.interpreters.cuda import graphs, replay
from gpudsl.interpreters.gpu import batches
from gpudsl.interpreters.gpu.device import GPUDevice
from gpudsl.interpreters.gpu.driver import Region, Template
from gpudsl.runtime.borrowing import read_array
from gpudsl.testing.conformance.subject import value
from gpudsl.tracing.trace import trace
from tests import nvidia
from tests.cuda_rig import SOURCE, X, add, alive, fresh, hold, over, put, raising, spy

A = np.random.default_rng(0).integers(0, 5, (20, 20)).astype(np.float32)
ROW = np.arange(260, dtype=np.float32)


@pytest.fixture(scope="module")
def shared_driver():
    return fresh()


@pytest.fixture
def driver(shared_driver):
    """It has no graphs, and no plan of an earlier test's is linked to it."""
    context, replayer = shared_driver._context, shared_driver._replayer
    GPUDevice.caches.plans.clear()
    replayer._helpers = replayer._helpers or context.alone(gd.Other, "", replayer._load_helpers)
    gc.collect()
    shared_driver._free_idle()
    return shared_driver


def chain(length):
    """Each of its launches reads the argument and the scalar."""

    def f(x, rate):
        y = x
        for _ in range(length):
            y = (y @ x + rate) % 7
        return y

    return f


def step(i, x, rate):
    """Too large to become one kernel."""
    return (x[::-1] + gd.max(x) * rate + i.astype(gd.float32)) % 11


def loop(trips):
    return lambda x, rate: gd.fori_loop(0, trips, lambda i, x: step(i, x, rate), x)


def agrees(f, target, x, rates=(1.0, 2.0, 3.0)):
    ours, oracle = gd.jit(f, on=target), gd.jit(f, on="cpu")
    for rate in rates:
        np.testing.assert_equal(value(ours(x + rate, rate)), value(oracle(x + rate, rate)))


def warm_costs(driver, monkeypatch, f, x):
    """The Python calls outside the stand-ins, and the calls of the driver, in a warm `queue`."""
    device = over(driver).open(0)
    queue = device._queueing(device.compile(trace(f, (x, 1.0), read_array)[0].frozen.graph))
    inputs = [device.upload(x) for _ in range(3)]
    kept = [queue([inputs[k]], [np.float32(k)]) for k in (0, 1)]  # The next has other addresses.
    own, outside = [], []

    def note(frame, event, _):
        name = frame.f_globals.get("__name__", "")
        if event == "call" and (outside or "stand_in" in name or not name.startswith("gpudsl")):
            outside.append(name)
        elif event == "call":
            own.append(frame.f_code.co_qualname)
        elif event == "return" and outside:
            outside.pop()

    with monkeypatch.context() as patch:
        calls, arguments = spy(patch, driver), ([inputs[2]], [np.float32(2)])
        gc.disable()
        sys.setprofile(note)
        try:
            kept.append(queue(*arguments))
        finally:
            sys.setprofile(None)
            gc.enable()
    return own, [name for name in calls if not name.startswith("cuCtx")]


def test_further_launches_cost_no_python_calls(driver, monkeypatch):
    (one, first), (four, second) = (warm_costs(driver, monkeypatch, chain(n), A) for n in (1, 4))
    assert (first, second) == (["cuLaunchKernel"], ["cuLaunchKernel"] * 4)
    assert one == four
    assert len(one) <= 12, one


@pytest.mark.parametrize(("make", "x"), [(chain, A), (loop, ROW)])
def test_the_hosts_work_does_not_grow_with_the_launches(driver, monkeypatch, make, x):
    few, many = (warm_costs(driver, monkeypatch, make(n), x) for n in (6, 40))
    assert few == many
    assert few[1] == ["cuLaunchKernel", "cuGraphLaunch"]
    agrees(make(40), over(driver), x)


def test_a_table_of_many_words_is_stored_whole(driver, monkeypatch):
    def f(x, rate):
        rates = [rate * k for k in range(3)]
        results = [x]
        for k in range(70):
            results.append((results[-1] @ x + rates[k % 3]) % 7)
        return results[1:]

    assert warm_costs(driver, monkeypatch, f, A)[1] == [*["cuLaunchKernel"] * 2, "cuGraphLaunch"]
    agrees(f, over(driver), A)


def nest(x, rate):
    def outer(i, pair):
        inner = gd.fori_loop(0, 3, lambda j, x: step(i * j, x, rate), pair[0])
        return pair[1], inner

    def long(i, x):
        return gd.fori_loop(0, 9, lambda j, x: step(i + j, x, rate), x)

    def until(x):
        return gd.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, long(c[0], c[1])), (0, x))[1]

    a, b = gd.fori_loop(0, 7, outer, (x, x + 1))
    c = gd.fori_loop(0, 3, long, a)
    return b, gd.cond(c[0] > 5, until, lambda x: until(x + 1), c), outer(c[0], (a, b))


@pytest.mark.parametrize("name", ["cuda-sim", "metal-sim"])
def test_loops_that_are_cut_into_batches_keep_their_counters_and_swaps(driver, monkeypatch, name):
    monkeypatch.setattr(batches, "_MOST_AHEAD", 10)
    monkeypatch.setattr("gpudsl.compiler.plan.double_buffers._LEAST_BYTES", 0)
    target = over(driver, cache=False) if name == "cuda-sim" else Metal(simulate=True, cache=False)
    agrees(lambda x, rate: (nest(x, rate), loop(17)(x, rate)), target, ROW, rates=[2.0])


def test_a_long_loop_replays_one_graph_and_can_be_interrupted(driver, monkeypatch):
    monkeypatch.setattr(batches, "_MOST_AHEAD", 10)
    f, launch = gd.jit(loop(10**12), on=over(driver)), driver._context.api.cuGraphLaunch
    calls = spy(monkeypatch, driver, "cuGraphInstantiate", "cuStreamSynchronize")

    def interrupted(*args):
        if calls.count("cuStreamSynchronize") > 6:
            raise KeyboardInterrupt
        return launch(*args)

    with monkeypatch.context() as patch:
        patch.setattr(driver._context.api, "cuGraphLaunch", interrupted)
        patch.setattr(driver._context.api._local, "context", 99)
        with pytest.raises(KeyboardInterrupt):
            f(ROW, 1.0)
        assert driver._context.api.cuCtxGetCurrent()[1] == 99
    assert calls.count("cuGraphInstantiate") == 1
    agrees(loop(12), over(driver), ROW)


def test_threads_share_an_executable(driver):
    ours, oracle = gd.jit(chain(6), on=over(driver)), gd.jit(chain(6), on="cpu")
    value(ours(A, 0.5))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: value(ours(A + k, k / 2)), range(24)))
    np.testing.assert_equal(results, [value(oracle(A + k, k / 2)) for k in range(24)])


def test_products_of_cublas_run_between_graphs(driver, monkeypatch):
    monkeypatch.setattr("gpudsl.compiler.schedule.gpu.library._LEAST_WORK", 0)
    monkeypatch.setattr("gpudsl.compiler.schedule.gpu.library._SHORTEST_SIDE", 16)

    def f(x, rate):
        square = loop(4)(x.reshape(-1), rate).reshape(x.shape)
        return loop(4)((square @ x).reshape(-1), rate)

    x = np.resize(A, (64, 64))
    assert "blas" in [
        kernel.emitter for kernel in value(gd.explain(f, x, 1.0, on=over(driver))).kernels
    ]
    assert warm_costs(driver, monkeypatch, f, x)[1] == ["cuLaunchKernel", "cuGraphLaunch"] * 2
    agrees(f, over(driver), x, rates=[1.0, 2.0])


def test_debug_and_profile_wait_for_each_launch(driver, monkeypatch):
    agrees(chain(6), target := over(driver), A)
    calls = spy(monkeypatch, driver, "cuGraphLaunch", "cuLaunchKernel")
    agrees(chain(6), over(driver, debug=True), A)
    profile = gd.profile(gd.jit(chain(6)).program(A, 1.0), target)
    assert calls == ["cuLaunchKernel"] * 6 * 4
    assert [span.kind for span in profile.spans].count("kernel") == 6


def test_graphs_hold_no_buffers_and_are_bounded(driver, monkeypatch):
    monkeypatch.setattr(replay, "MOST_KEPT", 25)
    functions = [gd.jit(chain(n), on=over(driver)) for n in (10, 11, 12)]
    for f in functions:
        assert all(value(f(A, 1.0)).shape == A.shape for _ in range(2))
    assert alive(driver, "Instance") == 2
    assert len(driver._context.cupy._live) == 2 * 2  # Their tables.
    made = spy(monkeypatch, driver, "cuGraphInstantiate")
    for f in functions * 4:  # More than fits, in turn.
        value(f(A, 1.0))
    assert not made


ELSEWHERE = np.empty(1024, np.uint64)


def misdirect(monkeypatch, api, trouble):
    """Gives nodes a handle by which updates are lost, or else fail."""
    answer = api.CUkernelNodeAttrValue()
    answer.deviceUpdatableKernelNode.devNode = ELSEWHERE.ctypes.data + (trouble == "failing")
    monkeypatch.setattr(api, "cuGraphKernelNodeGetAttribute", lambda *_: (0, answer))


def ping_pong(driver):
    """A function that runs a batch of six launches."""
    (kernel,) = driver.build(SOURCE, ["add"], debug=False)
    memories = [put(driver, X * 0).memory for _ in range(2)]
    regions = [Region(place, 0, X.nbytes, True) for place in (0, 1)]
    templates = [Template(add(kernel, None, None), regions[::way]) for way in (1, -1) * 3]
    return partial(driver.prepare(lambda: templates, 2), memories, [0, 0], [])


def test_a_call_with_the_last_ones_arguments_stores_nothing(driver, monkeypatch):
    run = ping_pong(driver)
    run(), run()
    calls = spy(monkeypatch, driver, "cuGraphLaunch", "cuLaunchKernel")
    run()
    assert calls == ["cuGraphLaunch"]


@pytest.mark.parametrize("trouble", ["old driver", "old NVRTC", "refused", "lost", "failing"])
def test_where_graphs_cannot_be_updated_kernels_are_launched(driver, monkeypatch, trouble):
    api, replayer = driver._context.api, driver._replayer
    monkeypatch.setattr(replayer, "_build", lambda *_, built=replayer._helpers: built)
    monkeypatch.setattr(replayer, "_helpers", None)
    if trouble == "old driver":
        monkeypatch.setattr(api, "cuDriverGetVersion", lambda: (0, 12030))
    elif trouble == "old NVRTC":
        monkeypatch.setattr(replayer, "_build", raising(gd.KernelFailed("unresolved")))
    elif trouble == "refused":
        monkeypatch.setattr(api, "cuGraphKernelNodeSetAttribute", lambda *_: (801,))
    else:
        misdirect(monkeypatch, api, trouble)
    assert warm_costs(driver, monkeypatch, chain(7), A)[1] == ["cuLaunchKernel"] * 7
    assert replayer._helpers == []  # The driver is not asked again.
    agrees(chain(7), over(driver), A)


@pytest.mark.parametrize(("trouble", "kernel"), [("lost", "bounds"), ("failing", "patch")])
def test_an_update_that_goes_wrong_after_the_trial_is_a_fault(driver, monkeypatch, trouble, kernel):
    (run := ping_pong(driver))()
    misdirect(monkeypatch, driver._context.api, trouble)
    with pytest.raises(gd.KernelFailed, match=kernel):
        run()


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_graphs_are_tried_again_after_an_interrupt_or_a_lack_of_memory(driver, monkeypatch, error):
    replayer, helpers = driver._replayer, driver._replayer._helpers
    monkeypatch.setattr(replayer, "_helpers", None)
    monkeypatch.setattr(replayer, "_build", raising(error()))
    (run := ping_pong(driver))()
    with suppress(KeyboardInterrupt):
        run()
    monkeypatch.setattr(replayer, "_build", lambda *_: helpers)
    run, calls = ping_pong(driver), spy(monkeypatch, driver, "cuGraphLaunch")
    run(), run()
    assert len(calls) == 2 + 1  # The trial, and the batch.


def test_an_interrupted_download_waits_for_its_copy(driver, monkeypatch):
    api, memory, into = driver._context.api, put(driver, X).memory, np.zeros_like(X)
    hold(monkeypatch, driver)

    def interrupted(*args, copy=api.cuMemcpyDtoHAsync):
        copy(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "cuMemcpyDtoHAsync", interrupted)
    with pytest.raises(KeyboardInterrupt):
        driver.read(memory, into.view(np.uint8))
    np.testing.assert_array_equal(into, X)


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_the_real_assembler_knows_the_call_that_updates_a_node(arch):
    _, log = nvidia.cubin(graphs.SOURCE, arch)
    assert nvidia.spills(log) == 0
    with pytest.raises(gd.KernelFailed, match="Unresolved"):
        nvidia.cubin(graphs.SOURCE.replace("SetParam", "SetOther"), arch)
