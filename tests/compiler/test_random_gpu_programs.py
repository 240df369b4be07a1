"""Random programs against the oracle, on the simulators, which check every access and barrier."""

import random

import pytest

from gpudsl.base.cache import Cache
from gpudsl.base.dtypes import U64
from gpudsl.compiler.schedule.gpu import context, costs, library, split_reductions
from gpudsl.interpreters import CUDA, Metal, OpenCL
from gpudsl.interpreters.gpu import device
from tests.fuzz.harness import fuzz, seeds
from tests.gpus import altered

# A small device makes small programs take the paths that large ones do. With each setting goes the
# number of programs that it runs by default.
SETTINGS = {
    "one unit": (10, CUDA(simulate=True), {"units": 1, "most_blocks": 3}),
    "any teams": (20, CUDA(simulate=True, block_size=64), {"units": 2}),
    "any teams, no warps, wide indices": (10, CUDA(simulate=True), {"warp": 1}),
    "cramped": (
        10,
        CUDA(simulate=True, block_size=32, policy="cross_check"),
        {"argument_bytes": 400, "buffers": 7, "shared_bytes": 14 << 10},
    ),
    "any teams on Metal": (10, Metal(simulate=True, block_size=1024), {"units": 1}),
    "any teams on OpenCL": (4, OpenCL(), {"units": 1}),
}


@pytest.mark.sweep
@pytest.mark.parametrize("setting", SETTINGS)
def test_random_programs_agree_with_the_oracle(setting, monkeypatch, request):
    count, interpreter, changes = SETTINGS[setting]
    target, choices = altered(interpreter, **changes), random.Random()
    monkeypatch.setattr(device.GPUDevice.caches, "plans", Cache(0))
    monkeypatch.setattr(split_reductions, "_TERMS_EACH", 1)
    monkeypatch.setattr(split_reductions, "_SHORTEST_PRODUCT", 16)
    monkeypatch.setattr(library, "_SHORTEST_SIDE", 16)
    monkeypatch.setattr(library, "_LEAST_WORK", 0)
    monkeypatch.setattr(library, "TERMS_IN_A_CALL", 100)
    if "any teams" in setting:  # Not only the cheapest choice must be right.
        monkeypatch.setattr(costs.CostModel, "time", lambda *_: choices.random())
    if "wide indices" in setting:
        monkeypatch.setattr(context, "_index_dtype", lambda _: U64)

    def reseed(program):
        choices.seed(program.seed)
        return program.arguments

    first = 1_000_000 * (10 + list(SETTINGS).index(setting))
    fuzz(request, target, seeds(request, count, first), batch=10, prepare=reseed)
