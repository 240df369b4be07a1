"""Finds out whether an interpreter works, by running a program on each of its devices."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import gpudsl as gd
from gpudsl.runtime.connection import devices_of
from gpudsl.runtime.registry import lookup


@dataclass(frozen=True)
class DeviceReport:
    """One device. `problem` is None when it gave the right answer."""

    id: int
    name: str
    unified_memory: bool
    problem: str | None


@dataclass(frozen=True)
class InterpreterReport:
    """One interpreter, which works if its default device does.

    Attributes:
        status: `ok`, `unavailable`, or `failed` for one that is present and does not work.
    """

    name: str
    status: str
    problem: str | None
    devices: list[DeviceReport]


def examine(name: str) -> InterpreterReport:
    """Loads the interpreter with this name, and tries it."""
    try:
        found = devices_of(lookup(name))
    except gd.GPUError as error:
        return InterpreterReport(name, "unavailable", error.message, [])
    devices = [
        DeviceReport(device.id, device.name, device.unified_memory, _trial(name, device.id))
        for device in found
    ]
    problem = devices[0].problem
    return InterpreterReport(name, "failed" if problem else "ok", problem, devices)


def _row_sums(x: Any) -> Any:
    return (x * x + 1).sum(axis=1)


def _trial(name: str, device: int) -> str | None:
    # Small whole numbers, so that every order of addition gives exactly the same sums.
    data = (np.arange(8 * 300, dtype=np.float32) % 7).reshape(8, 300)
    expected = (data * data + 1).sum(axis=1)
    sums = gd.upload(data).map(_row_sums).flat_map(gd.download)
    program = gd.open_session(name, device).flat_map(
        lambda session: sums.on(session).ensure(gd.close_session(session))
    )
    match gd.run(program, name):
        case gd.GPUFailed(error):
            return f"{type(error).__name__}: {error.message}"
        case gd.GPUSuccess(found) if not np.array_equal(found, expected):
            return f"a wrong answer: {found.tolist()} in place of {expected.tolist()}"
    return None
