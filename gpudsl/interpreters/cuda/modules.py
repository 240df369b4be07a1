"""Loads cubins, and unloads each once nothing can launch its kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudsl.base.integers import ceil_div
from gpudsl.interpreters.cuda.context import Context

_STACK_ALIGNMENT = 16


class _Module:
    """Stays loaded for as long as this object lives."""


class Function(NamedTuple):
    """A kernel, which keeps its module loaded. `stack_bytes` is each thread's local memory."""

    handle: Any
    stack_bytes: int
    module: _Module


class Modules:
    """The modules of one context, which must be current, and the stack that they make it keep.

    A launch grows the stack of every thread that the device can hold to what its kernel needs.
    CUDA never shrinks it again by itself.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._usual_stack = self._deepest_stack = 0

    def load(self, cubin: bytes, names: Sequence[str]) -> list[Function]:
        """The kernels named."""
        context, api, check = self._context, self._context.api, self._context.check
        context.collect()
        self._usual_stack = self._usual_stack or self._stack()
        handle, module = check(api.cuModuleLoadData(cubin)), _Module()
        stacks: list[int] = []
        context.release_after(module, partial(self._unload, handle, stacks))
        functions = [check(api.cuModuleGetFunction(handle, name.encode())) for name in names]
        local_size = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        stacks += [check(api.cuFuncGetAttribute(local_size, x)) for x in functions]
        self._deepest_stack = max([self._deepest_stack, *stacks])
        return [Function(*each, module) for each in zip(functions, stacks, strict=True)]

    def _unload(self, handle: Any, stacks: Sequence[int]) -> None:
        self._context.check(self._context.api.cuModuleUnload(handle))
        if max(stacks, default=0) > self._usual_stack:
            self.shrink_stack()

    def shrink_stack(self) -> bool:
        """Frees what these modules have added to the stack, and says whether there was any.

        A stack that is larger than they need is another library's choice, and is left alone.
        """
        api, most = self._context.api, ceil_div(self._deepest_stack, _STACK_ALIGNMENT)
        if not self._usual_stack < self._stack() <= most * _STACK_ALIGNMENT:
            return False
        self._context.check(api.cuCtxSetLimit(api.CUlimit.CU_LIMIT_STACK_SIZE, self._usual_stack))
        return True

    def _stack(self) -> int:
        api = self._context.api
        return int(self._context.check(api.cuCtxGetLimit(api.CUlimit.CU_LIMIT_STACK_SIZE)))
