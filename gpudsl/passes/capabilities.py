"""Refuses a step that needs a capability which a back end lacks."""

from collections.abc import Collection, Iterator
from typing import Literal, TypeAlias

from gpudsl.base.errors import Unsupported
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.factorisations import NO_EIGENSOLVER
from gpudsl.graph.graph import Graph, Step, is_call
from gpudsl.graph.primitives import Run
from gpudsl.passes.complex_numbers import PLANAR

Capability: TypeAlias = Literal["recursion", "extern", "print"]


def refuse_lacking(graph: Graph, backend: str, has: Collection[Capability], *, debug: bool) -> None:
    """Raises `Unsupported` for the first step of `graph` that needs a capability outside `has`."""
    for path, step, _ in graph.nested(calls=True):
        if isinstance(step.op, Run):
            for capability, message, where in _needs(step.op.program, debug):
                if capability not in has:
                    raise Unsupported(f"{backend} {message}", where=where).at_step(*path)


def is_eigensolver(step: Step) -> bool:
    """Whether it is the one call whose body only fails, since a library must compute it."""
    return is_call(step, "geev") or is_call(step, PLANAR + "geev")


def refuse_eigensolver(graph: Graph) -> None:
    """Raises `Unsupported` for the first `eig` of `graph`."""
    for path, step, _ in graph.nested():
        if is_call(step, "eig"):
            raise Unsupported(NO_EIGENSOLVER).at_step(*path)


def _needs(program: s.Program, debug: bool) -> Iterator[tuple[Capability, str, str | None]]:
    elsewhere = "name llvm after it in a list of targets"
    for call in program.recursions:
        name = program.functions[call.function].name
        advice = f"make it a tail call or a loop, or {elsewhere}"
        yield (
            "recursion",
            f"has no stack for the recursive call of {name}: {advice}",
            call.reason.where,
        )
    for statement in program.statements():
        if isinstance(statement, s.Extern):
            symbol = statement.function.symbol
            yield "extern", f"cannot call the C function {symbol}: {elsewhere}", None
        elif isinstance(statement, s.Print) and debug:
            yield "print", f"has no printf for debug_print: turn debug off, or {elsewhere}", None
