"""The fixtures and options of gpudsl's own tests, and which tests count as slow."""

import contextlib
import gc
import os
import signal
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import gpudsl as gd
from gpudsl.base.disk_cache import Store
from gpudsl.interpreters.llvm import code, device, native
from gpudsl.runtime.registry import lookup
from gpudsl.testing.conformance.subject import Subject, expectation
from pytest_gpudsl import installed, named, why_unavailable
from tests import sampling
from tests.machines import VARIANTS, finish_compiling
from tests.stages import SWEPT, interpreters_of, is_empty_run, is_on_a_slow_interpreter
from tests.tools import require

pytest_plugins = ["pytester", "tests.vendor_checks"]

HARDWARE = ("cuda", "metal")  # No package can supply these: they run only where they exist.
GENERATORS = {}  # Those that test modules keep as globals, each with its state before any test.

os.environ["GPUDSL_VALIDATE"] = "1"  # The result of each compiler pass is type-checked.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="fewer cases on slow interpreters")
    parser.addoption("--programs", type=int, help="random programs for each test that fuzzes")
    parser.addoption("--moves", type=int, help="the most moves in a random program (default: 10)")
    parser.addoption("--first-seed", type=int, help="the seed of the first random program")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the folder.
        folder = tempfile.TemporaryDirectory(prefix="gpudsl-cache-", ignore_cleanup_errors=True)
        # The simulator's runtime is named by a hash of its source, so one build serves every run.
        with contextlib.suppress(OSError):
            (kept := Store.of_user().folder / "simulator").mkdir(0o700, parents=True, exist_ok=True)
            Path(folder.name, "simulator").symlink_to(kept.resolve())
        os.environ["GPUDSL_CACHE_DIR"] = folder.name
        os.environ["GPUDSL_CACHE_BYTES"] = "0"  # Tests change the compiler, and count compiles.
        # Each core has a worker already, and idle BLAS threads spin.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        config.add_cleanup(folder.cleanup)


def pytest_generate_tests(metafunc):
    own = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    names = named(metafunc.config) or installed()
    cases = {
        "call": [*names, *(VARIANTS if "llvm" in names else ())],
        "compiling": [name for name in names if name not in ("cpu", "jax")],
    }
    for fixture, names in cases.items():
        if fixture in metafunc.fixturenames and fixture not in own:
            metafunc.parametrize(fixture, names, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def is_absent(name):
        return name in HARDWARE and not named(config) and why_unavailable(name)

    items[:] = [
        item
        for item in items
        if "real" in getattr(item, "fixturenames", ())  # These say why they are skipped.
        or not any(map(is_absent, interpreters_of(item)))
    ]
    items[:] = [item for item in items if not is_empty_run(item)]
    for item in filter(is_on_a_slow_interpreter, items):
        item.add_marker(pytest.mark.sweep)
    if config.getoption("--sample") and not named(config):
        omitted = sampling.left_out(
            (item.nodeid, name)
            for item in items
            if item.path.parent in SWEPT
            for name in interpreters_of(item)
        )
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in omitted])
        items[:] = [item for item in items if item.nodeid not in omitted]


def pytest_collection_finish(session):
    for module in {item.module for item in session.items}:
        for each in vars(module).values():
            if isinstance(each, np.random.Generator):
                GENERATORS[each] = each.bit_generator.state
    gc.set_threshold(10_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """In CI, a missing interpreter is a failure."""
    for name in (interpreters_of(item) & set(installed())) - set(HARDWARE):
        if why := why_unavailable(name):
            if name in named(item.config):
                pytest.fail(f"{name} is unavailable: {why}", pytrace=False)
            require(False, f"{name} is unavailable: {why}")


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    with expectation(pyfuncitem.funcargs.values()):
        return (yield)
    return True


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Spares each collection the modules, the test items and what earlier files left in caches."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """A test has the same random data whichever ran before it, and leaves nothing compiling."""
    monkeypatch.delenv("GPUDSL_BACKEND", raising=False)
    for generator, state in GENERATORS.items():
        generator.bit_generator.state = state
    yield
    finish_compiling()


@pytest.fixture
def subject(interpreter):
    """What `interpreter` declares."""
    return Subject(interpreter)


@pytest.fixture
def call(request):
    """`call(f, *arrays)` on each interpreter, and on `llvm` as other processors would get it."""
    return Subject(VARIANTS.get(request.param, request.param))


@pytest.fixture
def compiling(request):
    """`compiling(**options)` makes each interpreter that uses our compiler."""
    fixed = {"simulate": True} if request.param.endswith("-sim") else {}
    return partial(type(lookup(request.param)), **fixed)


@pytest.fixture
def compiles(monkeypatch):
    """The text of each kernel that reaches LLVM, starting from empty caches."""
    gd.jit(lambda x: x + 1, on="llvm")([1.0]).unwrap()  # The runtime is compiled once.
    finish_compiling()
    device.LLVMDevice.caches.clear()
    texts, compile_text = [], native.object_code
    monkeypatch.setattr(
        native,
        "object_code",
        lambda text, machine, **how: texts.append(text) or compile_text(text, machine, **how),
    )
    monkeypatch.setattr(code, "TIER0_RUNS", 0)  # No other thread compiles during the test.
    return texts
