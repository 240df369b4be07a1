"""Metal's command buffers are bounded, and a failure in one reaches just what depends on it."""

import struct
from itertools import pairwise

import numpy as np
import pytest

import gpudsl as gd
from benchmarks.namespaces import python_loop
from gpudsl.interpreters import Metal
from gpudsl.interpreters.gpu.driver import Dispatch, Span
from gpudsl.interpreters.metal import batches, stand_in
from tests.interpreters import test_metal_driver as shared
from tests.interpreters.test_metal_driver import OVERRUN, X, get, pending

driver, kernel, deferred = shared.driver, shared.kernel, shared.deferred
MIB = 1 << 20


def chain(driver, kernel, length):
    """Dispatches that each add 1 to the last one's output, with the memory of those outputs."""
    memories = [driver.write(X.view(np.uint8)), *(driver.allocate(256) for _ in range(length))]
    one = struct.pack("If", 64, 1)
    spans = [[Span(a, 0, 256), Span(b, 0, 256, True)] for a, b in pairwise(memories)]
    return [Dispatch(kernel, 1, 64, x, one, f"k{k}") for k, x in enumerate(spans)], memories[1:]


@pytest.fixture
def lengths(monkeypatch):
    """How many dispatches each command buffer has when it is committed."""
    found, commit = [], stand_in.CommandBuffer.commit
    monkeypatch.setattr(
        stand_in.CommandBuffer, "commit", lambda x: found.append(len(x._launches)) or commit(x)
    )
    return found


@pytest.mark.parametrize(
    ("sizes", "blocks", "expected"),
    [
        ([], 1, []),
        ([8] * 40, 1, [40]),
        ([8] * 81, 1, [40, 40, 1]),
        ([10 * MIB] * 5, 1, [2, 2, 1]),
        ([100 * MIB, 8, 8, 100 * MIB, 8], 1, [1, 2, 1, 1]),
        ([8] * 5, 1 << 15, [2, 2, 1]),
    ],
)
def test_a_batch_is_bounded_by_dispatches_bytes_and_threads(sizes, blocks, expected):
    dispatches = [
        Dispatch(k, blocks, 64, [Span(None, 0, size)] * 2, b"", "") for k, size in enumerate(sizes)
    ]
    found = batches.batches(dispatches)
    assert [len(batch) for batch in found] == expected
    assert [x for batch in found for x in batch] == dispatches


def test_the_stand_in_stops_a_command_buffer_that_is_too_long(driver, kernel, monkeypatch):
    dispatches, outputs = chain(driver, kernel, 51)
    room = driver.allocate(26 * MIB)
    spans = [Span(room, 0, 13 * MIB), Span(room, 13 * MIB, 13 * MIB)]
    large = [Dispatch(kernel, 1, 64, spans, bytes(8), "large")] * 2
    for commands in (dispatches, large):
        driver.submit(commands, debug=False)
    np.testing.assert_array_equal(get(driver, outputs[-1]), X + 51)
    monkeypatch.setattr("gpudsl.interpreters.metal.driver.batches", lambda commands: [commands])
    for commands in (dispatches, large):
        with pytest.raises(gd.KernelFailed, match=r"too long.*split the work"):
            driver.submit(commands, debug=False)


def test_a_failure_reaches_later_batches_through_their_data(driver, kernel, deferred):
    broken, outputs = chain(driver, kernel, 120)
    broken[50] = broken[50]._replace(**OVERRUN)
    apart, (bystander,) = chain(driver, kernel, 1)
    driver.submit([*broken, *apart], debug=False)
    assert pending(deferred) == 4
    np.testing.assert_array_equal(get(driver, bystander), X + 1)
    np.testing.assert_array_equal(get(driver, outputs[39]), X + 40)
    for memory in (outputs[40], outputs[-1]):
        with pytest.raises(gd.KernelFailed, match=r"(?s)^k40 or one of the 39 after it: .*bounds"):
            get(driver, memory)


def test_no_batch_is_committed_after_a_failure_is_known(driver, kernel, lengths):
    broken, _ = chain(driver, kernel, 120)
    broken[50] = broken[50]._replace(**OVERRUN)
    with pytest.raises(gd.KernelFailed, match=r"^k40 "):
        driver.submit(broken, debug=False)
    assert lengths == [40, 40]


def test_the_host_waits_before_the_queue_would_block_it(driver, kernel, deferred, monkeypatch):
    monkeypatch.setattr(batches, "MOST_DISPATCHES", 1)
    dispatches, outputs = chain(driver, kernel, 70)
    driver.submit(dispatches, debug=False)
    assert pending(deferred) == 64
    np.testing.assert_array_equal(get(driver, outputs[-1]), X + 70)


def test_a_plan_over_the_budget_is_queued_whole(kernel, deferred, monkeypatch):
    monkeypatch.setattr("gpudsl.interpreters.gpu.backlog.MOST_BYTES", 100)
    driver = shared.fresh()
    for _ in range(2):
        driver.submit(chain(driver, kernel, 100)[0], debug=False)
        assert pending(deferred) == 3


def test_the_displays_watchdog_is_named(driver, kernel, monkeypatch):
    error = stand_in.Error(1, "Impacting Interactivity (0000000e)")
    monkeypatch.setattr(stand_in.CommandBuffer, "status", lambda _: 5)
    monkeypatch.setattr(stand_in.CommandBuffer, "error", lambda _: error)
    with pytest.raises(gd.KernelFailed, match=r"Interactivity.*split the work"):
        shared.start(driver, kernel)


@pytest.mark.parametrize("loop", [gd.fori_loop, python_loop])
def test_generated_loops_and_straight_plans_are_batched(driver, lengths, loop):
    def shuffled(order):
        return loop(0, 45, lambda _, x: gd.take(x, x % 64) + 64, order)

    order = np.random.default_rng(0).permutation(64).astype(np.int32)
    found = gd.jit(shuffled, on=Metal(simulate=True))(order).unwrap()
    np.testing.assert_array_equal(found, python_loop(0, 45, lambda _, x: x[x % 64] + 64, order))
    assert max(lengths) == batches.MOST_DISPATCHES < sum(lengths)


def test_reading_an_upload_waits_for_the_gpu_as_a_long_loop_needs(driver, kernel, deferred):
    dispatches, (broken,) = chain(driver, kernel, 1)
    driver.submit([dispatches[0]._replace(**OVERRUN)], debug=False)
    np.testing.assert_array_equal(get(driver, driver.write(X.view(np.uint8))), X)
    assert pending(deferred) == 0  # And the read does not take on a failure that is not its own.
    with pytest.raises(gd.KernelFailed, match="bounds"):
        get(driver, broken)
