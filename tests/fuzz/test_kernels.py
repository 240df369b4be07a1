"""Random kernels three ways: as plain Python, on the oracle, and on each other interpreter."""

import numpy as np
import pytest

import gpudsl as gd
from gpudsl.testing.conformance.subject import Subject
from tests.fuzz.harness import seeds, short_and_long
from tests.fuzz.kernels import TABLE, kernel_of, source_of

# How many kernels run by default, and how many share one build.
PLANS = {"cpu": (100, 1), "llvm": (60, 1), "jax": (10, 1)}
ON_GPUS = (10, 10)


def arguments_of(seed):
    rng = np.random.default_rng(seed)
    size = rng.choice([1, 7, 37, 70])
    a, b, x = rng.integers(-7, 60, (3, size))
    return a, b[0] if seed % 4 == 0 else b, np.float32(x % 15 - 7), rng.integers(-9, 9, TABLE)


def in_python(kernel, a, b, x, t):
    """The results, or the kind and the line of the first failure."""
    rows = zip(*(each.tolist() for each in np.broadcast_arrays(a, b, x)), strict=True)
    try:
        return list(zip(*(kernel(*row, t.tolist()) for row in rows), strict=True))
    except (AssertionError, IndexError) as error:
        trace = error.__traceback__
        while trace.tb_next:
            trace = trace.tb_next
        kind = gd.KernelFailed if isinstance(error, AssertionError) else gd.InvalidArgument
        return kind, f"{kernel.__code__.co_filename}:{trace.tb_lineno}"


@short_and_long
def test_random_kernels_agree_with_plain_python(interpreter, request):
    count, batch = PLANS.get(interpreter, ON_GPUS)
    subject, waiting = Subject(interpreter), []

    def flush():
        given = [arguments_of(seed) for seed, _, _ in waiting]
        results = subject(
            lambda given: [gd.map(each[1], *xs) for each, xs in zip(waiting, given, strict=True)],
            given,
        )
        for (seed, _, expected), got in zip(waiting, results, strict=True):
            np.testing.assert_array_equal(got, expected, f"seed {seed}\n{source(seed)}")
        waiting.clear()

    def risk(seed):
        return 0.15 * (seed % 8 == 7)

    def source(seed):
        return source_of(seed, risk(seed))

    for seed in seeds(request, count):
        kernel = kernel_of(seed, risk(seed))
        expected = in_python(kernel, *arguments_of(seed))
        if isinstance(expected, tuple):
            with pytest.raises(expected[0]) as caught:
                subject(lambda *xs, f=kernel: gd.map(f, *xs), *arguments_of(seed))
            assert caught.value.where == expected[1], f"seed {seed}\n{source(seed)}"
        else:
            waiting.append((seed, kernel, expected))
        if len(waiting) == batch:
            flush()
    flush()
