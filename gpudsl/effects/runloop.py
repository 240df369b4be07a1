"""`run`: interprets a program on the calling thread."""

from __future__ import annotations

from typing import Any, TypeVar

from gpudsl.base.errors import GPUError
from gpudsl.base.location import boundary, caller
from gpudsl.effects import program as p
from gpudsl.effects.interrupts import Interrupts
from gpudsl.effects.machine import execute
from gpudsl.effects.outcomes import as_failure, as_result
from gpudsl.effects.program import GPU, not_a_program
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.runtime.deferred import DEFERRED, outside_run
from gpudsl.runtime.observing import OBSERVERS
from gpudsl.runtime.session import Target, session_for

A = TypeVar("A")


def run(program: GPU[A], on: Target | None = None) -> GPUResult[A]:
    """Runs `program` on a target, by default the first available of cuda, metal, llvm and cpu.

    Device, compiler, shape and argument problems come back as `GPUFailed`. Any other exception
    from your own callback or signal handler, and Ctrl-C, is raised once the cleanups have run.
    """
    if not isinstance(program, GPU):
        return GPUFailed(not_a_program("what run was given", program)._detached(caller()))
    if type(program.body if type(program) is p.On else program) is p.Effect and not OBSERVERS.get():
        try:
            if DEFERRED.get():
                return GPUSuccess(outside_run(_run_effect, program, on))
            return GPUSuccess(_run_effect(program, on))
        except GPUError as error:
            return GPUFailed(error._relocated(caller()))
    with Interrupts() as interrupts:
        return as_result(*execute(p.On(program, on, caller()), interrupts=interrupts))


@boundary
def _run_effect(effect: Any, on: Target | None) -> Any:
    """A lone effect, perhaps with a target, has no cleanup that Ctrl-C must wait for.

    No effect gives a lazy tensor, so there is nothing to compute afterwards.
    """
    where = None
    try:
        session = session_for(on)
        if type(effect) is p.On:
            effect, target, where = effect.body, effect.target, effect.where
            session = session if target is on else session_for(target)
        where = effect.where or where
        return effect.action(session)
    except (GPUError, MemoryError) as error:
        raise as_failure(error, where) from None
