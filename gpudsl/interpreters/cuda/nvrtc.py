"""Compiles CUDA C++ to a cubin by calling NVRTC directly.

cupy can compile too, but it appends `-ftz=true` to the caller's options, which flushes subnormals.
"""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gpudsl.base.errors import KernelFailed, Other, OutOfMemory

EXACT = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")

# Values of nvrtcResult.
OUT_OF_MEMORY, COMPILATION = 1, 6


def architectures(nvrtc: Any) -> list[str]:
    """The architectures that NVRTC supports. `nvrtc` is the module `cuda.bindings.nvrtc`."""
    (numbers,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    return [f"sm_{number}" for number in numbers]


def compile_cubin(
    nvrtc: Any, source: str, arch: str, *, debug: bool, extra: Sequence[str] = ()
) -> tuple[bytes, str]:
    """The machine code for `arch`, and the compiler's log."""
    options = [f"--gpu-architecture={arch}", *EXACT, *extra]
    if debug:
        options.append("--generate-line-info")
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    try:
        with _keeping_locale():
            result = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        raw = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw.rstrip(b"\0").decode(errors="replace")
        if result[0] == COMPILATION:
            raise KernelFailed(f"a CUDA kernel does not compile for {arch}:\n{log}")
        _checked(result, log)
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@contextmanager
def _keeping_locale() -> Iterator[None]:
    """NVRTC 12.0 to 12.4 leave the thread in the C locale, where `open` reads only ASCII."""
    if sys.platform != "linux":
        yield
        return
    use_locale = ctypes.CDLL(None).uselocale
    use_locale.argtypes, use_locale.restype = [ctypes.c_void_p], ctypes.c_void_p
    before = use_locale(None)
    try:
        yield
    finally:
        use_locale(before)


def _fetch(program: Any, measure: Any, fill: Any) -> bytes:
    (size,) = _checked(measure(program))
    into = bytearray(size)
    _checked(fill(program, into))
    return bytes(into)


def _checked(result: tuple[Any, ...], log: str = "") -> tuple[Any, ...]:
    """The values that follow the status in what an NVRTC call returns."""
    if code := int(result[0]):
        message = f"NVRTC failed with error {code}. {log}".strip()
        raise OutOfMemory(message) if code == OUT_OF_MEMORY else Other(message, code)
    return result[1:]
