"""Metal's and OpenCL's spellings of atomics and votes compile, and compute what they should."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.base.dtypes import BOOL, I32, U32, U64
from gpudsl.interpreters import Metal, OpenCL
from gpudsl.interpreters.gpu.driver import Dispatch, Span
from gpudsl.interpreters.gpu.expressions import TYPES, ExpressionPrinter
from tests.metal_checks import check_metal
from tests.tools import require

THREADS = 64
ATOMICS = [("add", U64), ("add", U32), *((x, kind) for x in ("min", "max") for kind in (I32, U32))]
REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def kernel(dialect, lines):
    """A kernel in which thread `t` has its word `x` of the buffer `b0`, and may write to `b1`."""
    parameters = [dialect.buffer.format(const="", type="u64", name=f"b{k}", slot=k) for k in (0, 1)]
    parameters.append(dialect.constants.format(struct="arguments", slot=2))
    head = f"{dialect.kernel.format(name='k', threads=THREADS)}({', '.join(parameters)}) {{"
    start = f"u32 t = {dialect.operations['thread']}; u64 x = b0[t];"
    return "\n".join(
        [dialect.header, "struct arguments { u64 unused; };", head, start, *lines, "}"]
    )


def run(interpreter, lines, words, initial):
    try:
        driver = interpreter.driver(0)
    except gd.DeviceUnavailable as error:
        require(False, error.message)
    source = kernel(interpreter.dialect, lines)
    if isinstance(interpreter, Metal):
        check_metal([source])
    (function,) = driver.build(source, ["k"], debug=False)
    spans = [Span(driver.write(x.view(np.uint8)), 0, x.nbytes, True) for x in (words, initial)]
    driver.submit([Dispatch(function, 1, THREADS, spans, bytes(8), "k")], debug=False)
    driver.read(spans[1].memory, (found := np.empty_like(initial)).view(np.uint8))
    return found


@pytest.fixture
def words():
    return np.random.default_rng(0).integers(1 << 64, size=THREADS, dtype=np.uint64)


@pytest.mark.sweep
@pytest.mark.parametrize("target", [Metal(simulate=True), OpenCL()], ids=["metal-sim", "opencl"])
def test_atomics_in_both_spaces_keep_their_sign_and_carry(target, words):
    dialect, count = target.dialect, len(ATOMICS)
    spell, initial = ExpressionPrinter(dialect).spell, np.full(2 * count, 1 << 30, np.uint64)
    lines = [dialect.array.format(type="u64", name="s0", size=count)]
    lines += [f"if (t < {count}) s0[t] = b1[{count} + t];", dialect.barrier]
    expected = initial.copy()
    for k, (name, dtype) in enumerate(ATOMICS):
        kind = TYPES[dtype]
        for memory, space, place in [("b1", dialect.device, k), ("s0", dialect.shared, count + k)]:
            element = f"({space}{kind}*)({memory} + {k})"
            lines.append(spell(f"atomic {name}", dtype, element, f"({kind})x", space, kind) + ";")
            low = expected[place : place + 1].view(dtype)[:1]
            low[:] = REDUCTIONS[name].reduce(np.r_[low, words.astype(dtype)], dtype=dtype)
    lines += [dialect.barrier, f"if (t < {count}) b1[{count} + t] = s0[t];"]
    np.testing.assert_array_equal(run(target, lines, words, initial), expected)


def test_metals_votes_rank_the_lanes_of_each_warp(words):
    spell = ExpressionPrinter(Metal.dialect).spell
    lines = [
        f"u32 odd = {spell('ballot', BOOL, '(x & 1) != 0')};",
        f"u32 rank = {spell('popcount', U32, 'odd & ((1u << t % 32) - 1)')};",
        Metal.dialect.operations["warp barrier"] + ";",
        f"b1[t] = {spell('shuffle from', U32, 'rank', '31 - t % 32')};",
    ]
    odd = (words & 1).reshape(-1, 32)
    found = run(Metal(simulate=True), lines, words, np.zeros_like(words))
    np.testing.assert_array_equal(found.reshape(-1, 32), (odd.cumsum(axis=1) - odd)[:, ::-1])
