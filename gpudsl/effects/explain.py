"""`explain`: how a function would run, without running it."""

from collections.abc import Callable
from typing import Any

from gpudsl.base.errors import GPUError
from gpudsl.base.location import caller
from gpudsl.effects.jit import Jitted
from gpudsl.effects.outcomes import as_failure
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.reports.plan import Plan
from gpudsl.runtime.borrowing import read_in_place
from gpudsl.runtime.connection import plan_of
from gpudsl.runtime.interpreter import Interpreter
from gpudsl.runtime.registry import lookup
from gpudsl.runtime.session import Target, session_for
from gpudsl.tensor.tensor import Tensor
from gpudsl.tracing.arguments import source_of
from gpudsl.tracing.trace import trace


def explain(
    f: Callable[..., Any], *args: Any, on: Target | None = None, arch: str | None = None
) -> GPUResult[Plan]:
    """How `f(*args)` would run, without running it. A `Spec` can stand for any array.

    With `arch`, the plan is for that architecture, and a single interpreter needs no device.
    Given resident tensors, it is that of `jit(f).program(*args)`, which may update them in place.
    """
    target = f._on if on is None and isinstance(f, Jitted) else on
    try:
        traced, arguments = trace(f, args, read_in_place)
    except GPUError as error:
        return GPUFailed(error._detached(caller()))
    work = traced.bind([source_of(x) if isinstance(x, Tensor) else x for x in arguments.values])
    try:
        if isinstance(target, str | Interpreter):
            return GPUSuccess(plan_of(work, lookup(target), arch))
        session = session_for(target)
        return GPUSuccess(session._with_fallback(lambda choice, _: plan_of(work, choice, arch)))
    except GPUError as error:
        return GPUFailed(as_failure(error, caller()))
