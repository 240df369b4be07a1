"""Computed tensors go to other libraries through DLPack."""

import ctypes
import gc

import jax.numpy as jnp
import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base.capsules import pointer_in
from gpudsl.tensor.dlpack import _Exported, bfloat16_view

LARGE = (1 << 10, 1 << 7)


def computed(array, on="llvm"):
    return gd.run(gd.jit(lambda x: gd.flip(x)).program(np.flip(array)), on).unwrap()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), np.uint64), ((0, 3), np.int8), ((2, 3), np.bool), ((2, 3), np.float16), (LARGE, float)],
)
def test_numpy_takes_a_result_with_no_copy(shape, dtype):
    array = (np.arange(np.prod(shape, dtype=int)) % 3).reshape(shape).astype(dtype)
    x = computed(array)
    first, second, copy = np.from_dlpack(x), np.from_dlpack(x), np.from_dlpack(x, copy=True)
    np.testing.assert_array_equal(first, array, strict=True)
    np.testing.assert_array_equal(copy, array, strict=True)
    assert np.shares_memory(first, second) == bool(array.size)
    assert not first.flags.writeable
    assert not np.shares_memory(first, copy)
    assert copy.flags.writeable


@pytest.mark.parametrize("on", ["cpu", "jax", "metal-sim", "cuda-sim"])
def test_every_interpreter_can_give_the_host_a_result(on):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    x = computed(array, on)
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), array, strict=True)
    assert x.__dlpack_device__() == ((2, 0) if on == "cuda-sim" else (1, 0))
    if on != "cpu":
        with pytest.raises(BufferError, match="only a copy"):
            np.from_dlpack(x, device="cpu", copy=False)


def test_exported_memory_is_never_overwritten_or_reused():
    session = gd.run(gd.open_session("llvm")).unwrap()
    old = computed(np.zeros(LARGE, np.float32), session)
    store = gd.jit(lambda x: x.at[0].set(1))
    view = np.from_dlpack(old)
    new = gd.run(store.program(old), session).unwrap()
    newer = gd.run(gd.jit(lambda x: x.at[1].set(2)).program(new), session).unwrap()
    assert [np.from_dlpack(x).sum() for x in (new, newer)] == [LARGE[1], 3 * LARGE[1]]
    gd.run(gd.close_session(session))
    with pytest.raises(gd.InvalidArgument, match="closed"):
        np.from_dlpack(old)
    del old, new, newer
    gc.collect()
    others = [computed(np.ones(LARGE, np.float32)) for _ in range(4)]
    assert not view.any()
    assert others


def test_bfloat16_and_a_consumer_of_the_first_protocol():
    array = np.arange(5).astype(gd.bfloat16)
    x = computed(array)
    np.testing.assert_array_equal(bfloat16_view(x), array, strict=True)
    np.testing.assert_array_equal(np.asarray(jnp.from_dlpack(x)), array, strict=True)
    with pytest.raises(BufferError, match=r"DLPack 1\.0"):
        x.__dlpack__(copy=False)


@pytest.mark.parametrize("copy", [None, True])
def test_the_flags_say_whether_it_is_read_only_or_a_copy(copy):
    capsule = computed(np.ones(3)).__dlpack__(max_version=(1, 0), copy=copy)
    flags = ctypes.c_uint64.from_address(pointer_in(capsule, b"dltensor_versioned") + 24)
    assert flags.value == (2 if copy else 1)


def test_a_consumer_may_name_its_stream_when_it_asks_for_a_copy_on_the_host():
    capsule = computed(np.arange(3.0), "cuda-sim").__dlpack__(stream=1, dl_device=(1, 0))
    assert np.from_dlpack(_Exported(capsule)).tolist() == [0, 1, 2]


def test_a_packed_tensor_has_its_own_dtype():
    x = gd.run(gd.upload(np.arange(3.0), pack=gd.PackMode.PREFER_F16), "llvm").unwrap()
    np.testing.assert_array_equal(np.from_dlpack(x), np.arange(3.0), strict=True)


def test_what_cannot_be_exported_says_why():
    x = computed(np.ones(3))
    with pytest.raises(gd.InvalidArgument, match=r"gd\.compute"):
        np.from_dlpack(x + 1)
    with pytest.raises(BufferError, match=r"not on \(2, 0\)"):
        x.__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="no stream"):
        x.__dlpack__(stream=1)


@pytest.mark.parametrize("on", ["llvm", "cuda-sim"])
def test_gpudsl_takes_its_own_tensors_as_they_are(on):
    x = computed(np.ones(3), on)
    assert gd.from_dlpack(x)._node is gd.asarray(x)._node is x._node
