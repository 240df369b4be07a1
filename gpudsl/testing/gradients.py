"""`check_grads`: compares a function's derivatives on a target with finite differences.

A derivative in a narrow type is too coarse to compare with them directly, so there are three links.
The derivative's own graph, run in float64, must match finite differences closely. In its own types,
it must give on the target what it does on the oracle, as `check` judges. And what the target gives
must be near what float64 does.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import F32, F64, DType
from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.effects.outcomes import as_failure
from gpudsl.effects.program import GPU
from gpudsl.effects.results import GPUFailed
from gpudsl.graph.node import Node
from gpudsl.runtime.session import Target, session_for
from gpudsl.tensor.arguments import integer
from gpudsl.tensor.inspection import finfo
from gpudsl.testing.checking import check
from gpudsl.testing.derivatives import Flat, arrays_of, floats_in
from gpudsl.testing.gradient_reports import GradReport, placed
from gpudsl.testing.judging import Difference
from gpudsl.testing.probing import Doubt, Mismatch, Prober, Unchecked, weights
from gpudsl.testing.reports import Report
from gpudsl.testing.widening import Widened, joined
from gpudsl.transforms.ops.markers import CustomVJP

_AGREES = "has derivatives that agree with finite differences"
_INCONCLUSIVE = "has no derivative that was found wrong, but the check is inconclusive"
_WRONG = "has a derivative that differs from finite differences"
_DIVERGES = "diverges from the oracle"
_FAILS = "has no derivative to check, because of a failure"
_DOUBTS: dict[Doubt, str] = {
    "rough": "there is a kink, a jump or the edge of a domain. Check at another point",
    "noisy": "the function changes by little more than its rounding in float64",
    "isolated": "the derivative jumps, and so a convention decides it. Check at another point",
}
_FAR = 0.1  # An error of this share of a tensor's largest element leaves no digit of it.
_CANCELLED = (
    1e-12  # A tensor that is this share of the largest is taken to be zero but for rounding.
)
# The weight of a lone output. It is not 1, so that a rule which ignores its cotangent is caught.
_LONE_WEIGHT = -0.5
_EDGE_RUNS, _EDGE_GAIN = 8, 4  # The perturbed runs that may show that rounding caused an infinity.


def check_grads(
    f: Callable[..., Any], *args: Any, on: Target | None = None, order: int = 1
) -> GradReport:
    """Compares the derivatives of `f(*args)` on a target with finite differences in float64.

    It checks reverse and forward mode, by every float in `args`, and all of their compositions up
    to `order`. Other arguments are passed as they are. Where finite differences are unreliable, as
    at a kink, the report is `inconclusive`. They hold constant what passes through `stop_gradient`.
    If `f` or a derivative fails, the report is not `ok`, and has that failure as `actual`.

    Raises:
        InvalidArgument: If `f` is not a function, `order` is not an integer from 1 up, or there is
            no float in the arguments or in the result.
    """
    if not callable(f):
        raise InvalidArgument(f"check_grads takes a function of tensors, not a {type(f).__name__}")
    if (order := integer("check_grads: order", order)) < 1:
        raise InvalidArgument(f"check_grads: order counts from 1, and is {order}")
    if not (inputs := floats_in(args, _widest_float(on))):
        raise InvalidArgument("check_grads: no argument has a float to differentiate by")
    try:
        flat = Flat.of(f, args, inputs)
    except GPUError as error:
        return _failed(error, on, None)
    if not flat.outputs:
        raise InvalidArgument("check_grads: the result has no float, and so no derivative")
    reports, level = [], [flat]
    for _ in range(order):
        checks = [_OneOrder(each, on) for each in level]
        for report in (report for each in checks for report in each.reports()):
            if not report.ok:
                return report
            reports.append(report)
        level = [derivative for each in checks for derivative in each.derivatives]
    return next(
        (report for report in reports if report.inconclusive), replace(reports[0], mode=None)
    )


def _failed(error: GPUError, on: Target | None, mode: str | None) -> GradReport:
    failure = GPUFailed(as_failure(error, None))
    return GradReport(
        "diverged",
        _name_of(on),
        failure,
        failure,
        where=failure.failure().where,
        mode=mode,
        _headline=_FAILS,
        _note=f"{type(error).__name__}: {failure.failure()}",
    )


def _widest_float(on: Target | None) -> DType:
    """The type for Python floats, which must not make a device with no float64 refuse."""
    with contextlib.suppress(GPUError):
        if F64 not in next(session_for(on)._available())[0].dtypes():
            return F32
    return F64


def _name_of(on: Target | None) -> str:
    return check(GPU.from_value(None), on).target


class _OneOrder:
    """The check of both first derivatives of one function, which may itself be a derivative.

    Attributes:
        derivatives: Those that `reports` has checked, as functions of the same arguments.
    """

    def __init__(self, f: Flat, on: Target | None) -> None:
        self.f, self.on = f, on
        self.derivatives: list[Flat] = []

    def reports(self) -> Iterator[GradReport]:
        """A report for each link of the check, up to the first that is not `ok`."""
        f, random = self.f, np.random.default_rng(0)
        mode = " over ".join(f.modes) or None
        try:
            wide = f.widened()
            size = len(wide.value)
            cotangent = weights(random, (size,)) if size != 1 else np.array([_LONE_WEIGHT])
            cotangent = cotangent * np.isfinite(wide.value)
            mode = " over ".join(("reverse", *f.modes))
            reverse = _Derivative(f.reverse(cotangent), self.on)
            yield reverse.report
            mode = " over ".join(("forward", *f.modes))
            point = arrays_of(list(f.inputs.values()))
            tangent = weights(random, reverse.wide.value.shape) * np.isfinite(joined(point))
            forward = _Derivative(f.forward(tangent), self.on)
            yield forward.report
        except GPUError as error:
            yield _failed(error, self.on, mode)
            return
        if cotangent.any():
            with np.errstate(all="ignore"):
                prober = Prober(wide, point, cotangent, reverse.wide, forward.wide)
                found = prober.search()
            if found:
                yield self._wrong(found, reverse if found.output is None else forward, size)
            elif prober.unchecked:
                yield self._unchecked(prober.unchecked, reverse)
        if np.isnan(wide.value).any() or (size and not cotangent.any()):
            name = _element_at(f.outputs, int(np.argmax(np.isnan(wide.value))))
            yield reverse.in_doubt(f"{placed(*name)} is not finite, and so has no derivative")
        for each in (reverse, forward):
            yield each.against_float64(wide, cotangent)
            self.derivatives.append(each.flat.of_first(len(f.inputs)))

    def _wrong(self, found: Mismatch, derivative: "_Derivative", outputs: int) -> GradReport:
        name, index = self._place(found.leaf, found.element)
        values, note = np.array([found.actual, found.expected, found.allowed]), ""
        if found.output is not None:
            output = placed(*_element_at(self.f.outputs, found.output))
        elif outputs == 1:
            output, values = next(iter(self.f.outputs)), values / _LONE_WEIGHT + 0.0
        else:
            output = f"a sum of {', '.join(self.f.outputs)} with random weights"
        if CustomVJP in self.f.function.body.graph.op_types:
            note = "the function has a custom_vjp: look at its backward first"
        actual, expected, allowed = values.tolist()
        return replace(
            derivative.report,
            verdict="diverged",
            argument=name,
            output=output,
            _headline=_WRONG,
            _result=Difference(name, actual, expected, index, abs(allowed)),
            _note=note,
        )

    def _unchecked(self, unchecked: list[Unchecked], reverse: "_Derivative") -> GradReport:
        doubt, leaf, elements = unchecked[0]
        name, index = self._place(leaf, int(elements[0]))
        count = sum(len(each.elements) for each in unchecked)
        note = (
            f"finite differences show nothing about {count:,} of {len(reverse.wide.value):,} "
            f"elements: {_DOUBTS[doubt]}"
        )
        difference = Difference(name, None, None, index)
        return replace(reverse.in_doubt(note), argument=name, _result=difference)

    def _place(self, leaf: int, element: int) -> tuple[str, tuple[int, ...]]:
        name, x = list(self.f.inputs.items())[leaf]
        return _element_at({name: x}, element)


class _Derivative:
    """One mode's derivative of a function, in float64 and as a target runs it.

    Attributes:
        report: Whether the target agrees with the oracle about it.
    """

    def __init__(self, flat: Flat, on: Target | None) -> None:
        self.flat, self.wide = flat, flat.widened()
        self.report = _with_mode(check(flat.program(), on), " over ".join(flat.modes))

    def in_doubt(self, note: str) -> GradReport:
        """The report that the check is inconclusive, for this reason."""
        return replace(self.report, inconclusive=True, _headline=_INCONCLUSIVE, _note=note)

    def against_float64(self, f: Widened, cotangent: Array) -> GradReport:
        """Whether its own types leave a digit of the derivative of `f`, on the target."""
        arrays = list(self.report.actual.unwrap().values())
        actual, exact = joined(arrays), self.wide.value
        is_reverse = self.flat.modes[0] == "reverse"
        errors = _large_errors(arrays, exact if is_reverse else np.where(cotangent, exact, np.nan))
        if not errors.any():
            return self.report
        at = int(errors.argmax())
        name, index = _element_at(self.flat.outputs, at)
        dtype = self.flat.outputs[name].dtype
        unit = _LONE_WEIGHT if is_reverse and len(cotangent) == 1 else 1
        values = float(actual[at] / unit + 0.0), float(exact[at] / unit + 0.0)
        names = dict(zip(self.flat.outputs, self.flat.inputs, strict=False))
        report = replace(
            self.in_doubt(f"it is right in float64, but rounding in {dtype} leaves no digit of it"),
            argument=names[name] if is_reverse else None,
            output=None if is_reverse else placed(name, index),
            _result=Difference(name, *values, index),
        )
        is_value_finite = np.isfinite(f.narrow_value[cotangent != 0]).all()
        if math.isfinite(actual[at]) or not is_value_finite or self._may_be_finite(at):
            return report
        note = f"it is right in float64, but a step of it leaves the range of {dtype}"
        return replace(report, verdict="diverged", inconclusive=False, _headline=_WRONG, _note=note)

    def _may_be_finite(self, at: int) -> bool:
        try:
            runs = (self.wide.narrow_perturbed(seed, _EDGE_GAIN) for seed in range(_EDGE_RUNS))
            return any(np.isfinite(run[at]) for run in runs)
        except GPUError:
            return True


def _large_errors(arrays: list[Array], exact: Array) -> Array:
    """The errors that leave no digit of their arrays, in a vector like `exact`. Others are 0."""
    errors, parts = [], np.split(exact, np.cumsum([x.size for x in arrays])[:-1])
    overall = abs(exact).max(where=np.isfinite(exact), initial=0)
    for x, part in zip(arrays, parts, strict=True):
        limits = finfo(x.dtype)
        fits = abs(part) < limits.max / 2
        largest = abs(part).max(where=fits, initial=0)
        scale = largest if largest > _CANCELLED * overall else overall
        with np.errstate(all="ignore"):
            error = np.nan_to_num(abs(joined([x]) - part), nan=np.inf, posinf=np.inf)
        errors.append(
            np.where(fits & (error > max(_FAR * scale, limits.smallest_normal)), error, 0)
        )
    return joined(errors)


def _with_mode(report: Report, mode: str) -> GradReport:
    if report.ok and not isinstance(report.actual, GPUFailed):
        outcomes = report.target, report.actual, report.expected
        return GradReport("rounding", *outcomes, mode=mode, _headline=_AGREES)
    fields: dict[str, Any] = vars(report) | {"verdict": "diverged", "_note": ""}
    fields["_headline"] = report._headline or _DIVERGES
    return GradReport(**fields, mode=mode, _against_oracle=report)


def _element_at(nodes: Mapping[str, Node], position: int) -> tuple[str, tuple[int, ...]]:
    """The name and the index for a position in the concatenation of `nodes`."""
    for name, x in nodes.items():
        if position < (size := math.prod(x.shape)):
            return name, tuple(map(int, np.unravel_index(position, x.shape)))
        position -= size
    raise IndexError(position)
