"""Compiles LLVM IR to object code, and loads that into this process."""

import ctypes
import ctypes.util
import itertools
from collections.abc import Iterable
from functools import cache
from typing import Any, TypeVar

from gpudsl.base.errors import InvalidArgument
from gpudsl.interpreters.llvm.machine import LLVM_LOCK, Machine, binding, host

A = TypeVar("A")

_library_numbers = itertools.count()


def version() -> str:
    """The version of LLVM."""
    return ".".join(map(str, binding().llvm_version_info))


def immortal(value: A) -> A:
    """Leaks a reference to `value`, for native threads that outlive Python's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@cache
def _target_machine(machine: Machine, level: int = 2) -> Any:
    llvm = binding()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(
        machine.cpu, machine.features, opt=level, reloc="pic", codemodel="small"
    )


@cache
def _linker() -> Any:
    create = binding().create_lljit_compiler
    return immortal(create(_target_machine(host()), use_jit_link=True, suppress_errors=True))


def object_code(text: str, machine: Machine, *, tier0: bool = False) -> bytes:
    """The object file for a module. `tier0` compiles it quickly, to slower code."""
    llvm = binding()
    with LLVM_LOCK, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        target = _target_machine(machine, 0) if tier0 else _target_machine(machine)
        module.data_layout = str(target.target_data)
        module.verify()
        return bytes(target.emit_object(module))


@cache
def address_of(library: str | None, symbol: str) -> int:
    """The address of a C function. Its library stays loaded."""
    try:
        function = ctypes.CDLL(library or ctypes.util.find_library("m"))[symbol]
    except (OSError, AttributeError) as error:
        where = library or "the C library"
        raise InvalidArgument(f"extern: cannot load {symbol} from {where}: {error}") from None
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Library:
    """Object code, loaded until this is dropped. `library[symbol]` is an address.

    A symbol that the code needs and the process lacks is an error here, and not a crash later.
    """

    _loaded: Any = None

    def __init__(self, code: bytes, symbols: Iterable[str]) -> None:
        builder = binding().JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        with LLVM_LOCK:
            self._loaded = builder.link(_linker(), f"gpudsl{next(_library_numbers)}")

    def __getitem__(self, symbol: str) -> int:
        return int(self._loaded[symbol])

    def __del__(self, _lock: Any = LLVM_LOCK) -> None:
        with _lock:
            self._loaded = None
