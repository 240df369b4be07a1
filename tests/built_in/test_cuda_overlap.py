"""That CUDA's streams really overlap, and that their events keep results exact under load."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.runtime.registry import lookup
from gpudsl.testing.conformance.subject import value
from tests.cuda_rig import X

pytestmark = pytest.mark.parametrize("interpreter", ["cuda", "cuda-sim"], indirect=True)


def churn(passes):
    """Adds `passes`, which is even, in as many launches."""
    return gd.jit(lambda x: gd.fori_loop(0, passes, lambda _, x: x[::-1] + 1, x))


def test_a_branch_uploads_and_downloads_while_kernels_run(interpreter):
    # On a card the kernels move 250 GB. The simulator finishes nothing that is not waited for.
    length, passes = (1 << 26, 500) if interpreter == "cuda" else (5000, 2)
    context, f = lookup(interpreter).driver(0)._context, churn(passes)
    x = value(gd.run(gd.upload(np.zeros(length, np.int32)), interpreter))
    for _ in range(3):  # Compiling and allocating wait for the device, so only the last counts.
        y = value(gd.run(f.program(x), interpreter))
        trips = gd.parallel([gd.upload(X).flat_map(gd.download), gd.pure(X)])
        found = value(gd.run(trips, interpreter))
        has_run = context.alone(gd.Other, "", lambda stream: stream.has_run(stream.ticks))
        np.testing.assert_array_equal(found, [X, X])
        assert value(gd.run(gd.download(y[-1]), interpreter)) == passes
        del y
    assert not has_run


def test_a_prefetched_stream_is_exact_when_its_kernels_lag(interpreter):
    length, passes = (1 << 23, 100) if interpreter == "cuda" else (300, 2)
    chunks = gd.Stream.of(lambda: (np.full(length, k, np.int32) for k in range(40)))
    items = chunks.through(gd.upload).prefetch(2).through(churn(passes).program)
    program = items.fold(gd.add, np.int32(0)).flat_map(gd.download)
    assert (value(gd.run(program, interpreter)) == sum(range(40)) + 40 * passes).all()


def test_products_in_branches_have_the_bits_of_one_alone(interpreter):
    shape = (1024, 8192) if interpreter == "cuda" else (8, 16)
    data = np.random.default_rng(0).standard_normal(shape, np.float32)
    x, square = value(gd.run(gd.upload(data), interpreter)), gd.jit(lambda x: x @ x.T)
    alone = value(gd.run(square.program(x).flat_map(gd.download), interpreter))
    for result in value(gd.run(gd.parallel([square.program(x)] * 12), interpreter)):
        np.testing.assert_array_equal(value(gd.run(gd.download(result), interpreter)), alone)
