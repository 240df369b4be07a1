"""`where(c, updated, old)` costs the size of the update."""

import re

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import Subject
from tests.compiler.test_materialised import ARCHITECTURES, plan_of

UPDATES = {
    "row": lambda a, i: a.at[i].set(a[i + 1] * 2),
    "column": lambda a, i: a.at[:, i].add(1),
    "element": lambda a, i: a.at[i, -i].max(7),
    "slice": lambda a, i: a.at[2:5, ::3].set(i.astype(a.dtype)),
    "duplicates": lambda a, i: a.at[gd.arange(8) // 2 * i].add(1),
    "wrapping": lambda a, i: a.at[i - 3 + gd.arange(5)].multiply(-1),
    "chain": lambda a, i: a.at[i].set(3).at[0].set(1).at[:, i].add(a[5, 5]),
}
A = np.float32(np.arange(200 * 300).reshape(200, 300) % 5 - 2) * np.float32(-1)  # It has -0.


def looped(update):
    def step(i, a):
        a = gd.where(i % 3 == 0, update(a, i), a)
        return gd.where(a[0, i] > 0, a, update(a, i + 1))

    return lambda a: gd.fori_loop(0, 9, step, a)


@pytest.mark.parametrize("on", ARCHITECTURES)
@pytest.mark.parametrize("name", UPDATES)
def test_no_pass_goes_over_the_whole_carry(name, on):
    plan = plan_of(looped(UPDATES[name]), A, on=on)
    repeated = [x.loops for x in plan.kernels if x.within or x.emitter == "loop"]
    assert repeated
    assert not any(re.search(r"< 60000:|< 200:.*\n.*< 300:", x) for x in repeated)
    assert plan.peak_bytes < 2.2 * A.nbytes


def test_the_values_are_the_oracles(compiling):
    def f(a):
        return [looped(update)(a) for update in UPDATES.values()]

    for got, wanted in zip(Subject(compiling())(f, A), Subject("cpu")(f, A), strict=True):
        assert_same(got, wanted)


def test_a_bad_index_fails_although_its_update_is_dropped():
    def f(a, i):
        return gd.where(i < 0, a.at[i].set(1), a)

    ours, oracle = (gd.jit(f, on=on)(A, np.int32(200)).failure() for on in ("llvm", "cpu"))
    assert str(ours) == str(oracle)
