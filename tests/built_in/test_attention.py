"""The attention specialists."""

import numpy as np

import gpudsl as gd
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.test_attention import operands, plain


def emitters(plan):
    """Their names, without that of a matrix unit."""
    return [each.emitter.split()[-1] for each in plan.kernels]


def test_the_scores_are_not_stored(compiling):
    specs = [gd.Spec((4, 2000, 64), gd.float32)] * 3
    for f in (plain, gd.nn.attention, lambda *xs: gd.nn.attention(*xs, causal=True)):
        plan = value(gd.explain(f, *specs, on=compiling()))
        assert emitters(plan) == ["attention"]
        assert plan.peak_bytes == 4 * 4 * 2000 * 64 * 4


def test_the_general_emitter_agrees(compiling):
    args = operands((2,), 20, 150, 16, 12)
    expected = value(gd.jit(plain, on="cpu")(*args))
    for policy in ("general", "cross_check"):
        on = compiling(policy=policy)
        np.testing.assert_allclose(value(gd.jit(plain, on=on)(*args)), expected, atol=1e-5)
        plan = value(gd.explain(plain, *args, on=on))
        assert ("attention" in emitters(plan)) == (policy == "cross_check")


def weights(x):
    return gd.exp(x - x.max(-1, keepdims=True))


SPELLINGS = {
    "times a reciprocal": lambda e: e * (1 / e.sum(-1, keepdims=True)),
    "a reciprocal times": lambda e: gd.reciprocal(e.sum(-1, keepdims=True)) * e,
    "an axis added last": lambda e: e * (1.0 / e.sum(-1))[..., None],
}
NEAR_MISSES = {
    "twice": lambda e: e * (2 / e.sum(-1, keepdims=True)),
    "down the columns": lambda e: e * (1 / e.sum(-2, keepdims=True)),
    "along the wrong axis": lambda e: e * (1 / e.sum(-1))[..., None, :],
    "no reciprocal": lambda e: e * e.sum(-1, keepdims=True),
}


def test_each_spelling_of_softmax_is_found_and_nothing_else(compiling):
    def attention(normalise):
        return lambda q, k, v: normalise(weights(q @ k.mT * 0.125)) @ v

    args, every = operands((2,), 24, 24, 16, 12), SPELLINGS | NEAR_MISSES
    for name, normalise in every.items():
        plan = value(gd.explain(attention(normalise), *args, on=compiling()))
        assert (emitters(plan) == ["attention"]) == (name in SPELLINGS), name
    both = gd.jit(lambda *xs: [attention(f)(*xs) for f in every.values()])
    gd.testing.assert_agrees(both.program(*args), compiling())


def test_a_program_is_optimised_as_jit_is():
    def f(q, k, v):
        return (SPELLINGS["times a reciprocal"](weights(q @ k.mT * 0.125)) @ v) ** 2.0

    args = operands((), 24, 24, 16, 12)
    program = gd.sequence([gd.upload(x) for x in args]).flat_map(lambda xs: gd.download(f(*xs)))
    (in_a_program,) = (x for x in gd.profile(program, "llvm").spans if x.kind == "kernel")
    (under_jit,) = value(gd.explain(f, *args, on="llvm")).kernels
    assert (under_jit.emitter, under_jit.summary) == ("attention", in_a_program.name)
    assert "pow" not in under_jit.summary
