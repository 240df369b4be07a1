"""Compiles LLVM IR to object code, and loads that into this process."""

import ctypes
import ctypes.util
import importlib.util
import itertools
import weakref
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, TypeVar

from gpudsl.base import signals
from gpudsl.base.capsules import name_of, pointer_in
from gpudsl.base.errors import InvalidArgument
from gpudsl.compiler.schedule.cpu import lapack
from gpudsl.interpreters.llvm.machine import LLVM_LOCK, Machine, binding, host
from gpudsl.interpreters.llvm.printer import WANTS_PEEPHOLES

A = TypeVar("A")

_library_numbers = itertools.count()

# A linker keeps about 10 KB for each library that it has ever loaded, until it is itself dropped.
_LIBRARIES_PER_LINKER = 32

# Each library's resource tracker and linker. Those of dropped libraries go at the next load, so
# that no finaliser calls LLVM.
_loaded: dict[weakref.ref["Library"], tuple[Any, Any]] = {}
_dropped: list[weakref.ref["Library"]] = []


def version() -> str:
    """The version of LLVM."""
    return ".".join(map(str, binding().llvm_version_info))


def immortal(value: A) -> A:
    """Leaks a reference to `value`, for native threads that outlive Python's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _with_llvm(action: Callable[[], A]) -> A:
    """Calls `action` uninterrupted: llvmlite frees objects twice if a signal handler raises."""

    def locked() -> A:
        with LLVM_LOCK:
            return action()

    return signals.off_main_thread(locked)


@cache
def _target_machine(machine: Machine, level: int = 2) -> Any:
    llvm = binding()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(
        machine.cpu, machine.features, opt=level, reloc="pic", codemodel="small"
    )


@lru_cache(maxsize=1)
def _linker(_generation: int) -> Any:
    """The current linker. An earlier one lives only as long as one of its libraries does."""
    create = binding().create_lljit_compiler
    return create(_target_machine(host()), use_jit_link=True, suppress_errors=True)


def object_code(text: str, machine: Machine, *, tier0: bool = False) -> bytes:
    """The object file for a module. `tier0` compiles it quickly, to slower code."""
    llvm = binding()

    def compile_text() -> bytes:
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            target = _target_machine(machine, 0) if tier0 else _target_machine(machine)
            module.data_layout = str(target.target_data)
            module.verify()
            if text.startswith(WANTS_PEEPHOLES) and not tier0:
                _combine_instructions(module, target)
            return bytes(target.emit_object(module))

    return _with_llvm(compile_text)


def _combine_instructions(module: Any, target: Any) -> None:
    llvm = binding()
    with (
        llvm.create_pipeline_tuning_options() as options,
        llvm.create_pass_builder(target, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_instruction_combine_pass()
        passes.run(module, builder)


@cache
def has_lapack() -> bool:
    """Whether the `lapack` extra is installed. It is imported only when a plan needs it."""
    return importlib.util.find_spec("scipy") is not None


@cache
def address_of(library: str | None, symbol: str) -> int:
    """The address of a C function. Its library stays loaded."""
    if library == lapack.LIBRARY:
        capsule = importlib.import_module(library).__pyx_capi__[symbol]
        return pointer_in(capsule, name_of(capsule))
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

    def __init__(self, code: bytes, symbols: Iterable[str]) -> None:
        builder = binding().JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in (symbols := list(symbols)):
            builder.export_symbol(symbol)

        def link() -> dict[str, int]:
            while _dropped:
                _loaded.pop(_dropped.pop(), None)
            number = next(_library_numbers)
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            tracker = builder.link(linker, f"gpudsl{number}")
            _loaded[weakref.ref(self, _dropped.append)] = tracker, linker
            return {symbol: int(tracker[symbol]) for symbol in symbols}

        self._addresses = _with_llvm(link)

    def __getitem__(self, symbol: str) -> int:
        return self._addresses[symbol]
