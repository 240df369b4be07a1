"""Keys, and the Threefry-2x32 hash that makes random words from them."""

from __future__ import annotations

import math
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from gpudsl.base import dtypes
from gpudsl.base.dtypes import I64, U32, U64
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.graph.graph import Shape
from gpudsl.tensor.arguments import integer, shape_of
from gpudsl.tensor.elementwise import where
from gpudsl.tensor.operands import node_of
from gpudsl.tensor.tensor import AnyTensor, Tensor

Key: TypeAlias = Tensor[np.uint32, *tuple[Any, ...]]
Words: TypeAlias = tuple[AnyTensor, AnyTensor]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def key(seed: object) -> Key:
    """The key for an integer of up to 64 bits, or a key for each element of an integer tensor."""
    return _as_key(_halves(_unsigned("key: the seed", seed)))


def split(key: object, count: SupportsIndex = 2) -> Key:
    """`count` new keys, along a new axis before the last: `first, second = split(key)`."""
    shape = shape_of("split", integer("split: the count", count))
    return _as_key(random_words("split", key, shape))


def fold_in(key: object, data: object) -> Key:
    """A new key for an integer, such as a loop's counter. It equals `split(key, n)[data]`.

    A tensor of integers broadcasts with the leading axes of `key`.
    """
    words, counter = words_of("fold_in", key), _unsigned("fold_in: the data", data)
    node.common_shape("fold_in: keys and data", [words[0].shape, counter.shape])
    return _as_key(_threefry(words, _halves(counter)))


def _threefry(key: Words, counter: Words) -> Words:
    """Threefry-2x32 with 20 rounds."""
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    x, y = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, 6):
        for by in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = (y << by | y >> 32 - by) ^ x
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return x, y


def random_words(name: str, key: object, shape: Shape, start: int = 0) -> Words:
    """64 random bits for each position of `shape`."""
    first, second = (x.reshape(x.shape + (1,) * len(shape)) for x in words_of(name, key))
    node.check_size(shape, I64)
    counter: AnyTensor = Tensor(node.cast(node.reshape(node.iota(math.prod(shape)), shape), U64))
    return _threefry((first, second), _halves(counter + start if start else counter))


def _halves(x: AnyTensor) -> Words:
    """The high and low 32-bit words of a uint64."""
    return (x >> 32).astype(U32), x.astype(U32)


def words_of(name: str, key: object) -> Words:
    """The two 32-bit words of a validated key."""
    x: AnyTensor = Tensor(node_of(key))
    if x.dtype != U32 or x.shape[-1:] != (2,):
        kind = InvalidShape if x.dtype == U32 else InvalidArgument
        raise kind(
            f"{name}: a key is uint32 with a last axis of 2, not {x.dtype}{list(x.shape)}: "
            "make one with gd.random.key(seed)"
        )
    return x[..., 0], x[..., 1]


def _as_key(words: Words) -> Key:
    first, second = words
    return where(np.array([True, False]), first[..., None], second[..., None])


def _unsigned(what: str, value: object) -> AnyTensor:
    """An integer modulo 2**64."""
    if type(value) is int:
        if not -(2**63) <= value < 2**64:
            raise InvalidArgument(f"{what} must fit 64 bits, and has {value.bit_length()}")
        value = np.uint64(value % 2**64)
    x = node_of(value)
    if not dtypes.is_integer(x.dtype):
        raise InvalidArgument(f"{what} must be an integer, not {x.dtype}")
    return Tensor(node.cast(x, U64))
