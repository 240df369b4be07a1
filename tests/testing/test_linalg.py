"""`check` and `trace_nan` on complex numbers, transforms and factorisations."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import fft, linalg, testing
from gpudsl.compiler.schedule import rows
from gpudsl.interpreters import LLVM
from gpudsl.testing.conformance.transform_errors import normal

N, COUNT = 6, np.arange(6)
HARD = {
    "ill-conditioned": 1 / (COUNT[:, None] + COUNT + 1),
    "singular": normal(float, N, 2) @ normal(float, N, 2).T,
    "repeated": np.eye(N) + 1,
    "defective": np.eye(N) + np.eye(N, k=1),
    "infinite": np.where(COUNT == 1, np.inf, np.eye(N)),
}
FUNCTIONS = [
    linalg.inv,
    linalg.slogdet,
    linalg.cholesky,
    linalg.eigh,
    linalg.eig,
    linalg.svd,
    lambda a: linalg.qr(a[:, :3], mode="complete"),
    lambda a: gd.log(fft.fft2(a)) ** 1.5j,
]


@pytest.mark.parametrize("f", FUNCTIONS)
def test_no_false_alarm(f):
    for name, a in HARD.items():
        report = testing.check(gd.jit(f).program(a.astype(np.float32)), "llvm")
        assert report.ok, (name, report)


def test_what_does_not_depend_on_the_choice_of_factors_is_still_checked():
    def rebuilt(a):
        values, vectors = linalg.eigh(a)
        return vectors * values @ vectors.T

    report = testing.check(gd.jit(rebuilt).program(np.float32(HARD["repeated"])), "llvm")
    assert (report.verdict, report.inconclusive) == ("rounding", False)


def test_a_small_error_in_a_transform_is_found(monkeypatch):
    real = rows.dft
    monkeypatch.setattr(rows, "dft", lambda xs: [y._make(x * 1.0001 for x in y) for y in real(xs)])
    program = gd.jit(lambda z: fft.fft(z * 2j) + 1).program(normal(np.complex64, 8))
    report = testing.check(program, LLVM(cache=False))
    assert report.verdict == "diverged"
    assert report.operation.startswith("fft")
    with pytest.raises(AssertionError, match="diverge"):
        exec(report.reproducer, {})


def test_a_nan_is_traced_through_a_factorisation():
    f = gd.jit(lambda z: fft.fft(linalg.inv(1 / (z - z[1, 1]))))
    report = testing.trace_nan(f.program(normal(np.complex64, 3, 3)))
    assert (report.sources[-1].operation, report.sources[-1].index) == ("divide", (1, 1))
