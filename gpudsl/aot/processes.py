"""Runs a tool: with no shell, no input, and a time limit that ends its children too."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from gpudsl.base.errors import DeviceUnavailable


def python_environment() -> dict[str, str]:
    """The variables with which a child Python imports what this one does, from any folder."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def run_tool(
    command: Sequence[str],
    seconds: float,
    folder: str | None = None,
    variables: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Runs `command` to any exit status. Raises `DeviceUnavailable` if it cannot start or end."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            cwd=folder,
            env={**os.environ, **(variables or {})},
            start_new_session=True,
        )
    except OSError as error:
        raise DeviceUnavailable(f"it does not run: {error}") from None
    with process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
            if isinstance(error, subprocess.TimeoutExpired):
                raise DeviceUnavailable(f"it gave no answer in {seconds:g} seconds") from None
            raise
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def output_of(
    command: Sequence[str],
    seconds: float,
    folder: str | None = None,
    variables: Mapping[str, str] | None = None,
) -> str:
    """The standard output of `command`. Raises `DeviceUnavailable` unless it succeeds."""
    done = run_tool(command, seconds, folder, variables)
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise DeviceUnavailable(last or f"it ended with status {done.returncode}")
    return done.stdout.strip()
