"""Random programs against the oracle, on the simulators, which check every access and barrier."""

import random

import pytest

import gpudsl as gd
from gpudsl.compiler.gpu import costs, frame, library, pieces
from gpudsl.graph.cache import Cache
from gpudsl.graph.dtypes import U64
from gpudsl.interpreters import CUDA, Metal, OpenCL
from gpudsl.interpreters.gpu import device
from tests.definitions import assert_same
from tests.gpus import altered
from tests.random_programs import random_program

# A small device makes small programs take the paths that large ones do. With each setting goes the
# share of `--programs` that it runs, since builds are slow.
SETTINGS = {
    "one unit": (0.2, CUDA(simulate=True), {"units": 1, "most_blocks": 3}),
    "any teams": (0.3, CUDA(simulate=True, block_size=64), {"units": 2}),
    "any teams, no warps, wide indices": (0.2, CUDA(simulate=True), {"warp": 1}),
    "cramped": (
        0.1,
        CUDA(simulate=True, block_size=32, policy="cross_check"),
        {"argument_bytes": 400, "buffers": 7, "shared_bytes": 14 << 10},
    ),
    "any teams on Metal": (0.1, Metal(simulate=True, block_size=1024), {"units": 1}),
    "any teams on OpenCL": (0.03, OpenCL(), {"units": 1}),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_random_programs_agree_with_the_oracle(setting, monkeypatch, request):
    share, interpreter, changes = SETTINGS[setting]
    target, choices = altered(interpreter, **changes), random.Random()
    monkeypatch.setattr(device, "PLANS", Cache(0))
    monkeypatch.setattr(pieces, "_TERMS_EACH", 1)
    monkeypatch.setattr(pieces, "_SHORTEST_PRODUCT", 16)
    monkeypatch.setattr(library, "_SHORTEST_SIDE", 16)
    monkeypatch.setattr(library, "_LEAST_WORK", 0)
    monkeypatch.setattr(library, "TERMS_IN_A_CALL", 100)
    if "any teams" in setting:  # Not only the cheapest choice must be right.
        monkeypatch.setattr(costs.Survey, "time", lambda *_: choices.random())
    if "wide indices" in setting:
        monkeypatch.setattr(frame, "_index_dtype", lambda _: U64)

    first = 1_000_000 * (10 + list(SETTINGS).index(setting))
    wanted, seed = round(share * request.config.getoption("--programs")), first
    while wanted:
        choices.seed(seed := seed + 1)
        function, arrays = random_program(seed)
        outcome = gd.jit(function, on=target)(*arrays)
        if gd.float64 not in [each.type for each in target.dtypes()] and refuses_float64(outcome):
            continue
        assert isinstance(outcome, gd.GPUSuccess), f"seed {seed}: {outcome}"
        expected = gd.jit(function, on="cpu")(*arrays).unwrap()
        for got, want in zip(outcome.unwrap(), expected, strict=True):
            assert_same(got, want, f"seed {seed}")
        wanted -= 1


def refuses_float64(outcome):
    match outcome:
        case gd.GPUFailed(gd.Unsupported() as error):
            return "float64" in error.message
    return False
