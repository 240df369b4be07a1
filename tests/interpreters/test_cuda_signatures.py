"""The stand-ins against cupy and cuda-bindings as installed.

The driver runs on the stand-ins, so it can call nothing that they lack. What they have is checked
here, and none of it needs a GPU.
"""

import dataclasses
import importlib
import importlib.util
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.interpreters.cuda import hazards, libraries, nvrtc, stand_in, stand_in_api, status
from gpudsl.interpreters.cuda.profiles import PROFILES
from tests import nvidia
from tests.tools import require


@pytest.fixture(scope="module")
def cupy():
    require(importlib.util.find_spec("cupy"), "cupy is missing: pip install cupy-cuda13x")
    return importlib.import_module("cupy")


@pytest.fixture(scope="module")
def fake():
    return stand_in.Cupy("sm_90", stand_in_api.Api(PROFILES["sm_90"], None, {}), {})


def binary(pattern):
    """One of cupy's extension modules. That for cuBLAS cannot be imported without cuBLAS."""
    (root,) = importlib.util.find_spec("cupy_backends").submodule_search_locations
    (path,) = (each for each in Path(root).glob(pattern) if each.suffix in (".so", ".pyd"))
    return path.read_bytes().decode("latin-1")


def from_cython(text):
    """The signature that Cython puts first in a docstring, without its C types."""
    inside = re.match(r"[\w.]+\((.*)\)( -> .*)?$", text.splitlines()[0])[1]
    untyped = [re.sub(r"^[\w ]+ (?=\w+(=|$))", "", each) for each in inside.split(", ")]
    return inspect.signature(eval(f"lambda {', '.join(untyped)}: None"))


def signature(function):
    try:
        return inspect.signature(function)
    except ValueError:
        return from_cython(function.__doc__)


def assert_accepts(real, imitation):
    """Any call that fits `imitation` binds the same parameters of `real`."""
    ours = [
        each for each in inspect.signature(imitation).parameters.values() if each.name != "self"
    ]
    theirs = real.replace(parameters=[p for p in real.parameters.values() if p.name != "self"])
    positional = [each.name for each in ours if each.kind is not each.KEYWORD_ONLY]
    keywords = {each.name: each.name for each in ours if each.kind is each.KEYWORD_ONLY}
    bound = theirs.bind(*positional, **keywords).arguments
    assert list(bound) == [each.name for each in ours], imitation


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def test_a_drifting_stand_in_would_be_noticed(cupy):
    real = signature(cupy.ndarray.get)
    with pytest.raises(AssertionError):
        assert_accepts(real, lambda self, out: None)
    with pytest.raises(TypeError):
        assert_accepts(real, lambda self, *, into: None)


def test_every_member_of_the_stand_in_is_in_cupy(cupy, fake):
    memory = stand_in.MemoryPointer(stand_in.UnownedMemory(8, 0, None, 0), 0)
    array = fake.ndarray((0,), np.uint8, memory)
    for imitation, real in [
        (fake, cupy),
        (fake.cuda.runtime, cupy.cuda.runtime),
        (fake.cuda.driver, cupy.cuda.driver),
        (array, cupy.ndarray),
        (array.data, cupy.cuda.MemoryPointer),
        (array.device, cupy.cuda.Device),
        (stand_in.Stream, cupy.cuda.Stream),
        (fake.get_default_memory_pool(), cupy.cuda.MemoryPool),
    ]:
        for name in public(imitation):
            member = getattr(real, name)
            if inspect.isroutine(getattr(imitation, name)):
                assert_accepts(signature(member), getattr(imitation, name))
    assert_accepts(signature(cupy.ndarray.__dlpack__), array.__dlpack__)
    for name in set(public(fake.cuda)) - {"cublas", "driver", "runtime"}:
        assert_accepts(signature(getattr(cupy.cuda, name)), getattr(fake.cuda, name))


def test_every_member_of_the_driver_apis_stand_in_is_in_the_bindings():
    nvidia.nvrtc()
    real = importlib.import_module("cuda.bindings.driver")
    for name in public(stand_in_api.Api):
        ours, theirs = getattr(stand_in_api.Api, name), getattr(real, name)
        if name.startswith("cu"):
            assert list(inspect.signature(ours).parameters)[1:] == list(
                signature(theirs).parameters
            )
        elif dataclasses.is_dataclass(ours):
            assert all(hasattr(theirs, field.name) for field in dataclasses.fields(ours))
        elif ours is not int:
            constants = [each for each in dir(ours) if each.startswith("CU")]
            assert constants
            assert all(getattr(ours, each) == getattr(theirs, each) for each in constants)
    assert int(real.CU_STREAM_LEGACY) == hazards.LEGACY_STREAM


def test_device_properties_have_cupys_keys(cupy, fake):
    nvidia.nvrtc()
    text = binary("cuda/api/runtime.*")
    for key in fake.cuda.runtime.getDeviceProperties(0):
        assert f"{key}\0" in text
        assert hasattr(importlib.import_module("cuda.bindings.runtime").cudaDeviceProp, key)


def test_the_cublas_stand_in_has_cupys_signatures(cupy, fake):
    text = binary("cuda/libs/cublas.*")
    for name in public(fake.cuda.cublas):
        member = getattr(fake.cuda.cublas, name)
        if name.startswith("CUBLAS"):
            assert name in text
        else:
            assert_accepts(from_cython(re.search(rf"\0({name}\([^\0]*)", text)[1]), member)
    # Scalars go by address, as the driver passes them. They went by value in old releases.
    assert re.search(r"sgemmStridedBatched\([^\0]*(size|intptr)_t alpha", text)


def test_the_nvrtc_stand_in_has_the_real_signatures():
    real = nvidia.nvrtc()
    for name in public(stand_in.Nvrtc):
        assert_accepts(signature(getattr(real, name)), getattr(stand_in.Nvrtc, name))
    assert real.nvrtcResult(nvrtc.COMPILATION).name == "NVRTC_ERROR_COMPILATION"
    assert real.nvrtcResult(nvrtc.OUT_OF_MEMORY).name == "NVRTC_ERROR_OUT_OF_MEMORY"
    assert {"sm_75", "sm_90"} <= set(nvrtc.architectures(real))


def test_error_codes_mean_what_the_driver_takes_them_to(cupy):
    nvidia.nvrtc()
    codes = importlib.import_module("cuda.bindings.driver").CUresult
    assert {codes(each).name.removeprefix("CUDA_ERROR_") for each in status.KERNEL_FAULTS} == {
        *("ILLEGAL_ADDRESS", "LAUNCH_TIMEOUT", "ASSERT", "HARDWARE_STACK_ERROR", "INVALID_PC"),
        *("ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "LAUNCH_FAILED"),
    }
    assert codes(status.NO_MEMORY).name == "CUDA_ERROR_OUT_OF_MEMORY"
    assert codes(status.NOT_READY).name == "CUDA_ERROR_NOT_READY"
    error = cupy.cuda.runtime.CUDARuntimeError
    assert "cudaErrorMemoryAllocation" in str(error(status.NO_MEMORY))
    assert "cudaErrorIllegalAddress" in str(error(700))
    assert error(700).status == 700
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)


def test_cupys_own_error_for_no_device_is_caught(cupy, monkeypatch):
    def no_device():
        raise cupy.cuda.runtime.CUDARuntimeError(100)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", no_device)
    with pytest.raises(gd.DeviceUnavailable, match="cudaErrorNoDevice"):
        libraries.usable_devices(libraries.Libraries(cupy, None, None, None, None))
