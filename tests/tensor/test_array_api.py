"""`gpudsl` as a namespace of the Array API standard, and code that was written for any such one."""

import inspect
import itertools
import math
import operator
import pickle

import array_api_compat
import array_api_extra as xpx
import array_api_strict
import einops
import einops.array_api
import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.definitions import DTYPES, FLOATS, INTEGERS, assert_same
from gpudsl.testing.conformance.subject import Subject

NOT_STANDARD = {"ArrayAPIStrictFlags", "Device", "__version__"}
STANDARD = [
    *sorted(x for x in set(array_api_strict.__all__) - NOT_STANDARD if not x.endswith("_flags")),
    *(f"fft.{name}" for name in array_api_strict.fft.__all__),
    *(f"linalg.{name}" for name in array_api_strict.linalg.__all__),
]
NUMPY_DTYPES = [each for each in DTYPES if each is not gd.bfloat16]
KINDS = ["bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric"]
x = gd.zeros((2, 3), gd.float32)
on_the_host = pytest.mark.parametrize("target", ["cpu", "llvm"])


def assert_takes_every_call(ours, standard):
    """Each parameter is there, can be passed in the standard's ways, and has the same default."""
    have = inspect.signature(ours).parameters
    want = inspect.signature(standard).parameters
    for at, wanted in enumerate(want.values()):
        found = have[wanted.name if wanted.kind == wanted.KEYWORD_ONLY else list(have)[at]]
        assert found.kind in (wanted.kind, wanted.POSITIONAL_OR_KEYWORD), wanted
        assert found.name == wanted.name or wanted.kind == wanted.POSITIONAL_ONLY
        if wanted.default is not wanted.empty:
            is_sentinel = not isinstance(wanted.default, int | float | str | tuple)
            assert found.default == (None if is_sentinel else wanted.default), wanted
    assert all(each.default is not each.empty for each in list(have.values())[len(want) :])


@pytest.mark.parametrize("name", STANDARD)
def test_every_name_and_signature_of_the_standard(name):
    ours, standard = map(operator.attrgetter(name), (gd, array_api_strict))
    if inspect.isfunction(standard):
        assert_takes_every_call(ours, standard)
        assert ours.__doc__


def test_every_attribute_of_the_standards_array():
    names = {name for name in vars(type(array_api_strict.asarray(0))) if name[:2] != "__"}
    special = "array_namespace bool complex dlpack dlpack_device float index int getitem setitem"
    operators = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
    names = {name for name in names if name[0] != "_"}
    names |= {f"__{name}__" for name in f"{special} abs neg pos invert".split()}
    names |= {f"__{side}{name}__" for name in operators.split() for side in ("", "r")}
    assert names <= set(dir(x))


def test_an_augmented_assignment_rebinds_the_name():
    before = after = gd.ones(2)
    after += 1
    assert [each.tolist() for each in gd.run(gd.download([before, after]), "cpu").unwrap()] == [
        [1, 1],
        [2, 2],
    ]


def test_the_namespace_and_its_constants():
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is gd
    assert array_api_compat.array_namespace(x, 1.0) is gd
    assert array_api_compat.is_lazy_array(x)
    assert gd.__array_api_version__ == "2025.12"
    assert (gd.e, gd.pi, gd.inf, gd.newaxis) == (math.e, math.pi, math.inf, None)
    assert math.isnan(gd.nan)
    assert (x * gd.pi).dtype == gd.float32
    assert (x.itemsize, x.nbytes) == (4, 24)


def test_the_one_device():
    info = gd.__array_namespace_info__()
    device = pickle.loads(pickle.dumps(x.device))
    assert info.devices() == [info.default_device()] == [device]
    assert x.to_device(device) is x
    made = [gd.ones(1, device=device), gd.arange(1, device=device), gd.asarray(1, device=device)]
    assert {each.device for each in made} == {device}


def test_the_namespace_info():
    info, numpys = gd.__array_namespace_info__(), np.__array_namespace_info__()
    assert info.capabilities() == {
        "boolean indexing": False,
        "data-dependent shapes": False,
        "max dimensions": 64,
    }
    defaults = info.default_dtypes(device=x.device)
    assert defaults["real floating"] == gd.zeros(1).dtype
    assert defaults["integral"] == gd.arange(1).dtype
    assert defaults["indexing"] == x.argsort().dtype
    for kind in [None, *KINDS, "complex floating", ("bool", "real floating")]:
        assert info.dtypes(kind=kind) == numpys.dtypes(kind=kind)


