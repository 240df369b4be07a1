"""Loads the native runtime, keeps its thread pools, and calls plans without the GIL."""

import ctypes
import os
import threading
from array import array
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

from gpudsl.base import signals
from gpudsl.base.cancellation import Cancelled, CancelScope
from gpudsl.base.disk_cache import Store
from gpudsl.compiler.schedule.cpu.lanes import SCRATCH_BYTES
from gpudsl.interpreters.llvm import native
from gpudsl.interpreters.llvm.buffers import Block
from gpudsl.interpreters.llvm.machine import Machine, host

# Every worker reads the cancel flag, so it shares no cache line with a slot that a plan writes.
ZERO_SLOT, CANCEL_SLOT, FIRST_FREE_SLOT = 0, 1, 8
# The opcodes. Any other is a kernel's address.
END, JUMP, JUMP_UNLESS, SWAP, SET, JUMP_IF_ZERO, ENQUEUE, FLUSH = range(8)

_SOURCES = "pool.ll", "runtime.ll", "sharing.ll", "wavefront.ll"
_SPINS = 4000  # About 0.1 ms: longer than Python takes between two calls in a loop.
# Spins before a thread steals. With a quarter of them, cores that share no cache passed the same
# blocks back and forth, and some loops took twice as long.
_PATIENCE = 1000
_SLOTS = 32  # Callers that have help at once. With more than that, few cores are left to give.
_POOL_BYTES, _SLOT_BYTES, _THREAD_BYTES = 640, 384, 256  # Of %pool before its slots, and so on.


def runtime_text(machine: Machine) -> str:
    """The runtime's LLVM IR for `machine`."""
    text = "\n".join(files(__package__).joinpath(name).read_text() for name in _SOURCES)
    text = Template(text).substitute(spins=_SPINS, patience=_PATIENCE, slots=_SLOTS)
    # Tells the core that this is a busy wait.
    if machine.is_arm:
        hint, parameter, argument = "llvm.aarch64.isb", "i32", "i32 15"
    else:
        hint = "llvm.x86.sse2.pause" if machine.triple.startswith("x86") else "llvm.donothing"
        parameter = argument = ""
    declaration = f"declare void @{hint}({parameter})"
    relax = f"define internal void @relax() {{\n  call void @{hint}({argument})\n  ret void\n}}"
    return f'target triple = "{machine.triple}"\n{text}\n{declaration}\n{relax}\n'


class _Entries(NamedTuple):
    init_pool: Any
    start_worker: Any
    run_plan: Any


_bundled: list[bytes] = []


def offer(code: bytes) -> None:
    """Supplies the runtime's object code from a bundle. It is used unless one is loaded already."""
    _bundled[:] = [code]


def _object_code() -> bytes:
    store, text = Store.of_user(), runtime_text(host())
    entry = store.name(text, host(), native.version())
    return store.get(entry, lambda: native.object_code(text, host()))


@cache
def _entries() -> _Entries:
    code = _bundled[0] if _bundled else _object_code()
    library = native.immortal(native.Library(code, _Entries._fields))
    pointer = ctypes.c_void_p
    return _Entries(
        ctypes.CFUNCTYPE(None, pointer, ctypes.c_int64)(library["init_pool"]),
        ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.c_int64)(library["start_worker"]),
        ctypes.CFUNCTYPE(None, pointer, pointer, pointer, pointer)(library["run_plan"]),
    )


class _Pools:
    """A pool for each thread count in use. Workers live as long as the process."""

    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)  # A child has none of the workers.

    def reset(self) -> None:
        self._addresses: dict[int, int | None] = {1: None}
        self._lock = threading.Lock()

    def address(self, threads: int) -> int | None:
        if threads not in self._addresses:
            with self._lock:
                if threads not in self._addresses:
                    self._addresses[threads] = self._start(threads)
        return self._addresses[threads]

    def _start(self, threads: int) -> int:
        size = _POOL_BYTES + _SLOTS * (_SLOT_BYTES + threads * _THREAD_BYTES)
        pool = native.immortal(Block(size))
        ctypes.memset(pool.address, 0, size)
        _entries().init_pool(pool.address, threads)
        for home in range(1, threads):
            scratch = Block(SCRATCH_BYTES)
            if _entries().start_worker(pool.address, scratch.address, home):
                break  # The system allows no more threads. Fewer give the same results.
            native.immortal(scratch)
        return pool.address


class _CallerScratch(threading.local):
    def __init__(self) -> None:
        self.scratch = Block(SCRATCH_BYTES)


_pools, _caller = _Pools(), _CallerScratch()


def run_plan(
    bytecode: "array[int]", threads: int, is_long: bool, frame: "array[int]", memory: object
) -> None:
    """Runs an encoded plan. If it `is_long`, an exception from a signal handler cancels it.

    `memory` owns the buffers and the code that the plan points to. It is kept until the plan ends.
    """
    if is_long:
        run_interruptibly(partial(_run_on_this_thread, bytecode, threads, frame, memory), frame)
    else:
        _run_on_this_thread(bytecode, threads, frame, memory)


def run_in_scope(
    scope: CancelScope,
    runner: Callable[["array[int]", object], None],
    frame: "array[int]",
    memory: object,
) -> None:
    """Calls `runner`, which runs plans on `frame`, and stops them if `scope` is cancelled."""
    with scope.calling(partial(frame.__setitem__, CANCEL_SLOT, 1)):
        runner(frame, memory)
    if frame[CANCEL_SLOT]:
        raise Cancelled


def _run_on_this_thread(
    bytecode: "array[int]", threads: int, frame: "array[int]", _memory: object
) -> None:
    # At exit Python clears a daemon thread's `threading.local` data, but not its local variables.
    scratch = _caller.scratch
    addresses = bytecode.buffer_info()[0], frame.buffer_info()[0], scratch.address
    _entries().run_plan(_pools.address(threads), *addresses)


def run_interruptibly(action: Callable[[], None], frame: "array[int]") -> None:
    """Calls `action`, which runs plans on `frame`, and cancels them if a signal handler raises.

    It leaves the main thread free, since Python handles signals only there, outside native code.
    """
    running = threading.Lock()
    owned = [action]  # The worker holds it, since a second interrupt may end the wait for that.
    del action

    def work() -> None:
        with running:
            if not frame[CANCEL_SLOT]:
                owned[0]()
            owned.clear()

    def cancel() -> None:
        frame[CANCEL_SLOT] = 1
        with running:
            pass

    signals.off_main_thread(work, cancel)
