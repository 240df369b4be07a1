"""Which emitter takes each transform and factorisation, what fuses with it, and its checks."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl import fft, linalg
from gpudsl.compiler.loops import butterflies
from gpudsl.compiler.schedule import rows
from gpudsl.compiler.schedule.cpu import lapack
from gpudsl.interpreters import LLVM
from gpudsl.testing.conformance.subject import value
from gpudsl.testing.conformance.transform_errors import factorised, normal, residuals


def emitters(f, *specs, on="llvm"):
    return [x.emitter for x in value(gd.explain(f, *specs, on=on)).kernels]


@pytest.mark.parametrize(
    ("f", "shape", "on_cpu", "on_cuda"),
    [
        (linalg.eigh, (500, 3, 3), "small matrices", "small matrices"),
        (linalg.inv, (64, 64), "lapack", "cusolver"),
        (linalg.cholesky, (500, 20, 20), "lapack", None),
        (linalg.eigvals, (500, 2, 2), "lapack", "cusolver"),
        (fft.fft, (64, 1000), "fft", "fft"),
        (fft.fft, (1 << 16,), "fft", "cufft"),
    ],
)
def test_the_emitter_depends_on_the_size(f, shape, on_cpu, on_cuda):
    for on, wanted in [("llvm", on_cpu), ("cuda-sim", on_cuda)]:
        assert set(emitters(f, np.zeros(shape, np.float32), on=on)) - {
            "general",
            "loop",
            "sort",
        } == {wanted} - {None}


@pytest.mark.parametrize("on", ["llvm", "cuda-sim"])
def test_work_before_and_after_fuses(on):
    def passes(f, x):
        return [
            k.emitter for k in value(gd.explain(f, x, on=on)).kernels if k.nbytes > x.nbytes / 2
        ]

    x = np.zeros((4096, 256), np.float32)
    assert passes(
        lambda x: gd.log(abs(fft.rfft(x * gd.cos(gd.arange(256, dtype=x.dtype))))), x
    ) == ["fft"]
    assert passes(lambda x: gd.sqrt(linalg.eigvalsh(x + 1)), x.reshape(-1, 4, 4)) == [
        "small matrices"
    ]


@pytest.mark.parametrize(
    "on", [LLVM(lapack=False), LLVM(policy="general"), LLVM(policy="cross_check")]
)
def test_large_matrices_with_no_library_and_with_checks(on):
    a, square = normal(np.float32, 33, 30), normal(np.float32, 30, 30)
    assert max(residuals(a, square, value(gd.jit(factorised, on=on)(a, square))).values()) < 24
    has_library = on.policy == "cross_check"
    assert ("lapack" in emitters(linalg.inv, square, on=on)) == has_library
    if not has_library:
        with pytest.raises(gd.Unsupported, match="need LAPACK"):
            value(gd.jit(linalg.eigvals, on=on)(square))


def test_a_bundle_that_calls_lapack_runs_without_it(tmp_path):
    def f(z, scale):
        return linalg.svdvals(z * scale + z[0])

    z = normal(np.complex64, 12, 12)
    bundle = value(gd.build(f, z, np.complex64(1j), target="llvm"))
    assert "lapack" in bundle.manifest["emitters"]
    for on in ("llvm", LLVM(lapack=False)):
        got = value(value(gd.load(value(bundle.save(tmp_path / "f")), on=on))(z, np.complex64(2j)))
        np.testing.assert_allclose(got, np.linalg.svdvals(z * 2j + z[0]), 0, 1e-4)


@pytest.mark.parametrize(
    "f", [linalg.inv, linalg.det, linalg.qr, linalg.eigvalsh, linalg.svd, linalg.eig]
)
def test_cross_check_catches_a_library_that_is_given_the_wrong_matrix(monkeypatch, f):
    real = lapack._Calls._call

    def call(self, name, *arguments):
        if name in ("getrf", "geqrf", "heevd", "gesdd", "geev"):
            matrix = next(x for x in arguments if not isinstance(x, int | str))
            self.builder.store(self._at(matrix), self.builder.literal(9, self.real))
        return real(self, name, *arguments)

    monkeypatch.setattr(lapack._Calls, "_call", call)
    with pytest.raises(gd.KernelFailed, match="too large a residual"):
        value(gd.jit(f, on=LLVM(policy="cross_check", cache=False))(normal(float, 12, 12)))


def test_cross_check_catches_a_wrong_butterfly(monkeypatch):
    def run():
        f = gd.jit(fft.rfft, on=LLVM(policy="cross_check", cache=False))
        return value(f(normal(np.float32, 3, 64)))

    assert run().shape == (3, 33)
    monkeypatch.setattr(rows, "dft", lambda xs: butterflies.dft(xs[::-1]))
    with pytest.raises(gd.KernelFailed, match="the specialist for fft"):
        run()
