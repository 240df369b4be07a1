"""Class labels: their one-hot encoding, and the cross-entropy loss."""

from __future__ import annotations

from typing import Any, SupportsIndex, overload

import numpy as np

from gpudsl.base.dtypes import as_dtype, is_float
from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.graph import node
from gpudsl.nn.operands import F, floats
from gpudsl.tensor.arguments import axis_of, integer, shape_of
from gpudsl.tensor.axes import replace_axis
from gpudsl.tensor.checks import checked_classes
from gpudsl.tensor.elementwise import where
from gpudsl.tensor.manipulation import expand_dims
from gpudsl.tensor.operands import node_of, tensor_of
from gpudsl.tensor.tensor import AnyTensor, Tensor
from gpudsl.transforms import layers
from gpudsl.transforms.autodiff.slopes import times


def _is_class(labels: AnyTensor, count: int, axis: int) -> AnyTensor:
    """Along a new `axis` of length `count`, whether each class is the label."""
    classes = node.reshape(node.iota(count), (count, *(1,) * (labels.ndim - axis)))
    valid: AnyTensor = Tensor(checked_classes(node_of(labels), axis, count))
    return expand_dims(valid, axis) == Tensor(classes)


def one_hot(
    labels: object,
    /,
    num_classes: SupportsIndex,
    *,
    dtype: Any = np.float32,
    axis: SupportsIndex = -1,
) -> AnyTensor:
    """1 at each label and 0 elsewhere, along a new `axis` of length `num_classes`.

    A label that is negative, or is `num_classes` or more, is `InvalidArgument`.
    """
    given = tensor_of(labels)
    (count,) = shape_of("one_hot", integer("one_hot: num_classes", num_classes))
    if is_float(given.dtype):
        raise InvalidArgument(f"one_hot: labels must be integers, not {given.dtype}")
    is_label = _is_class(given, count, axis_of("one_hot", axis, given.ndim + 1))
    return is_label.astype(as_dtype(dtype))


@overload
def cross_entropy(
    logits: Tensor[F, *tuple[Any, ...]],
    labels: object,
    /,
    *,
    axis: SupportsIndex = -1,
    ignore_index: SupportsIndex | None = None,
) -> Tensor[F, *tuple[Any, ...]]: ...
@overload
def cross_entropy(
    logits: object,
    labels: object,
    /,
    *,
    axis: SupportsIndex = -1,
    ignore_index: SupportsIndex | None = None,
) -> AnyTensor: ...
def cross_entropy(
    logits: Any,
    labels: Any,
    /,
    *,
    axis: SupportsIndex = -1,
    ignore_index: SupportsIndex | None = None,
) -> AnyTensor:
    """The loss of each example, `-log_softmax(logits)` at its label. Take `.mean()` for one number.

    Args:
        logits: With the classes along `axis`. The result has their dtype, and their other axes.
        labels: Integers in the shape of the result, of which one out of range is `InvalidArgument`.
            Or probabilities in the shape of `logits`, of which a zero hides a logit of `-inf`.
        axis: That of the classes.
        ignore_index: An integer label that stands for no example, and has a loss of 0.
    """
    (x,), dtype = floats(logits)
    given, axis = tensor_of(labels), axis_of("cross_entropy", axis, x.ndim)
    is_soft, examples = is_float(given.dtype), replace_axis(x.shape, axis)
    if given.shape != (x.shape if is_soft else examples):
        raise InvalidShape(
            f"cross_entropy: logits of shape {x.shape} take integer labels of shape {examples} "
            f"or probabilities of shape {x.shape}, not {given.dtype} of shape {given.shape}"
        )
    if is_soft and ignore_index is not None:
        raise InvalidArgument(f"cross_entropy: ignore_index is for integers, not {given.dtype}")
    losses = -layers.log_softmax(x, (axis,))
    if is_soft:
        terms = times(given.astype(x.dtype), losses)
    elif ignore_index is None:
        terms = where(_is_class(given, x.shape[axis], axis), losses, 0)
    else:
        counts = given != integer("cross_entropy: ignore_index", ignore_index)
        is_label = _is_class(where(counts, given, 0), x.shape[axis], axis)
        terms = where(is_label & expand_dims(counts, axis), losses, 0)
    return terms.sum(axis).astype(dtype)
