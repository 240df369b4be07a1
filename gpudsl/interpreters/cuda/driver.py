"""Drives one NVIDIA GPU: cuda-bindings launches and copies, and cupy allocates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gpudsl.base import idle_memory, signals
from gpudsl.base.casting import Array
from gpudsl.base.dtypes import DType
from gpudsl.base.errors import KernelFailed, Other, TransferFailed
from gpudsl.graph.graph import Shape
from gpudsl.interpreters.cuda import dlpack
from gpudsl.interpreters.cuda.blocks import Block, Blocks
from gpudsl.interpreters.cuda.context import Context
from gpudsl.interpreters.cuda.hazards import Hazards
from gpudsl.interpreters.cuda.libraries import Libraries, arch_of
from gpudsl.interpreters.cuda.modules import Modules
from gpudsl.interpreters.cuda.nvrtc import compile_cubin
from gpudsl.interpreters.cuda.profiles import profile_of
from gpudsl.interpreters.cuda.replay import Replayer
from gpudsl.interpreters.cuda.streams import Stream
from gpudsl.interpreters.gpu.driver import Dispatch, Driver, LibraryCall, Prepared, Region, Template
from gpudsl.runtime.prebuilt import Built

# Modules and graphs that have been dropped, but that a busy stream keeps from being released.
MOST_RETIRING = 64


class CUDADriver(Driver):
    """Memory is a `Block`, from cupy's allocator.

    Each `Worker` thread queues its work on a stream that it leases, and all other threads on the
    default one. Work is in order within a stream, and between streams wherever it shares a block.
    """

    def __init__(self, libraries: Libraries, device: int) -> None:
        cupy, _, self._nvrtc, cublas, owner, solvers = libraries
        self._context = context = Context(libraries, device)
        self._alloc, self._modules = cupy.cuda.alloc, Modules(context)
        self._blocks = Blocks(context)
        self._hazards = Hazards(context, self._blocks)
        self._exchange = dlpack.Exchange(context, self._blocks, self._hazards)
        self._replayer = Replayer(context, self._hazards, cublas, self._build_helpers, solvers)
        properties = cupy.cuda.runtime.getDeviceProperties(device)
        self.profile = replace(
            profile_of(arch_of(properties), properties["multiProcessorCount"]),
            resident_threads=properties["maxThreadsPerMultiProcessor"],
            most_threads=properties["maxThreadsPerBlock"],
            most_blocks=properties["maxGridSize"][0],
            blas=cublas is not None,
            solvers=solvers is not None,
        )
        if owner:  # The simulator's pool keeps no memory.
            idle_memory.POOLS[f"cuda:{device}"] = self._free_idle

    def open(self) -> None:
        """Makes the context, which planning does not need."""
        self._context.open()

    def allocate(self, nbytes: int) -> Block:
        what, pointers = f"allocating {nbytes} bytes", map(self._alloc, [nbytes])
        return self._context.call(Other, what, self._blocks.adopt, pointers)[0]

    def allocate_each(self, sizes: Sequence[int]) -> list[Block]:
        return self._context.call(Other, "allocating", self._blocks.adopt, map(self._alloc, sizes))

    def write(self, data: Array) -> Block:
        def write(stream: Stream) -> Block:
            (block,) = self._blocks.adopt(stream, map(self._alloc, [data.nbytes]))
            stream.staging.upload(data, block.ptr)
            self._hazards.note(stream, block, is_write=True)
            return block

        return self._context.call(TransferFailed, f"uploading {data.nbytes} bytes", write)

    def read(self, memory: Block, into: Array) -> None:
        context = self._context

        def read(stream: Stream) -> None:
            self._hazards.download(stream, memory, into)
            if len(context.retiring) > MOST_RETIRING:
                context.wait_for_all()
            context.collect()
            self._blocks.release()

        context.call(TransferFailed, f"downloading {into.nbytes} bytes", read)

    def borrow(self, obj: Any, *, copy: bool) -> tuple[Block | None, Shape, DType]:
        return self._exchange.borrow(obj, copy=copy)

    def export(self, memory: Block | None, shape: Shape, dtype: DType) -> dlpack.Exported:
        return dlpack.Exported(self._exchange, memory, shape, dtype)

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
        what, load = "loading CUDA kernels", self._modules.load
        return self._context.alone(KernelFailed, what, lambda _: load(binary, names))

    def prepare(self, templates: Callable[[], Iterable[Template]], places: int) -> Prepared:
        return self._replayer.prepare(templates, places)

    def submit(self, commands: Sequence[Dispatch | LibraryCall], *, debug: bool) -> None:
        for command in commands:
            spans = command.buffers if isinstance(command, Dispatch) else command[1:]
            regions = [Region(place, *span[1:]) for place, span in enumerate(spans)]
            template = Template(command if isinstance(command, Dispatch) else command.gemm, regions)
            replay = self._replayer.prepare([template].copy, len(spans))
            replay([span.memory for span in spans], [0] * len(spans), [])
            if debug:
                label = command.label if isinstance(command, Dispatch) else "a library call"
                self._context.call(KernelFailed, label, self._context.wait)

    def _free_idle(self) -> bool:
        """Frees graphs, unused modules, a stack that kernels have grown, and the pool's blocks."""
        context = self._context

        def free(_: Stream) -> bool:
            with context._lock:
                self._replayer.evict(0)
                freed = [context.collect(), self._blocks.release()]
            context.wait_for_all()
            with context._lock:
                freed += [context.collect(), self._blocks.release(), self._modules.shrink_stack()]
            pool = context.cupy.get_default_memory_pool()
            freed.append(bool(pool.free_bytes()))
            pool.free_all_blocks()  # cupy does this only when it runs out itself.
            return any(freed)

        with signals.suppress(Exception):  # After a fork or a fault, the device can free nothing.
            return context.is_open and context.call(Other, "freeing", free)
        return False
