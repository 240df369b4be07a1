"""Loops that change a few rows of their carry in each pass, so its size should not matter.

Each takes two tables and gives the new ones. It touches only their first `ROWS` rows.
"""

from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import numpy as np

import gpudsl as gd
from benchmarks.contenders import serve_requests
from benchmarks.loops.cases import Array, as_arrays, integers

ROWS, WIDTH, GROWTH = 1000, 64, 100
_PASSES = 800  # Even, so that swapped buffers end in their places.
Tables: TypeAlias = tuple[Array, ...]


def _loop(body: Callable[..., Any], init: Any) -> Any:
    return gd.fori_loop(1, 1 + _PASSES, body, init)


def nested_loop(a: Array, b: Array) -> Tables:
    return (_loop(lambda i, a: gd.fori_loop(0, 8, lambda j, a: a.at[i + j].add(b[j]), a), a),)


def two_updates(a: Array, b: Array) -> Tables:
    return (_loop(lambda i, a: a.at[i].set(a[i + 1] + b[i]).at[i + 1].set(a[i]), a),)


def under_cond(a: Array, b: Array) -> Tables:
    return (_loop(lambda i, a: gd.cond(b[i].sum() > 0, lambda: a.at[i].add(b[i]), lambda: a), a),)


def swapped_buffers(a: Array, b: Array) -> Tables:
    return _loop(lambda i, s: (s[1].at[i].set(s[0][i - 1] + 1), s[0]), (a, b))


def read_each_other(a: Array, b: Array) -> Tables:
    return _loop(lambda i, s: (s[0].at[i].set(s[1][i - 1]), s[1].at[i].add(s[0][i - 1])), (a, b))


def old_value_read(a: Array, b: Array) -> Tables:
    def body(i: Array, tables: Tables) -> Tables:
        a, b = tables
        new = a.at[i].add(1)
        return new, b.at[i].set(a[i] * new[i])

    return _loop(body, (a, b))


def many_indices(a: Array, b: Array) -> Tables:
    rows = gd.arange(100) + abs(b[:100, 0]).astype(gd.int32)
    return (_loop(lambda i, a: a.at[rows + i].add(b[i]), a),)


PATTERNS = {
    f.__name__: f
    for f in (
        nested_loop,
        two_updates,
        under_cond,
        swapped_buffers,
        read_each_other,
        old_value_read,
        many_indices,
    )
}


def tables(rows: int) -> Tables:
    """Small whole numbers, whose sums are exact. The first `ROWS` rows repeat."""
    shapes = [(ROWS, WIDTH)] * 2
    return tuple(np.tile(x.astype(np.float32), (rows // ROWS, 1)) for x in integers(-3, 4, *shapes))


def expected(name: str, growth: int) -> list[np.ndarray]:
    """The oracle's result for small tables, followed by the rows that larger ones add."""
    small = gd.jit(PATTERNS[name], on="cpu")(*tables(ROWS)).unwrap()
    given = tables(growth * ROWS)
    return [np.concatenate([new, old[ROWS:]]) for new, old in zip(small, given, strict=False)]


def _pattern(name: str, growth: int) -> Callable[[], Any]:
    f, given = gd.jit(PATTERNS[name], on="llvm"), tables(growth * ROWS)
    return lambda: f(*given).unwrap()


def _one_pass(name: str) -> Callable[[], Any]:
    """Reads and writes as many large tables as the pattern gives."""
    f, carry = gd.jit(lambda xs: [x + 1 for x in xs], on="llvm"), _pattern(name, GROWTH)()
    return lambda: f(carry).unwrap()


RUNS = {
    "small": partial(_pattern, growth=1),
    "large": partial(_pattern, growth=GROWTH),
    "one pass": _one_pass,
}


def serve(run: str, pipe: Connection) -> None:
    serve_requests(RUNS[run], pipe, lambda call: as_arrays(call()))
