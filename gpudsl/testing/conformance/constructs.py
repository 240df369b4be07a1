"""Functions that between them use each construct that a kernel allows. None raises."""

import math
from math import sqrt
from typing import NamedTuple

import numpy as np

import gpudsl as gd


class Window(NamedTuple):
    low: int
    high: int


PRIMES, WINDOW, VERBOSE = (2, 3, 5, 7), Window(-2, 4), False
SQUARES = np.arange(12).reshape(3, 4) ** 2


def operators(a, b):
    c = b or 5
    powers = a**2, a**3, a ** abs(b), 2 ** abs(a), pow(b, 4)
    bits = a & b, a | b, a ^ b, ~a, a << abs(b), a >> abs(b)
    return a + b, a - b, -a * +b, a // c, a % c, a // 4, a % 8, divmod(a, c), powers, bits


def comparisons(a, b):
    chains = -2 < a <= b < 5, a == b != 3, a >= b > 0
    fractions = a < 2.5, a <= -2.5, a > 1.5, a >= -1.5, a == 2.0, a != 2.5, a < math.inf
    return chains, fractions, a in PRIMES, a not in [b, 1], (a, b) == (b, a), a < 2**70


def connectives(a, b):
    truths = not a, not (a and b), bool(a), (a > 0) + (b > 0), (a > 0) ^ (b > 0), -(a > b)
    return a and b, a or b, (a and b) or 9, a > 0 and b, truths, all((a, b)), any((a, b))


def short_circuits(a, b):
    inside = 0 <= a < 3 and -4 <= b < 4 and SQUARES[a, b] > 10
    return int(inside), SQUARES[a, 0] if -3 <= a < 3 else -1, 0 <= a < 3 < SQUARES[a, 3]


def branches(a, b):
    if a < WINDOW.low:
        kind = 0
    elif a > WINDOW.high:
        if b < 0:
            return 99, a
        kind = a // 3
    else:
        pass
        kind = 2
    if VERBOSE:
        print(kind)
    return kind, (twice := 2 * b) + twice


def collatz(a, b):
    n, steps = abs(a * b) + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def jumps(a, b):
    total = 0
    while a < 9:
        a += 1
        if a % 3 == 0:
            continue
        for j in range(a):
            if j == b:
                break
            if j & 1:
                continue
            total += j
        else:
            total -= 100
            if a == 7:
                break
    else:
        total *= 2
    return total, a


def endless(a, b):
    while True:
        last = a
        a += 3
        if a > b:
            break
    return last


def ranges(a, b):
    up = down = free = 0
    i = -50
    for i in range(a, b, 3):
        up = up * 2 + i
    for j in range(a, b, -1):
        down += j
    for k in range(a, -a, b or 1):
        free = free * 3 + k
        k += 100  # The next iteration does not see this.
    for known in range(7, 0, -2):
        if known == a:
            break
    return up, down, free, i, known


def range_ends(a, b):
    count = last = 0
    for last in range(2**63 - 20, 2**63 - 1, 7):
        count += last & 1
    for last in range(2**63 - 20 + a, 2**63 - 1, 2**62):
        count += last & 3
    for last in range(-(2**63) + 20 + a, -(2**63), -abs(b) - 1):
        count += last & 7
    for last in range(-(2**63) + 9 + a, 2**63 - 1, 2**62 + b):
        count += last & 15
    return count, last


def rotations(a, b):
    c, previous = 1, 0
    for _ in range(abs(b)):
        previous = a
        a, b, c = b, c, a + c
    return a, b, c, previous


def tuples(a, b):
    pair = a, (b, a + b)
    first, (second, third) = pair
    total = 0
    for weight, shift in ((2, a), (3, b), (5, 1)):
        if shift == 0:
            continue
        if shift == 4:
            break
        total += weight * shift
    else:
        total += 1000
    state = (0, (a, b))
    while state[0] < a:
        state = (state[0] + 1, state[1][::-1])
    joined = (*PRIMES[1:], first) + pair[-1]
    return total, state, second * third, PRIMES[a % 4], joined[b % 6], len(joined), sum(joined)


@gd.kernel
def swap(items: list[int], i: int, j: int) -> None:
    items[i], items[j] = items[j], items[i]


