"""Arrays that are already on a CUDA device, with a fake `cuda` that counts trips to the host."""

import ctypes
import gc
import pickle
import weakref

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters import CUDA
from gpudsl.runtime import registry
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from tests.fakes import Fake, _FakeDevice
from tests.tools import require

X = np.arange(6, dtype=np.float32).reshape(2, 3)
ON_CUDA, PINNED, ROCM, MANAGED = 2, 3, 10, 13


class Foreign:
    """Another library's array. Its memory is the host's, wherever it claims to be."""

    def __init__(self, data, kind=ON_CUDA, device=0):
        self.data, self.place = data.copy(), (kind, device)

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, stream=None, **options):
        return self.data.__dlpack__(**options)


class FakeCUDA(Fake):
    def open(self, device):
        self.note("open")
        return _Card(self, device)

    @property
    def trips(self):
        return [each for each in self.effects if each in ("upload", "download")]


class _Card(_FakeDevice):
    def __init__(self, owner, number):
        super().__init__(owner)
        self.number = number

    def borrow(self, obj, *, copy):
        self.note("borrow")
        assert obj.place[1] == self.number
        return [obj.data.copy() if copy else obj.data], obj.data.shape, obj.data.dtype

    def share(self, other, buffer):
        return buffer if isinstance(other, _Card) and other.number == self.number else None


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setitem(registry._loaded, "cuda", FakeCUDA("cuda"))
    return registry._loaded["cuda"]


@pytest.mark.parametrize("kind", [ON_CUDA, MANAGED])
def test_only_the_result_crosses_to_the_host(cuda, kind):
    array, double = Foreign(X, kind), gd.jit(lambda tree: tree["x"] * 2)
    results = [
        gd.run(gd.upload(array).flat_map(lambda x: gd.download(x * 2))),
        gd.run(gd.download(gd.asarray(array) * 2)),
        gd.run(double.program({"x": array}).flat_map(gd.download)),
        double({"x": array}),
    ]
    for result in results:
        assert_same(value(result), X * 2)
    assert cuda.trips == ["download"] * len(results)


def test_the_array_is_read_when_it_is_given_unless_it_is_lent(cuda):
    array = Foreign(X)
    programs = [gd.upload(array), gd.pure(gd.asarray(array)), gd.jit(gd.positive).program(array)]
    lent = gd.upload(array, copy=False)
    array.data += 1
    for _ in range(2):
        for program in programs:
            assert_same(value(gd.run(program.flat_map(gd.download))), X)
        assert_same(value(gd.run(lent.flat_map(gd.download))), X + 1)


def test_dtype_shape_and_pack_are_applied_on_the_device(cuda):
    session = value(gd.run(gd.open_session("cuda")))
    options = {"dtype": gd.int32, "shape": (3, -1), "pack": gd.PackMode.PREFER_I8}
    x = value(gd.run(gd.upload(Foreign(X * 100.5), **options), session))
    assert (cuda.trips, session.live_bytes) == ([], 6)
    want = value(gd.run(gd.upload(X * 100.5, **options).flat_map(gd.download), "cpu"))
    assert_same(value(gd.run(gd.download(x), session)), want)
    assert gd.asarray(Foreign(X), gd.int8).dtype == gd.int8


@pytest.mark.parametrize(
    ("data", "options", "kind"),
    [
        (X, {"shape": 7}, gd.InvalidShape),
        (X, {"dtype": "clongdouble"}, gd.InvalidArgument),
        (X, {"pack": gd.PackMode.PREFER_I8}, gd.InvalidArgument),
        (X.astype(complex), {"dtype": "float64"}, gd.InvalidArgument),
    ],
)
def test_bad_arguments_give_a_program_that_fails(cuda, data, options, kind):
    assert type(gd.run(gd.upload(Foreign(data), **options)).failure()) is kind


def test_a_session_counts_it_limits_it_and_frees_it(cuda):
    limited = FakeCUDA("limited")
    limited.memory_limit = X.nbytes
    session, program = value(gd.run(gd.open_session(limited))), gd.upload(Foreign(X))
    x = value(gd.run(program, session))
    assert (session.live_bytes, limited.trips, cuda.trips) == (X.nbytes, [], [])
    assert isinstance(gd.run(program, session).failure(), gd.OutOfMemory)
    del x
    assert session.live_bytes == 0
    assert isinstance(gd.jit(gd.sum, on=session)(Foreign(X)).failure(), gd.OutOfMemory)
    x = value(gd.run(program, session))
    value(gd.run(gd.close_session(session)))
    assert "closed" in gd.run(gd.download(x)).failure().message
    assert_same(value(gd.run(program.flat_map(gd.download))), X)


def test_a_lent_array_is_let_go_with_its_last_tensor(cuda):
    array = Foreign(X)
    memory, x = weakref.ref(array.data), value(gd.run(gd.upload(array, copy=False)))
    value(gd.jit(gd.exp)(array))
    del array
    gc.collect()
    assert memory() is not None
    del x
    assert memory() is None


@pytest.mark.parametrize(("device", "target"), [(0, Fake()), (1, "cuda")])
def test_any_other_device_copies_it_once(cuda, device, target):
    x = gd.asarray(Foreign(X, device=device))
    results = [value(gd.run(gd.compute(x + k), target)) for k in range(3)]
    assert cuda.effects.count("download") == 1
    assert_same(value(gd.run(gd.download(results[2]))), X + 2)


