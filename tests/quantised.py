"""Linear layers with quantised weights, in the usual packings."""

import numpy as np

import gpudsl as gd
from gpudsl.testing.conformance.test_reductions import whole_numbers

PACKINGS = ["int8", "interleaved", "halves", "words"]


def linear(packing, axis, x, q, scales, zeros):
    """Each group lies along `axis` of `q`: -1 for (outputs, inputs), and -2 for the transpose."""
    shape = list(q.shape)
    shape[axis] = -1
    if packing == "interleaved":
        q = gd.stack([q & 15, q >> 4], axis).reshape(shape)
    elif packing == "halves":
        q = gd.concat([q & 15, q >> 4], axis)
    elif packing == "words":
        shifts = gd.arange(0, 32, 4, dtype=gd.int32).reshape(8, *[1] * (-1 - axis))
        q = (gd.expand_dims(q, axis=axis) >> shifts & 15).reshape(shape)
    w = (q.astype(x.dtype) - zeros) * scales
    return x @ (w.reshape(w.shape[0], -1).T if axis == -1 else w.reshape(-1, w.shape[-1]))


def linear_specs(packing, axis, rows, outputs, groups, group):
    def grouped(length, dtype):
        return gd.Spec(
            (outputs, groups, length) if axis == -1 else (groups, length, outputs), dtype
        )

    dtype, packed = {"int8": (gd.int8, 1), "words": (gd.int32, 8)}.get(packing, (gd.uint8, 2))
    x = gd.Spec((rows, groups * group), gd.float32)
    return x, grouped(group // packed, dtype), grouped(1, gd.float16), grouped(1, gd.uint8)


def quantised(packing, axis, x, q, scales):
    """`linear`, with one zero point for all the groups."""
    return linear(packing, axis, x, q, scales, 8)


def quantised_specs(packing, axis, rows, outputs, inputs, dtype=gd.float16, group=128):
    x, q, scales, _ = linear_specs(packing, axis, rows, outputs, inputs // group, group)
    return gd.Spec(x.shape, dtype), q, gd.Spec(scales.shape, dtype)


def quantised_arrays(packing, axis, rows, outputs, dtype):
    x, q, scales = quantised_specs(packing, axis, rows, outputs, 7 * 48, dtype, 48)
    limits = np.iinfo(q.dtype)
    codes = np.random.default_rng(0).integers(limits.min, limits.max, q.shape, q.dtype, True)
    return [whole_numbers(x.shape, dtype, 1), codes, whole_numbers(scales.shape, dtype, 2)]
