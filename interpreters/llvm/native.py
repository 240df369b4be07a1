"""Turns LLVM text into machine code in this process."""

import ctypes
import itertools
import os
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

import llvmlite.binding as llvm

from .machine import Machine, host

A = TypeVar("A")

# A target machine serves one compilation at a time, and a child must not inherit one half done.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_library_numbers = itertools.count()


def immortal(value: A) -> A:
    """Keeps `value` through interpreter shutdown, for threads that never end."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@cache
def _target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(
        machine.cpu, machine.features, opt=2, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    return immortal(
        llvm.create_lljit_compiler(_target_machine(host()), use_jit_link=True, suppress_errors=True)
    )


def object_code(text: str, machine: Machine) -> bytes:
    """The object file for a module."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        target = _target_machine(machine)
        module.data_layout = str(target.target_data)
        module.verify()
        return bytes(target.emit_object(module))


def link(code: bytes, symbols: Iterable[str]) -> Any:
    """A library that maps each of `symbols` to its address, and is unloaded when dropped.

    A symbol that the code needs and the process lacks is an error here, and not a crash later.
    """
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    with _lock:
        return builder.link(_linker(), f"gpudsl{next(_library_numbers)}")