def test_sessions_on_one_device_share_a_buffer(cuda):
    home, away = value(gd.run(gd.traverse(gd.open_session, ["cuda", "cuda"])))
    moved = value(gd.run(gd.compute(value(gd.run(gd.upload(X), home))), away))
    value(gd.run(gd.close_session(home)))
    assert (cuda.trips, away.live_bytes) == (["upload"], X.nbytes)
    assert_same(value(gd.run(gd.download(moved))), X)


@pytest.mark.parametrize(
    ("stand_in", "device", "kind"),
    [
        (FakeCUDA(open=gd.DeviceUnavailable("no driver")), 0, gd.DeviceUnavailable),
        (FakeCUDA(), 7, gd.DeviceUnavailable),
        (FakeCUDA(borrow=BufferError("requires grad")), 0, gd.TransferFailed),
        (FakeCUDA(borrow=MemoryError()), 0, gd.OutOfMemory),
        (Fake(), 0, gd.Unsupported),
    ],
)
def test_failures_are_typed(monkeypatch, stand_in, device, kind):
    monkeypatch.setitem(registry._loaded, "cuda", stand_in)
    array, f = Foreign(X, device=device), gd.jit(gd.exp, on="cpu")
    for outcome in (gd.run(gd.upload(array), "cpu"), f(array), gd.run(f.program(array), "cpu")):
        assert type(outcome.failure()) is kind
        assert outcome.failure().where.startswith(__file__)


def test_pinned_memory_is_host_data_and_other_devices_are_refused(cuda):
    assert_same(value(gd.jit(gd.negative, on="cpu")(Foreign(X, PINNED))), -X)
    for outcome in (gd.run(gd.upload(Foreign(X, ROCM))), gd.jit(gd.exp)(Foreign(X, ROCM))):
        assert isinstance(outcome.failure(), gd.InvalidArgument)
        assert "DLPack type 10" in outcome.failure().message
    assert "borrow" not in cuda.effects


def test_as_a_bare_operand_it_is_refused(cuda):
    with pytest.raises(gd.InvalidArgument, match=r"gd\.upload or gd\.asarray"):
        gd.asarray(X) + Foreign(X)


def test_explain_needs_only_its_shape(cuda):
    assert value(gd.explain(gd.exp, Foreign(X), on="cpu")).flops == X.size
    assert cuda.trips == []


def test_an_interpreter_that_has_borrowed_still_pickles(cuda):
    gd.asarray(Foreign(X))
    assert pickle.loads(pickle.dumps(cuda)).name == "cuda"


def test_through_the_real_driver_on_the_simulator(monkeypatch):
    monkeypatch.setitem(registry._loaded, "cuda", CUDA(simulate=True))
    require(gd.run(gd.pure(True), "cuda").value_or(False), "cuda-sim needs a C++ compiler")
    driver, trips = registry._loaded["cuda"].driver(0), []
    for name in ("write", "read"):
        method = getattr(driver, name)
        monkeypatch.setattr(driver, name, lambda *xs, f=method: trips.append(f.__name__) or f(*xs))
    array, empty = Foreign(X), Foreign(X[:0])
    array.data = array.data.T
    snapshot = gd.upload(array, dtype=gd.float64, shape=6, pack=gd.PackMode.PREFER_F16)
    array.data += 1
    limited = CUDA(simulate=True, memory_limit=1000)
    program = snapshot.flat_map(lambda x: gd.download(x * 2))
    assert_same(value(gd.run(program, limited)), X.T.ravel().astype(float) * 2)
    assert_same(value(gd.jit(lambda x, e: x + e.sum())(array, empty)), X.T + 1)
    assert trips == ["read"] * 2
    assert_same(value(gd.jit(gd.negative, on="llvm")(array)), -X.T - 1)
    assert trips == ["read"] * 3


class Copyable(Foreign):
    def __array__(self, dtype=None, copy=None):
        return self.data


def test_an_array_that_is_out_of_reach_is_copied_by_its_own_method(monkeypatch):
    missing = Fake(open=gd.DeviceUnavailable("no driver"))
    monkeypatch.setattr("gpudsl.runtime.borrowing.lookup", lambda _: missing)
    for given in (Copyable(X, ROCM), Copyable(X, ON_CUDA)):
        assert_same(value(gd.jit(gd.negative, on="cpu")(given)), -X)
        assert_same(value(gd.run(gd.upload(given).flat_map(gd.download), "cpu")), X)
        assert_same(value(gd.run(gd.download(gd.asarray(given)), "cpu")), X)


class BFloat16(Foreign):
    """Like PyTorch's: `__array__` refuses, and DLPack gives type code 4."""

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Got unsupported ScalarType BFloat16")

    def __dlpack__(self, **options):
        capsule = self.data.view(np.uint16).T.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        ctypes.c_uint8.from_address(pointer(capsule, b"dltensor") + 20).value = 4
        return capsule


def test_bfloat16_on_the_host():
    x = X.astype(gd.bfloat16)
    given = BFloat16(x, kind=1)
    assert_same(value(gd.jit(gd.negative, on="cpu")(given)), -x.T)
    assert_same(value(gd.run(gd.upload(given).flat_map(gd.download), "cpu")), x.T)
    assert_same(value(gd.run(gd.download(gd.from_dlpack(given) + given), "cpu")), x.T + x.T)
    assert_same(
        value(gd.run(gd.download(gd.asarray([[given], [given]])), "cpu")), np.array([[x.T]] * 2)
    )
    with pytest.raises(gd.InvalidShape, match="ragged"):
        gd.asarray([given, BFloat16(x[:1], kind=1)])