def lists(a, b):
    items = [a, b, 3, a * b, -b]
    same = items
    for end in range(len(items) - 1, 0, -1):
        for i in range(end):
            if same[i] > same[i + 1]:
                swap(items, i, i + 1)
    counts = [0, 1] * 10
    for each in items:
        counts[each % 20] += 2
    counts[a] -= 7
    return tuple(items), counts[-1], counts[b], max(counts), min(a, b, 2)


def fresh_lists(a, b):
    total = 0
    for i in range(abs(a)):
        row = [i] * 3
        row[b % 3] += total
        total += row[0] + row[2]
    return total


@gd.kernel
def affine(x, /, scale=2, *, shift=PRIMES[-1], limit=None):
    y = x * scale + shift
    return y if limit is None else min(y, limit)


@gd.kernel
def twice(f, *xs):
    return f(f(*xs))


def calls(a, b):
    return affine(a), affine(a, b), affine(b, shift=a, limit=4), twice(affine, a)


@gd.kernel
def gcd(a: int, b: int) -> int:
    return abs(a) if b == 0 else gcd(b, a % b)


@gd.kernel
def is_even(n):
    return n == 0 or is_odd(n - 1)


@gd.kernel
def is_odd(n):
    if n == 0:
        return False
    return is_even(n - 1)


def tail_calls(a, b):
    return gcd(a * 6, b * 4), is_even(300 + a)


def tables(a, b):
    total = 0
    for i in range(SQUARES.shape[0]):
        for j in range(SQUARES.shape[-1]):
            total += SQUARES[i, j] * (i == a or j == b)
    assert total >= 0, "squares are not negative"
    return total, SQUARES[a % 6 - 3, -1], len(SQUARES), SQUARES.size, SQUARES.ndim


OF_INTS = [
    *(operators, comparisons, connectives, short_circuits, branches, collatz, jumps, endless),
    *(ranges, range_ends, rotations, tuples, lists, fresh_lists, calls, tail_calls, tables),
]


@gd.kernel
def escape_time(cr: float, ci: float, limit: int = 5) -> int:
    zr = zi = 0.0
    for n in range(limit):
        if zr * zr + zi * zi > 4.0:
            return n
        zr, zi = zr * zr - zi * zi + cr, 2.0 * zr * zi + ci
    return limit


def float_operators(x, y):
    z = y or 0.5
    total: float = 0
    for i in range(4):
        total += i / 4 + x * i
    return x + y, x - y, x * y, x / z, x // z, x % z, x**2, x**-2 if x else 0, abs(x), total


def roundings(x, y):
    wholes = math.floor(x), math.ceil(x), math.trunc(x), round(x), int(y), round(int(y))
    return wholes, float(int(x)), round(x * 1.37, 1), math.modf(x), math.fmod(x, y or 1)


def widening(x, y):
    total = 0
    parts = [0] * 3
    for i in range(3):
        parts[i] = x * i
        total = total + parts[i]
    y = int(y)
    return total, y & 1, 1 if x > 0 else 0.5, min(x, y), max(x, 1)


def powers(x, y):
    size = abs(x) + 0.5
    logs = math.log(size), math.log(size, 3), math.log2(size), math.log10(size), math.log1p(size)
    roots = sqrt(size), math.cbrt(x), math.hypot(x, y, 1), math.dist((x, y), (1, 2))
    return logs, roots, math.exp(x), math.expm1(x), math.exp2(x), size**y, math.pow(size, y)


def angles(x, y):
    unit = x / 4
    circular = math.sin(x), math.cos(x), math.tan(x), math.asin(unit), math.acos(unit)
    inverse = math.atan(x), math.atan2(x, y), math.degrees(x), math.radians(y) * math.pi
    return circular, inverse, math.erf(x), math.erfc(x)


def classes(x, y):
    odd = math.nan if x > 1 else float("inf") if x < -1 else x
    tests = math.isnan(odd), math.isinf(odd), math.isfinite(odd), not odd < y, odd != odd
    near = math.isclose(x, y), math.isclose(x, y, rel_tol=0.3), math.isclose(odd, y, abs_tol=1)
    signs = math.copysign(x, y), math.fabs(y), math.prod((x, y, 2))
    curves = math.sinh(x), math.cosh(x), math.tanh(x), math.asinh(x), math.atanh(x / 4)
    return tests, near, signs, curves, math.acosh(1 + y * y), min(odd, y), max(y, odd)


OF_FLOATS = [escape_time, float_operators, roundings, widening, powers, angles, classes]
