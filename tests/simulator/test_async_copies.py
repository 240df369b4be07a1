"""`cp.async` and `ldmatrix`, through the CUDA dialect's own helpers, against the PTX manual."""

import re

import numpy as np
import pytest

from gpudsl.interpreters.cuda.dialect import DIALECT
from gpudsl.interpreters.simulator import Fault, build
from tests.simulator.kernels import run, source

NAMES = "copy_async commit_copies wait_for_copies load_fragments load_transposed_fragments"
PRELUDE = "\n".join(DIALECT.helpers[name] for name in NAMES.split())
X = np.arange(1, 257, dtype=np.uint32)
TILE = "alignas(16) SHARED u32 s[256];"
COPY = "copy_async(s + 4 * t, x + 4 * t, true); commit_copies();"
WAIT = "wait_for_copies<0>();"
IN_FLIGHT = "data race.*before the asynchronous copy"

# <<wrong|right>> marks the bug. Then come the message, and the output of the corrected kernel.
CASES = {
    "no_wait": (f"{COPY} <<|{WAIT}>> BARRIER; y[t] = s[t];", IN_FLIGHT, X[:64]),
    "no_barrier": (f"{COPY} {WAIT} <<|BARRIER;>> y[t] = s[t / 4];", "data race", X[:16].repeat(4)),
    "wait_after_barrier": (
        f"{COPY} <<BARRIER; {WAIT}|{WAIT} BARRIER;>> y[t] = s[t / 4];",
        "data race",
        X[:16].repeat(4),
    ),
    "exit_in_flight": (f"y[t] = x[t]; {COPY} <<|{WAIT}>>", IN_FLIGHT, X[:64]),
    "newest_group": (
        f"{COPY} <<|commit_copies();>> wait_for_copies<1>(); y[t] = s[4 * t];",
        IN_FLIGHT,
        X[::4],
    ),
    "no_commit": (
        f"copy_async(s + 4 * t, x + 4 * t, t % 2); <<|commit_copies();>> {WAIT} y[t] = s[4 * t];",
        IN_FLIGHT,
        X[::4] * (np.arange(64) % 2),
    ),
    "refill_while_read": (
        f"{COPY} {WAIT} BARRIER; y[t] = s[255 - t]; <<|BARRIER;>> {COPY} {WAIT}",
        "data race.*read",
        X[::-1][:64],
    ),
    "misaligned_source": (
        f"copy_async(s + 4 * t, x + <<1|0>>, true); commit_copies(); {WAIT} y[t] = s[4 * t];",
        "misaligned",
        np.ones(64),
    ),
    "past_the_tile": (
        f"copy_async(s + 4 * t<< + 4|>>, x, true); commit_copies(); {WAIT} y[t] = s[4 * t];",
        "(out-of-bounds access|uninitialised).*shared array s",
        np.ones(64),
    ),
    "fragments_in_flight": (
        f"{COPY} <<|{WAIT}>> BARRIER; u32 v[4];"
        " load_fragments(v[0], v[1], v[2], v[3], s + 4 * t); y[t] = v[0];",
        IN_FLIGHT,
        np.r_[X[:32], X[128:160]],
    ),
}
LOADS = {
    name: f"{COPY} {WAIT} BARRIER; {name}(y[4 * t], y[4 * t + 1], y[4 * t + 2], y[4 * t + 3],"
    " s + 4 * (t ^ 63));"
    for name in NAMES.split()[-2:]
}


@pytest.fixture(scope="module")
def kernels(host):
    bodies = {
        f"{name}_{form}": TILE + re.sub(r"<<(.*?)\|(.*?>?)>>", group, body)
        for name, (body, _, _) in CASES.items()
        for form, group in [("wrong", r"\1"), ("right", r"\2")]
    }
    bodies |= {f"k_{name}": TILE + body for name, body in LOADS.items()}
    return build(source("cuda", bodies, PRELUDE), "cuda").kernels


@pytest.mark.parametrize("name", CASES)
def test_planted_bug(kernels, name, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda _: None)  # Finding the line takes another build.
    _, message, expected = CASES[name]
    with pytest.raises(Fault, match=message):
        run(kernels[f"{name}_wrong"], X, 64, blocks=1)
    np.testing.assert_array_equal(run(kernels[f"{name}_right"], X, 64, blocks=1), expected)


@pytest.mark.parametrize("name", LOADS)
def test_each_lane_gets_two_neighbours_of_each_matrix(kernels, name):
    halves = np.arange(512, dtype=np.uint16)
    matrices = halves.reshape(64, 8)[::-1].reshape(2, 4, 8, 8)  # Warp, matrix, row, column.
    matrices = matrices.swapaxes(2, 3) if "transposed" in name else matrices
    got = run(kernels[f"k_{name}"], halves, 256, blocks=1).view(np.uint16)
    np.testing.assert_array_equal(got, matrices.reshape(2, 4, 32, 2).swapaxes(1, 2).ravel())
