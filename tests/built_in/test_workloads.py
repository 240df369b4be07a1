"""The benchmark's workloads give the right answers."""

import numpy as np
import pytest

import gpudsl as gd
from benchmarks.workloads import WORKLOADS
from gpudsl.testing.conformance.subject import expectation


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_at_awkward_sizes(call, name):
    function, shapes, dtype, *_ = WORKLOADS[name]
    awkward = {3: 3, 8: 2, 16: 11, 64: 21, 256: 45, 1024: 77, 2048: 131}
    random = np.random.default_rng(0)
    xs = [random.standard_normal([awkward.get(n, 203) for n in shape], dtype) for shape in shapes]
    want = function(np, *(x.astype(np.float64) for x in xs))
    with expectation([call, np.dtype(dtype).type]):
        got = call(lambda *xs: function(gd, *xs), *xs)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())
