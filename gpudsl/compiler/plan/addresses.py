"""The addresses that a launch computes at run time, as affine functions of its unknown scalars.

`m[k - 1]` and `m.at[k]` are a gather and a scatter at positions that are not known. But both are
affine in `k`, so the distance between the two rows is known.
"""

from gpudsl.base.dtypes import I64
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.fusion.launches import Launch
from gpudsl.graph.primitives import Constant


def uniform_forms(launch: Launch) -> dict[int, Affine]:
    """Each value that is the same at all points of a kernel, as an affine function.

    Its variables are not axes, but the ids of the values that are no such function of others.
    """
    assert isinstance(launch.kernel, k.Kernel)
    forms: dict[int, Affine] = {}
    for value_id, (op, operands, dtype) in enumerate(launch.kernel.values):
        known = [forms[x] for x in operands if x in forms]
        if len(known) < len(operands) or (isinstance(op, k.ADDRESSED) and op.offset.terms):
            continue
        source = launch.scalars[op.number] if isinstance(op, k.Scalar) else op
        form = affine_form(source, known) if dtype == I64 else None
        forms[value_id] = Affine.of(value_id) if form is None else form
    return forms


def affine_form(op: object, operands: list[Affine]) -> Affine | None:
    """The result of an int64 operation on affine operands, if that is affine too."""
    match op, operands:
        case Constant() as constant, _:
            return Affine((), int(constant.value(I64).item()))
        case k.Position(offset), _ if not offset.terms:
            return offset
        case k.Apply(name), _ if name in k.SIGNS:
            return Affine.weighted(zip(operands, k.SIGNS[name], strict=True))
        case k.Apply("multiply"), [a, b] if not (a.terms and b.terms):
            return Affine.weighted([(a, b.constant) if a.terms else (b, a.constant)])
    return None


def relative_to(gather: k.Gather, at: Affine, scatter: k.Scatter, to: Affine) -> Affine | None:
    """The offset that a gather would have, were it at the scatter's position and had its stride.

    `at` and `to` are their positions. None if the distance between them is not known, or if the
    gather may be clamped while the scatter is in range.
    """
    ratio, rest = divmod(gather.stride, scatter.stride)
    terms, shift = Affine.weighted([(to, 1), (at, -ratio)])
    if ratio < 1 or rest or terms:
        return None
    if -(shift // ratio) < 0 or (scatter.length - 1 - shift) // ratio >= gather.length:
        return None
    return Affine(gather.offset.terms, gather.offset.constant - shift * scatter.stride)