def test_dtype_functions_are_numpys():
    for a, b in itertools.product(NUMPY_DTYPES, repeat=2):
        assert gd.can_cast(a, b) == gd.can_cast(gd.zeros(1, a), b) == np.can_cast(a, b)
        assert gd.result_type(gd.zeros((), a), b) == np.result_type(a, b)
        assert gd.isdtype(a, (b, "complex floating")) == (a is b)
    for dtype in NUMPY_DTYPES:
        assert [gd.isdtype(dtype, k) for k in KINDS] == [np.isdtype(dtype, k) for k in KINDS]
        for other in (True, 1, 1.0, np.float64(1), np.zeros(1, np.int16), float, "uint8"):
            assert gd.result_type(dtype, other) == np.result_type(dtype, other)


def test_bfloat16_is_a_real_floating_type():
    assert [kind for kind in KINDS if gd.isdtype(gd.bfloat16, kind)] == KINDS[-2:]
    assert gd.result_type(gd.bfloat16, gd.float16) == gd.float32
    assert [each for each in FLOATS if gd.can_cast(gd.bfloat16, each)] == FLOATS[1:]
    assert (gd.finfo(gd.bfloat16).eps, gd.finfo(gd.bfloat16).max) == (2**-7, 2.0**128 - 2.0**120)


def test_limits_are_python_numbers():
    for dtype in [*INTEGERS, gd.float16, gd.float32, gd.float64]:
        name, number = ("iinfo", int) if dtype in INTEGERS else ("finfo", float)
        ours = getattr(gd, name)(dtype)
        assert ours == getattr(gd, name)(gd.zeros(1, dtype))
        assert vars(ours) == {key: getattr(getattr(np, name)(dtype), key) for key in vars(ours)}
        assert type(ours.max) is number


@on_the_host
def test_einops(target):
    def work(ops, x, y):
        packed, shapes = ops.pack([x, y], "b *")
        return [
            ops.rearrange(x, "b (h p) w -> (b p) w h", p=2),
            ops.rearrange([x, x], "n b h w -> b (n h) 1 w"),
            ops.repeat(y, "b c -> (b 2) k c", k=3),
            *(
                ops.reduce(x, "b (h 2) w -> w h", how)
                for how in ("sum", "mean", "max", "min", "prod")
            ),
            *(ops.reduce(x > 0, "b ... -> ...", how) for how in ("any", "all")),
            packed,
            *ops.unpack(packed, shapes, "b *"),
        ]

    random = np.random.default_rng(0)
    xs = [random.integers(1, 5, shape).astype(np.float32) - 2.5 for shape in [(2, 6, 5), (2, 3)]]
    found = Subject(target)(lambda *xs: work(einops.array_api, *xs), *xs)
    for got, want in zip(found, work(einops, *xs), strict=True):
        assert_same(got, want)


@on_the_host
def test_array_api_extra(target):
    def work(m, weights, labels):
        return [
            xpx.cov(m),
            xpx.cov(m[0]),
            xpx.cov(m, axis=0, correction=0),
            xpx.cov(m, fweights=labels + 1, aweights=weights),
            xpx.kron(m, weights),
            xpx.kron(2, m),
            xpx.one_hot(labels, 5),
            xpx.one_hot(labels, 4, dtype=np.int8, axis=0),
            xpx.sinc(weights),
            xpx.sinc(m),
        ]

    random = np.random.default_rng(0)
    args = random.random((3, 6), np.float32), np.arange(6) / 3.5, np.int32([0, 3, 1, 1, 2, 3])
    for got, want in zip(Subject(target)(work, *args), work(*args), strict=True):
        tolerance = 8 * np.finfo(want.dtype).eps if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, strict=True)


def test_array_api_code_that_assigns_in_place_is_told_what_to_write():
    with pytest.raises(gd.InvalidArgument, match=r"x\.at\[index\]\.set"):
        xpx.at(x, 0).set(1.0)
