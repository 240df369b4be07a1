"""Loads the simulator's runtime and compiled kernels with ctypes, and runs one launch at a time."""

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from gpudsl.base.shutdown import after_exit_handlers
from gpudsl.interpreters.simulator.errors import BuildError

# Loop iterations, summed over the threads of a block, after which a kernel counts as endless.
MOST_STEPS = 1 << 30

_DONE, _PAUSED, _FAULTED, _OUT_OF_MEMORY = range(4)

_lock, _exiting = threading.Lock(), threading.Event()
_unload = ctypes.CDLL(None).dlclose if os.name == "posix" else None


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


def _stop_launches() -> None:
    """Waits for a daemon thread to leave the runtime, whose global state exit will destroy."""
    _exiting.set()
    with _lock:
        pass


def _check_running() -> None:
    if _exiting.is_set() and threading.current_thread() is not threading.main_thread():
        raise SystemExit


after_exit_handlers(_stop_launches)
if os.name == "posix":
    os.register_at_fork(after_in_child=_renew_lock)


class Kind(IntEnum):
    """How a kernel may access an argument's memory."""

    READ_ONLY = 0
    WRITABLE = 1
    SHARED = 2


class Report(NamedTuple):
    """A fault, located by a source line or by a code offset in the library. 0 means unknown."""

    kind: str
    detail: str
    line: int
    offset: int


class Library:
    """A shared library of kernels, which is unloaded when this is garbage-collected."""

    def __init__(self, path: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(str(error)) from None
        assert _unload is not None
        weakref.finalize(self, _unload, ctypes.c_void_p(self._library._handle)).atexit = False

    def address(self, symbol: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(self._library, symbol))

    def table(self, symbol: str, length: int) -> list[int]:
        return list((ctypes.c_uint64 * length).from_address(self.address(symbol)))


class Runtime:
    """The entry points of runtime/runtime.cpp."""

    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self._library.sim_fault_message.restype = ctypes.c_char_p
        self._library.sim_fault_offset.restype = ctypes.c_uint64

    def launch(
        self, entry: int, blocks: int, threads: int, flush: bool, arguments: Sequence[int]
    ) -> Report | None:
        """Runs a kernel. `arguments` has the five fields of each `Argument` in state.h."""
        head = (entry, blocks, threads, flush, MOST_STEPS, len(arguments) // 5)
        launch = struct.pack(f"{len(head) + len(arguments)}Q", *head, *arguments)
        library = self._library
        with _lock:
            _check_running()
            try:
                status = library.sim_start(launch)
                while status == _PAUSED:
                    _check_running()
                    status = library.sim_resume()
            except BaseException:
                library.sim_abandon()
                raise
            if status == _OUT_OF_MEMORY:
                raise MemoryError("the host has too little memory to simulate this launch")
            if status == _DONE:
                return None
            kind, detail = library.sim_fault_message().decode(errors="replace").split("\n")
            return Report(kind, detail, library.sim_fault_line(), library.sim_fault_offset())
