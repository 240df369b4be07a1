"""The graph passes of the compiler, taken together."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value

TARGETS = [("llvm", None), ("cuda", "sm_90"), ("metal", "apple7")]


def nested_assemblies(x):
    return [gd.concat([gd.concat([x, x * 2]), x * k]) for k in (3, 4)]


def attentions(x):
    return [gd.nn.softmax(x @ x.T) @ (x * k) for k in (3, 4)]


@pytest.mark.parametrize(("on", "arch"), TARGETS)
@pytest.mark.parametrize("f", [nested_assemblies, attentions])
def test_unrelated_work_that_needs_earlier_passes_does_not_cost_a_fusion(f, on, arch):
    def other(y, rows, s):  # It needs float64 legalisation, a bounds check and inlining.
        return gd.nn.softmax(y[rows] * (1 - s))

    def kernels(f, *args):
        return len(value(gd.explain(f, *args, on=on, arch=arch)).kernels)

    x, rest = gd.Spec((512, 32), gd.float32), (gd.Spec(9, gd.float32), gd.Spec(7, gd.int32), 0.5)
    together = kernels(lambda x, *rest: (f(x), other(*rest)), x, *rest)
    assert together == kernels(f, x) + kernels(other, *rest)


def test_a_part_of_one_element_is_merged_into_a_strided_update(interpreter):
    x = np.arange(10, dtype=np.float32)
    want = x.copy()
    want[::-2] = np.concatenate([x[:1] - 1, x[:4] * 3])
    f = gd.jit(lambda x: x.at[::-2].set(gd.concat([x[:1] - 1, x[:4] * 3])), on=interpreter)
    assert_same(value(f(x)), want)
