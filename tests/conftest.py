import pytest
from hypothesis import settings

import gpudsl as gd
from gpudsl.interpreters.llvm import native
from tests.machines import VARIANTS

# An interpreter joins the conformance suite by being named here.
INTERPRETERS = ["cpu", "llvm"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=150, help="random programs for each test")


@pytest.fixture(autouse=True)
def _no_backend_setting(monkeypatch):
    monkeypatch.delenv("GPUDSL_BACKEND", raising=False)


@pytest.fixture(params=INTERPRETERS)
def interpreter(request):
    """The name of each interpreter."""
    return request.param


@pytest.fixture(params=[*INTERPRETERS, *VARIANTS])
def call(request):
    """`call(f, *arrays)` on each interpreter, and on `llvm` as other processors would get it."""
    target = VARIANTS.get(request.param, request.param)

    def call(f, *args):
        match gd.jit(f, on=target)(*args):
            case gd.GPUSuccess(value):
                return value
            case gd.GPUFailed(error):
                raise error

    return call


@pytest.fixture
def compiles(monkeypatch):
    """The text of each kernel that reaches LLVM, starting from empty caches."""
    from gpudsl.interpreters import llvm

    gd.jit(lambda x: x + 1, on="llvm")([1.0]).unwrap()  # The runtime is compiled once.
    llvm._PLANS.clear()
    llvm.KERNELS.clear()
    texts, compile_text = [], native.object_code
    monkeypatch.setattr(
        native,
        "object_code",
        lambda text, machine: texts.append(text) or compile_text(text, machine),
    )
    return texts
