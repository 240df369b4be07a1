"""Drives one NVIDIA GPU: cuda-bindings launches and copies, and cupy allocates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from gpudsl.base import idle_memory, signals
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import DType
from gpudsl.base.errors import KernelFailed, Other, TransferFailed
from gpudsl.graph.graph import Shape
from gpudsl.interpreters.cuda import dlpack
from gpudsl.interpreters.cuda.blas import Blas
from gpudsl.interpreters.cuda.context import Context
from gpudsl.interpreters.cuda.libraries import Libraries, arch_of
from gpudsl.interpreters.cuda.modules import Modules
from gpudsl.interpreters.cuda.nvrtc import compile_cubin
from gpudsl.interpreters.cuda.profiles import profile_of
from gpudsl.interpreters.cuda.replay import Replay, Replayer
from gpudsl.interpreters.cuda.staging import Staging
from gpudsl.interpreters.gpu.driver import Dispatch, Driver, LibraryCall, Prepared, Region, Template
from gpudsl.runtime.prebuilt import Built


class CUDADriver(Driver):
    """Memory is a `cupy.cuda.MemoryPointer`, from cupy's allocator.

    All threads' work goes on one stream, for which cupy's pool keeps blocks apart. So a block that
    is dropped can be used again with no wait.
    """

    def __init__(self, libraries: Libraries, device: int) -> None:
        cupy, _, self._nvrtc, cublas, owner = libraries
        self._context = context = Context(libraries, device)
        self._alloc, self._modules = cupy.cuda.alloc, Modules(context)
        blas = Blas(cublas) if cublas else None
        self._replayer = Replayer(context, blas, self._build_helpers, self._upload)
        properties = cupy.cuda.runtime.getDeviceProperties(device)
        self.profile = replace(
            profile_of(arch_of(properties), properties["multiProcessorCount"]),
            resident_threads=properties["maxThreadsPerMultiProcessor"],
            most_threads=properties["maxThreadsPerBlock"],
            most_blocks=properties["maxGridSize"][0],
            blas=blas is not None,
        )
        if owner:  # The simulator has no pool.
            idle_memory.POOLS[f"cuda:{device}"] = self._free_idle

    def open(self) -> None:
        """Makes the context, which planning does not need."""
        self._context.open()

    def allocate(self, nbytes: int) -> Any:
        return self._context.call(Other, f"allocating {nbytes} bytes", self._alloc, nbytes)

    def allocate_each(self, sizes: Sequence[int]) -> list[Any]:
        return self._context.call(Other, "allocating", list, map(self._alloc, sizes))

    def write(self, data: Array) -> Any:
        def write() -> Any:
            memory = self._alloc(data.nbytes)
            self._upload(data, memory.ptr)
            return memory

        return self._context.alone(TransferFailed, f"uploading {data.nbytes} bytes", write)

    @cached_property
    def _staging(self) -> Staging:
        return Staging(self._context)

    def _upload(self, data: Array, address: int) -> None:
        self._staging.upload(data, address)

    def read(self, memory: Any, into: Array) -> None:
        def read() -> None:
            self._context.download(memory.ptr, into)
            self._context.collect()

        self._context.call(TransferFailed, f"downloading {into.nbytes} bytes", read)

    def borrow(self, obj: Any, *, copy: bool) -> tuple[Any, Shape, DType]:
        return dlpack.borrow(self._context, obj, copy=copy)

    def export(self, memory: Any, shape: Shape, dtype: DType) -> dlpack.Exported:
        return dlpack.Exported(self._context, memory, shape, dtype)

    def build(self, source: str, names: Sequence[str], *, debug: bool) -> list[Any]:
        return self.load(self.binary(source, debug=debug), names)

    def _build_helpers(self, source: str, names: Sequence[str]) -> list[Any]:
        cubin, _ = compile_cubin(self._nvrtc, source, self.profile.arch, debug=False)
        return self._modules.load(cubin, names)

    def compiler(self) -> str:
        return "NVRTC {1}.{2}".format(*self._nvrtc.nvrtcVersion())

    def binary(self, source: str, *, debug: bool) -> bytes:
        return compile_cubin(self._nvrtc, source, self.profile.arch, debug=debug)[0]

    def takes(self, built: Built) -> bool:
        return built.arch == self.profile.arch

    def load(self, binary: bytes, names: Sequence[str]) -> list[Any]:
        load = self._modules.load
        return self._context.alone(KernelFailed, "loading CUDA kernels", load, binary, names)

    def prepare(self, templates: Callable[[], Iterable[Template]], places: int) -> Prepared:
        return Replay(self._replayer, templates, places)

    def submit(self, commands: Sequence[Dispatch | LibraryCall], *, debug: bool) -> None:
        for command in commands:
            spans = command.buffers if isinstance(command, Dispatch) else command[1:]
            regions = [Region(place, *span[1:]) for place, span in enumerate(spans)]
            template = Template(command if isinstance(command, Dispatch) else command.gemm, regions)
            replay = Replay(self._replayer, [template].copy, len(spans))
            replay([span.memory for span in spans], [0] * len(spans), [])
            if debug:
                label = command.label if isinstance(command, Dispatch) else "cuBLAS"
                self._context.call(KernelFailed, label, self._context.wait)

    def _free_idle(self) -> bool:
        """Frees graphs, unused modules, a stack that kernels have grown, and the pool's blocks."""

        def free() -> bool:
            self._replayer.evict(0)
            freed = [self._context.collect(), self._modules.shrink_stack()]
            pool = self._context.cupy.get_default_memory_pool()
            freed.append(bool(pool.free_bytes()))
            pool.free_all_blocks()  # cupy does this only when it runs out itself.
            return any(freed)

        with signals.suppress(Exception):  # After a fork or a fault, the device can free nothing.
            return self._context.stream is not None and self._context.alone(Other, "freeing", free)
        return False
