"""What only a real GPU can show: its vendor's library, its largest tiles, and others' arrays."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.runtime.registry import lookup
from gpudsl.testing.conformance.definitions import assert_same
from gpudsl.testing.conformance.subject import value
from pytest_gpudsl import named, why_unavailable
from tests.large_products import (
    TENSOR_CORE_TILES,
    TILES,
    check_largest_tiles,
    check_library,
    check_quantised,
    check_tensor_core_tile,
)
from tests.tools import require

X = np.arange(48, dtype=np.float32).reshape(6, 8)
# Enough passes over enough memory that the device is still at them when the host goes on.
PASSES, LENGTH = 200, 1 << 24

on_cuda = pytest.mark.parametrize("real", ["cuda"], indirect=True)


@pytest.fixture
def real(request):
    """The interpreter of that name, where it exists and has not been left out."""
    name, chosen = request.param, named(request.config)
    if chosen and name not in chosen:
        pytest.skip(f"--gpudsl leaves out {name}")
    if why := why_unavailable(name):
        (pytest.fail if chosen else pytest.skip)(f"{name} is unavailable: {why}")
    return lookup(name)


@pytest.mark.parametrize(("real", "dtype", "terms", "tile"), TILES, indirect=["real"])
def test_the_largest_tiles(real, dtype, terms, tile):
    if real.driver(0).profile.matrix_unit is None and not tile.startswith("matmul"):
        tile = "matmul: tiles of 128 x 64"
    check_largest_tiles(real, dtype, terms, tile)


@pytest.fixture
def tensor_cores(real):
    if real.driver(0).profile.matrix_unit != "mma":
        pytest.skip("this GPU is older than sm_80")
    return real


@on_cuda
@pytest.mark.parametrize("tile", TENSOR_CORE_TILES, ids=str)
def test_each_tensor_core_tile_in_each_layout(tensor_cores, tile):
    check_tensor_core_tile(tensor_cores, tile)


@on_cuda
@pytest.mark.parametrize(("rows", "dtype"), [(1, gd.float16), (100, gd.bfloat16)])
def test_quantised_weights_are_unpacked_into_tiles(tensor_cores, rows, dtype):
    check_quantised(tensor_cores, rows, dtype, outputs=(3203, 3208))


@on_cuda
@pytest.mark.parametrize("dtype", [gd.float32, gd.float64])
def test_large_products_reach_the_library_in_any_layout(real, dtype):
    require(real.driver(0).profile.blas, "cuBLAS is missing: pip install nvidia-cublas")
    check_library(real, dtype)


@on_cuda
def test_the_library_keeps_every_bit_of_a_float32(real):
    require(real.driver(0).profile.blas, "cuBLAS is missing: pip install nvidia-cublas")
    a = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    identity = np.eye(512, dtype=np.float32)
    assert value(gd.explain(gd.matmul, a, identity, on=real)).kernels[0].emitter == "blas"
    assert_same(value(gd.jit(gd.matmul, on=real)(a, identity)), a)


@pytest.fixture(params=["cupy", "torch"])
def producer(real, request):
    """How to put an array on the device, and a context with a stream that waits for no other."""
    library = pytest.importorskip(request.param)
    if request.param == "cupy":
        return library.asarray, library.cuda.Stream(non_blocking=True)
    if not library.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return lambda x: library.from_numpy(x).cuda(), library.cuda.stream(library.cuda.Stream())


@on_cuda
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.float16, np.float32, np.float64])
def test_another_librarys_array_is_taken_in_any_layout(real, producer, dtype):
    put, _ = producer
    host = (X % 5).astype(dtype)
    for view in [lambda x: x, lambda x: x.T, lambda x: x[1, 1:], lambda x: x[1, 1]]:
        array, want = view(put(host)), np.asarray(view(host))
        for copy in (True, False):
            program = gd.upload(array, copy=copy).flat_map(gd.download)
            assert_same(value(gd.run(program, real)), want)
        assert_same(value(gd.jit(lambda x: x + x, on=real)(array)), np.asarray(want + want))


@on_cuda
@pytest.mark.parametrize("copy", [True, False])
def test_it_is_read_between_the_work_before_and_after_it_on_its_stream(real, producer, copy):
    put, stream = producer
    with stream:
        for _ in range(2):  # The first time, compiling gives the stream time to finish.
            array = put(np.zeros(LENGTH, np.float32))
            for _ in range(PASSES):
                array += 1
            program = gd.upload(array, copy=copy).flat_map(lambda x: gd.download(x[-8:] + 0))
            if copy:
                array += 1
            assert_same(value(gd.run(program, real)), np.full(8, PASSES, np.float32))


@on_cuda
@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_a_result_goes_back_with_no_copy(real, name):
    library = pytest.importorskip(name)
    if name == "torch" and not library.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    result = value(gd.run(gd.compute(gd.asarray(X) + 1), real))
    first, second = library.from_dlpack(result), library.from_dlpack(result)
    back = gd.from_dlpack(first, copy=False)
    assert_same(value(gd.run(gd.download(back), real)), X + 1)
    addresses = {x.data_ptr() if name == "torch" else x.data.ptr for x in (first, second)}
    assert len(addresses) == 1
