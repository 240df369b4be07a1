"""`run_async`: runs a program on a thread of its own, for asyncio."""

import contextlib
import weakref
from collections.abc import Coroutine
from typing import Any, TypeVar

from gpudsl.base.cancellation import CancelScope
from gpudsl.base.errors import GPUError
from gpudsl.base.location import caller
from gpudsl.base.threads import Worker
from gpudsl.effects.machine import execute
from gpudsl.effects.outcomes import Outcome, as_result
from gpudsl.effects.program import GPU, On, fail, not_a_program, snapshot
from gpudsl.effects.results import GPUFailed, GPUResult
from gpudsl.runtime.session import Target

A = TypeVar("A")


def run_async(program: GPU[A], on: Target | None = None) -> Coroutine[Any, Any, GPUResult[A]]:
    """`await run_async(program)` is `run(program)`, with the event loop left free.

    Cancelling the task cancels the program, and `CancelledError` is raised once its cleanups have
    run. Callbacks run on another thread, with a copy of the task's context variables.
    """
    if not isinstance(program, GPU):
        program = fail(not_a_program("what run_async was given", program))
    return _run(On(program, snapshot(on), caller()))  # A task has no frame of its creator.


async def _run(program: On) -> GPUResult[Any]:
    import asyncio  # It is slow to import, and whoever awaits this has done so.

    loop, scope, ended = asyncio.get_running_loop(), CancelScope(), asyncio.Event()
    outcomes: list[Outcome] = []

    def work() -> None:
        outcomes.append(execute(program, scope=scope))

    def announce() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ended.set)

    worker = Worker("task", work)
    worker.on_exit.callback(announce)
    try:
        worker.start()
    except GPUError as error:
        return GPUFailed(error._relocated(program.where))
    # It also runs if the coroutine is closed, or is still waiting when Python exits.
    stop = weakref.finalize(worker, _stop, weakref.ref(worker), scope)
    try:
        await ended.wait()
    except asyncio.CancelledError:
        scope.cancel()
        while not ended.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await ended.wait()
        raise
    finally:
        stop()
    return as_result(*outcomes.pop())


def _stop(reference: weakref.ref[Worker], scope: CancelScope) -> None:
    scope.cancel()
    if worker := reference():
        worker.finish()
