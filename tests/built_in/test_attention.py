"""The attention specialists."""

import numpy as np

import gpudsl as gd
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_attention import operands, plain


def test_the_scores_are_not_stored(compiling):
    specs = [gd.Spec((4, 2000, 64), gd.float32)] * 3
    for f in (plain, gd.nn.attention, lambda *xs: gd.nn.attention(*xs, causal=True)):
        plan = value(gd.explain(f, *specs, on=compiling()))
        assert [each.emitter for each in plan.kernels] == ["attention"]
        assert plan.peak_bytes == 4 * 4 * 2000 * 64 * 4


def test_the_general_emitter_agrees(compiling):
    args = operands((2,), 20, 150, 16, 12)
    expected = value(gd.jit(plain, on="cpu")(*args))
    for policy in ("general", "cross_check"):
        on = compiling(policy=policy)
        np.testing.assert_allclose(value(gd.jit(plain, on=on)(*args)), expected, atol=1e-5)
        emitters = {each.emitter for each in value(gd.explain(plain, *args, on=on)).kernels}
        assert ("attention" in emitters) == (policy == "cross_check")
