"""A CUDA driver that does nothing, under which the real cupy and cuda-bindings run with no GPU.

`build` compiles it as libcuda.so.1, and again as libcublas. cupy links CUDA's runtime statically,
and that needs private functions of NVIDIA's driver, so `install` makes each function of the runtime
jump to the library. Both need Linux. Only a process that is made for it should call `install`.
"""

import ctypes
import importlib.util
import mmap
import os
import platform
import re
import struct
import subprocess
from pathlib import Path

from gpudsl.interpreters.cuda import graphs

_LIBRARY = "libcuda.so.1"
_HOST_DEFINES = """
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
"""
_JUMPS = {  # The instructions that jump to the address in the eight bytes after them.
    "x86_64": bytes.fromhex("ff2500000000"),  # jmp [rip]
    "aarch64": struct.pack("<II", 0x58000050, 0xD61F0200),  # ldr x16, +8; br x16
}


def _folders(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(each) for each in (spec and spec.submodule_search_locations) or ()]


def _find(package: str, pattern: str) -> Path:
    for path in (path for folder in _folders(package) for path in folder.glob(pattern)):
        return path
    raise FileNotFoundError(f"{package} has no {pattern}: pip install '.[nvrtc]'")


def _symbols(path: Path) -> str:
    return subprocess.run(["nm", path], capture_output=True, text=True, check=True).stdout


def _cupys_runtime() -> tuple[Path, dict[str, int]]:
    """cupy's extension module that holds CUDA's runtime, and the offset of each function in it."""
    path = _find("cupy_backends", "cuda/api/runtime.*.so")
    found = re.findall(r"^(\w+) [tT] (cuda[A-Z]\w*|PyInit_runtime)$", _symbols(path), re.MULTILINE)
    return path, {name: int(offset, 16) for offset, name in found}


def build(folder: Path) -> Path:
    """Compiles the library in `folder`, with the compiler that `CC` names, and gives its path."""
    if platform.system() != "Linux" or platform.machine() not in _JUMPS:
        raise OSError(f"the null driver needs Linux on one of {list(_JUMPS)}")
    header, source = _find("nvidia", "*/include/cuda.h"), Path(__file__).with_name("null_driver.c")
    names = {*re.findall(r"CUDAAPI (cu\w+?)(?:_v\d)?\(", header.read_text()), *_cupys_runtime()[1]}
    blas = re.findall(
        r"U (cublas\w+)@+(\S+)", _symbols(_find("cupy_backends", "cuda/libs/cublas.*.so"))
    )
    names |= {name for name, _ in blas}
    stubs = [f'__attribute__((weak)) int {x}() {{ return note(__func__, ""); }}' for x in names]
    (folder / "stubs.c").write_text("\n".join(["int note(const char*, const char*, ...);", *stubs]))
    (folder / "crt").mkdir()  # The runtime's wheel lacks this header, which its own ones include.
    (folder / "crt/host_defines.h").write_text(_HOST_DEFINES)
    command = [os.environ.get("CC", "cc"), "-fPIC", "-w", "-I.", f"-I{header.parent}"]
    subprocess.run([*command, "-c", str(source), "stubs.c"], cwd=folder, check=True)
    for name in (_LIBRARY, blas[0][1], blas[0][1].replace("cublas", "cublasLt")):
        options = [] if name == _LIBRARY else ["-Wl,--default-symver"]
        linking = [f"-Wl,-soname,{name}", *options, "-o", name, "null_driver.o", "stubs.o", "-ldl"]
        subprocess.run([*command, "-shared", *linking], cwd=folder, check=True)
    return folder / _LIBRARY


def install(path: Path | str) -> None:
    """Makes the library at `path` this process's CUDA. Call it before cupy is imported."""
    library, libc = ctypes.CDLL(str(path)), ctypes.CDLL(None, use_errno=True)
    for blas in Path(path).parent.glob("libcublas*.so.*"):
        ctypes.CDLL(str(blas))
    module, offsets = _cupys_runtime()

    def address(function: object) -> int:
        return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]

    base = address(ctypes.CDLL(str(module)).PyInit_runtime) - offsets.pop("PyInit_runtime")
    first = (base + min(offsets.values())) // mmap.PAGESIZE * mmap.PAGESIZE
    pages = ctypes.c_void_p(first), ctypes.c_size_t(base + max(offsets.values()) + 16 - first)
    if libc.mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(ctypes.get_errno(), "cannot redirect cupy's runtime")
    for name, offset in offsets.items():
        if not name.startswith("cudaGetError"):  # These need no driver.
            jump = _JUMPS[platform.machine()] + struct.pack("<Q", address(library[name]))
            ctypes.memmove(base + offset, jump, len(jump))
    libc.mprotect(*pages, mmap.PROT_READ | mmap.PROT_EXEC)
    trial = graphs.updates_work  # No kernel runs, so its calls are made and its verdict is ignored.
    graphs.updates_work = lambda *arguments: trial(*arguments) or True  # type: ignore[assignment]
