"""Calls functions in a child process, so that a crash or a hang fails only one call."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
_LOG_TAIL_BYTES = 2000
_EXIT_SECONDS = 5  # A process that is stuck in the GPU's driver may not die when it is killed.


class Failed(Exception):
    """A call raised, or its process died. The first line of the message is a summary."""


class TimedOut(Failed):
    """A call did not return in time."""


class Skipped(Exception):
    """A check cannot run on this machine."""


class Worker:
    """A child process that starts on demand and is replaced after each failure.

    A fault in a kernel leaves CUDA unusable in its process, so a failed process is never reused.
    """

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result of `function(*arguments)`. Raises `Failed`, `TimedOut` or `Skipped`."""
        if seconds <= 0:
            raise TimedOut("no time was left")
        process = self._process or self._start()
        try:
            self._pipe.send((function, arguments))
            if self._pipe.poll(seconds):
                result = self._pipe.recv()
            else:
                result = TimedOut(f"no answer in {seconds:.0f} s\n{self._log_tail()}")
        except (EOFError, OSError):
            self.kill()
            result = Failed(f"its process ended with {process.returncode}\n{self._log_tail()}")
        if isinstance(result, Failed):
            self.close()
        if isinstance(result, Failed | Skipped):
            raise result
        return result

    def kill(self) -> None:
        """Ends the process and those that it started. Any thread may call this."""
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)

    def close(self) -> None:
        """Ends the process. The next call starts another."""
        if self._process:
            self.kill()
            self._resources.close()
            self._process = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._resources = contextlib.ExitStack()
        self._log = self._resources.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        self._pipe, child_end = multiprocessing.Pipe()
        self._resources.callback(self._pipe.close)
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        script = f"import {__name__} as workers; workers.serve({child_end.fileno()})"
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-c", script],
                env=os.environ | self._environment | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[child_end.fileno()],
                process_group=0,
            )
        return self._process

    def _log_tail(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return self._log.read().decode(errors="replace")


def serve(descriptor: int) -> None:
    """The child's loop. It ends when the parent closes the pipe."""
    os.set_inheritable(descriptor, False)
    pipe = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            try:
                result = function(*arguments)
            except (Failed, Skipped) as error:
                result = error
            except Exception as error:
                result = Failed(f"{type(error).__name__}: {error}\n{traceback.format_exc(-8)}")
            pipe.send(result)
