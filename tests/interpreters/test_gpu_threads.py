"""Each GPU driver, under more threads than CUDA has streams, which share and update tensors."""

import sys

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.passes.undo import LEAST_BYTES
from gpudsl.testing.conformance.subject import value


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.sweep
@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "interpreter", ["cuda", "cuda-sim", "metal", "metal-sim", "opencl"], indirect=True
)
def test_branches_that_trade_and_update_tensors_read_what_was_written(interpreter, seed):
    bump, total = gd.jit(lambda x, i: x.at[i].add(1)), gd.jit(lambda x: gd.sum(x[:8]))
    zeros = gd.upload(np.zeros(LEAST_BYTES // 4, np.float32))
    tensors = [(value(gd.run(zeros, interpreter)), 0) for _ in range(2)]

    @gd.do
    def branch(number):
        draw = np.random.default_rng([seed, number]).integers
        for _ in range(40):
            x, count = tensors[k := draw(2)]
            if (move := draw(7)) < 2:
                tensors[k] = (yield from bump.program(x, np.int32(draw(8)))), count + 1
            elif move == 2:
                tensors[k] = (yield from gd.download(x).flat_map(gd.upload)), count
            else:
                read = total.program(x).flat_map(gd.download) if move % 2 else gd.download(x)
                assert (yield from read).sum() == count

    value(gd.run(gd.parallel([branch(number) for number in range(10)]), interpreter))
