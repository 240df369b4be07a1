"""The warning for an accumulator that starts from a Python int and takes a narrow dtype."""

import linecache
import math
import operator

import numpy as np
import pytest

import gpudsl as gd


def augmented(t):
    total = 0
    for i in range(len(t)):
        for _ in range(2):
            if i:
                total += t[i]  # Warns.
    return total


def assigned(t):
    count, product = 0, 1
    while count < len(t):
        count, product = count + 1, product * t[count]  # Warns.
    return product


def in_a_list(t):
    bins = [0] * 2
    for i in range(len(t)):
        bins[i % 2] += t[i]  # Warns.
    return bins[0]


def unrolled(t):
    total = 0
    for i in (0, 1, 2):
        total = t[i] + total  # Warns.
    return total


def summed(t):
    return sum((t[0], t[1], t[2]))  # Warns.


def multiplied(t):
    return math.prod([t[0], t[1]], start=2)  # Warns.


def carried(x):
    return gd.fori_loop(0, 3, lambda i, s: s + x[i], 0)  # Warns.


def carried_through_a_branch(x):
    def body(s):
        return s[0] + 1, gd.cond(s[0] > 0, lambda: s[1].astype(x.dtype) + x[s[0]], lambda: x[0])

    return gd.while_loop(lambda s: s[0] < 3, body, (0, 0))  # Warns.


def reduced(x):
    return gd.reduce(operator.add, 0, x)  # Warns.


def intended(t):
    wide, meant, best, last = gd.int64(0), gd.uint8(0), 0, 0
    named: gd.uint8 = 0
    bins: list[gd.uint8] = [0] * 2
    for x in t:
        wide, meant, best, last = wide + x, meant + x, max(best, x), x + 1
        named += x
        bins[0] += x
        bins[1] = bins[1] + x
    return wide, meant, best, last, named, bins[0], sum((t[0], t[1]), gd.uint8(0))


def mapped(kernel):
    return lambda x: gd.map(kernel, x)


KERNELS = [mapped(f) for f in (augmented, assigned, in_a_list, unrolled, summed, multiplied)]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16"])
@pytest.mark.parametrize("build", [*KERNELS, carried, carried_through_a_branch, reduced])
def test_a_narrow_accumulator_warns_on_its_line(build, dtype):
    x = gd.asarray(np.ones(3, dtype))
    for _ in range(2):  # The second translation is cached.
        with pytest.warns(RuntimeWarning, match=f"Python int and takes the type {dtype}") as found:
            build(x)
        (warning,) = found
        assert "# Warns." in linecache.getline(warning.filename, warning.lineno)


def test_no_other_accumulator_warns(recwarn):
    x = gd.asarray(np.uint8([200, 100, 50]))
    for build in (*KERNELS, carried, reduced):
        build(x.astype(gd.int32))
    gd.fori_loop(0, 3, lambda i, s: gd.maximum(s, x[i]), 0)
    gd.reduce(max, 0, x)
    sums = gd.map(intended, x)[0], gd.fori_loop(0, 3, lambda i, s: s + x[i], gd.int64(0))
    assert gd.run(gd.download(sums), "cpu").unwrap() == (350, 350)
    assert not recwarn
