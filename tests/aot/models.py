"""Functions to save. `everything` has each primitive and each statement of a scalar program."""

import math
from typing import NamedTuple

import numpy as np

import gpudsl as gd

WEIGHTS = np.float32([[1, -2, 0.5], [0, 3, 1], [2, 2, -1]])


class Scores(NamedTuple):
    best: object
    chances: object


@gd.kernel
def wander(n: int) -> int:
    seen = [0, 0, 0]
    while n > 1:
        assert n < 10**6, "too far"
        seen[n % 3] += 1
        n = n // 2 if n % 2 == 0 else 3 * n + 1
    return seen[0] + twice(seen[1])


@gd.kernel
def twice(n: int) -> int:
    return 2 * n


def everything(x, more, scale, mode):
    chances = gd.nn.softmax(x @ WEIGHTS * scale)
    picked = gd.concat([x.T[::-1], gd.sort(x, axis=0).T], axis=1)[more["at"]]
    summed = gd.sliding_window_view(picked.cumsum(axis=1), 2, axis=1).max(axis=-1)
    looped = gd.fori_loop(0, 3, lambda _, y: y.at[more["at"]].add(1.5), x)
    chosen = gd.cond(x[0, 0] > 0, gd.negative, gd.abs, looped)
    steps = gd.generate(4, lambda i: wander(i + len(x)) + math.floor(x[i, 0]))
    return Scores(chances.argmax(axis=1), chances), [summed, chosen, steps], mode


def arguments():
    x = np.arange(12, dtype=np.float32).reshape(4, 3) % 5 - 1
    return x, {"at": np.int32([2, -3])}, 0.5, "fast"


def layers(x, w):
    y = gd.nn.layer_norm(gd.nn.gelu(x @ w))
    return gd.nn.attention(y, y, y).astype(gd.float16), gd.argsort(y.sum(axis=1))


LAYERS = gd.Spec((40, 24), gd.float32), gd.Spec((24, 32), gd.float32)


WIDTH, SLOTS = 64, 1024  # So that the table is mapped, and a cache is updated in place.
TABLE = np.random.default_rng(0).standard_normal((512, WIDTH), np.float32) / 8
MIXER = (np.arange(WIDTH * WIDTH).reshape(WIDTH, WIDTH) % 7 - 3).astype(np.int8)
BATCH, TOKENS = gd.Dim("batch", [1, 2]), gd.Dim("tokens", [1, 2, 3, 6])
CACHE = {"keys": gd.Spec((BATCH, SLOTS, WIDTH), gd.float32)}


def decode(ids, cache, at):
    """A language model in small. It uses its table both gathered and transposed."""
    x = gd.asarray(TABLE)[ids] @ gd.asarray(MIXER).astype(gd.float32)
    keys = gd.dynamic_update_slice(cache["keys"], x, at, axis=1)
    return keys[:, :8].sum(axis=1) @ TABLE.T, {"keys": keys}


def prefill(ids, cache):
    return decode(ids, cache, 0)


ENTRIES = (
    gd.Entry(prefill, gd.Spec((BATCH, TOKENS), gd.int32), CACHE),
    gd.Entry(decode, gd.Spec((BATCH, 1), gd.int32), CACHE, np.int32(0)),
)


def prompt(batch, tokens):
    """Arguments for `prefill`."""
    ids = np.arange(batch * tokens, dtype=np.int32).reshape(batch, tokens) * 5 + 1
    return ids, {"keys": np.zeros((batch, SLOTS, WIDTH), np.float32)}


def weighted(x, scale):
    return (x @ WEIGHTS * scale).sum(axis=0)
