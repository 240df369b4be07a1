"""`explain`: how a function would run, without running it."""

from collections.abc import Callable
from typing import Any

from gpudsl.base.errors import GPUError, KernelFailed
from gpudsl.base.location import caller
from gpudsl.effects.jit import Jitted
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.effects.runloop import as_failure
from gpudsl.graph.compatibility import with_single_result_calls
from gpudsl.reports.plan import Plan
from gpudsl.runtime.borrowing import read_array
from gpudsl.runtime.connection import Blame, guarded
from gpudsl.runtime.interpreter import Interpreter
from gpudsl.runtime.registry import lookup
from gpudsl.runtime.session import Target, session_for
from gpudsl.tracing.trace import trace


def explain(
    f: Callable[..., Any], *args: Any, on: Target | None = None, arch: str | None = None
) -> GPUResult[Plan]:
    """How `f(*args)` would run, without running it. A `Spec` can stand for any array.

    With `arch`, the plan is for that architecture, and a single interpreter needs no device.
    """
    target = f._on if on is None and isinstance(f, Jitted) else on
    try:
        work = trace(f, args, read_array)[0].frozen
    except GPUError as error:
        return GPUFailed(error._detached(caller()))

    def describe(interpreter: Interpreter) -> Plan:
        what = f"planning for {interpreter.name}"
        graph = (
            work.graph if interpreter.multi_result_calls else with_single_result_calls(work.graph)
        )
        with Blame(work, or_output=False):
            plan = guarded(KernelFailed, what, interpreter.explain, graph, arch)
        return plan._with_lines(work.graph, work.lines)

    try:
        if isinstance(target, str | Interpreter):
            return GPUSuccess(describe(lookup(target) if isinstance(target, str) else target))
        return GPUSuccess(
            session_for(target)._with_fallback(lambda interpreter, _: describe(interpreter))
        )
    except GPUError as error:
        return GPUFailed(as_failure(error, caller()))
