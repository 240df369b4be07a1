"""Metal and OpenCL run plans that need more than their largest buffer, if each tensor fits."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import Metal, OpenCL
from gpudsl.interpreters.metal import stand_in
from tests.interpreters.test_metal_driver import fresh
from tests.tools import require

LARGEST = 17 * 256  # Aligned, as real limits are, but no size that a pool rounds to.
X = np.random.default_rng(0).permutation(LARGEST // 4).astype(np.int32)


@pytest.fixture(params=["metal-sim", "opencl"])
def gpu(request, monkeypatch):
    """An interpreter whose device reports that limit."""
    if request.param == "metal-sim":
        monkeypatch.setattr(stand_in.Device, "maxBufferLength", lambda _: LARGEST)
        target, driver = Metal(simulate=True), fresh()
    else:
        try:
            usual = (target := OpenCL()).driver(0)
        except gd.DeviceUnavailable as error:
            require(False, error.message)
        monkeypatch.setattr(type(usual._device), "max_mem_alloc_size", LARGEST)
        driver = type(usual)(usual._device, usual._owner)
    assert driver.largest_allocation == LARGEST
    monkeypatch.setattr(type(target), "driver", lambda *_: driver)
    return target


def powers(order):
    """Each power of a permutation is gathered from, so all of them are stored at once."""
    found = [order]
    for _ in range(4):
        found.append(found[-1][found[-1] % X.size])
    return sum(each[found[-1] % X.size] for each in found)


def test_a_workspace_past_the_limit_is_split(gpu):
    assert gd.explain(powers, X, on=gpu).unwrap().peak_bytes > 5 * LARGEST
    function = gd.jit(powers, on=gpu)
    for order in (X, X[::-1].copy()):
        np.testing.assert_array_equal(function(order).unwrap(), powers(order))


def test_one_tensor_past_the_limit_is_out_of_memory(gpu):
    def temporary(x):
        table = gd.concat([x, x])[gd.concat([x, x]) % X.size]
        return table[table % (2 * X.size)][::2]

    for function, x, nbytes in [
        (lambda x: x[:1] + 1, np.r_[X, X[:1]], LARGEST + 4),
        (lambda x: gd.concat([x, x]), X, 2 * LARGEST),
        (temporary, X, 2 * LARGEST),
    ]:
        error = gd.jit(function, on=gpu)(x).failure()
        assert isinstance(error, gd.OutOfMemory)
        assert f"hold {nbytes} bytes in one buffer: its limit is {LARGEST}" in error.message
    np.testing.assert_array_equal(gd.jit(lambda x: x + 1, on=gpu)(X).unwrap(), X + 1)
