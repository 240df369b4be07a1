"""That CUDA really replays graphs. A driver that fails their trial falls back with no error."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters.cuda import graphs
from gpudsl.runtime.registry import lookup
from gpudsl.testing.conformance.subject import value
from tests.cuda_rig import spy


@pytest.mark.parametrize("interpreter", ["cuda", "cuda-sim"], indirect=True)
def test_a_warm_loop_is_one_graph_whatever_its_arguments(interpreter, monkeypatch):
    def f(x, rate):
        return gd.fori_loop(0, 20, lambda i, x: (x[::-1] + gd.max(x) * rate + i) % 11, x)

    driver = lookup(interpreter).driver(0)
    if driver._context.api.cuDriverGetVersion()[1] < graphs.FIRST_VERSION:
        pytest.skip("the driver cannot update a graph from the device")
    calls, kept = spy(monkeypatch, driver, "cuGraphLaunch"), []
    ours, oracle = gd.jit(f, on=interpreter), gd.jit(f, on="cpu")
    for rate in (1.0, 2.0, 3.0, 4.0):
        calls.clear()
        x = np.arange(5000, dtype=np.float64) * rate
        kept.append(value(gd.run(ours.program(x, rate), interpreter)))
        found = value(gd.run(gd.download(kept[-1]), interpreter))
        np.testing.assert_array_equal(found, value(oracle(x, rate)))
    assert calls == ["cuGraphLaunch"]
