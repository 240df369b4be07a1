"""A workspace that passes a device's largest allocation is split."""

import itertools

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.compiler.plan.memory import _first_fit
from gpudsl.testing.conformance.subject import value
from tests.cuda_rig import fresh, over


@pytest.mark.parametrize("seed", range(20))
def test_parts_fit_and_temporaries_that_live_together_do_not_overlap(seed):
    draw = np.random.default_rng(seed).integers
    sizes = draw(1, 1000, 30).tolist()
    ranges = {k: tuple(sorted(draw(0, 20, 2).tolist())) for k in range(30)}
    parts = _first_fit(sizes, ranges, 64, 2000)
    assert sorted(k for part in parts for k in part.starts) == list(ranges)
    for starts, _, size in parts:
        assert max(start + sizes[k] for k, start in starts.items()) <= size <= 2000
        for a, b in itertools.permutations(starts, 2):
            if ranges[a][0] <= ranges[b][0] <= ranges[a][1]:
                assert starts[a] + sizes[a] <= starts[b] or starts[b] + sizes[b] <= starts[a]


def test_a_plan_runs_in_parts(monkeypatch):
    def f(x):
        a, b, c = (x @ (x + k) % 5 for k in range(3))
        a = gd.fori_loop(0, 3, lambda _, y: (y @ b + y.T) % 5, a)
        return a @ c + b @ c

    driver, sizes = fresh(), []
    x = np.random.default_rng(0).integers(0, 5, (16, 16)).astype(np.float32)
    alloc, driver.largest_allocation = driver._alloc, 2 * x.nbytes
    monkeypatch.setattr(driver, "_alloc", lambda size: sizes.append(size) or alloc(size))
    assert value(gd.explain(f, x, on=over(driver))).peak_bytes >= (2 + 4) * x.nbytes
    np.testing.assert_array_equal(
        value(gd.jit(f, on=over(driver))(x)), value(gd.jit(f, on="cpu")(x))
    )
    assert max(sizes) == 2 * x.nbytes
