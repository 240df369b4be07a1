"""Tiered compilation: a kernel may start as tier 0 code, and is optimised once it has run often.

Tier 0 is LLVM's quickest code generator. It takes a third of the time, for code that runs a few
times slower. Both tiers compile the same text, with strict arithmetic, so they give the same bits.
"""

import threading
from collections.abc import Callable
from functools import partial

from gpudsl.base import signals
from gpudsl.base.disk_cache import Store
from gpudsl.compiler.plan.execution_plan import KernelSource
from gpudsl.interpreters.llvm import native
from gpudsl.interpreters.llvm.machine import Machine
from gpudsl.interpreters.llvm.printer import ENTRY

THREAD_NAME = "gpudsl compiler"
TIER0_RUNS = 8


class Code:
    """A kernel's machine code, loaded at `address`.

    Tier 0 code comes with `optimise`, which compiles its replacement. Code that has been replaced
    stays loaded, since another thread may be running it.
    """

    def __init__(self, code: bytes, optimise: Callable[[], bytes] | None = None) -> None:
        self._libraries = [native.Library(code, [ENTRY])]
        self.address = self._libraries[0][ENTRY]
        self._optimise = optimise
        self._runs = 0

    @property
    def is_tier0(self) -> bool:
        """Whether it has yet to be optimised."""
        return self._optimise is not None

    def tier_up(self) -> None:
        """Replaces tier 0 code with optimised code."""
        if optimise := self._optimise:
            self._libraries.append(library := native.Library(optimise(), [ENTRY]))
            self.address, self._optimise = library[ENTRY], None

    def count_run(self) -> None:
        """Tiers up after `TIER0_RUNS` runs, on another thread so that no call waits."""
        self._runs += 1
        if self._runs == TIER0_RUNS:
            with signals.suppress(RuntimeError):  # Python is ending, or has no more threads.
                threading.Thread(target=self.tier_up, name=THREAD_NAME).start()


def load_kernel(kernel: KernelSource, machine: Machine, store: Store, *, tier0: bool) -> Code:
    """Loads `kernel` through the disk cache. With `tier0`, tier 0 code will do."""

    def entry(*, tier0: bool) -> str:
        return store.name(kernel.name, machine, native.version(), tier0)

    def object_code(*, tier0: bool) -> bytes:
        compile_text = partial(native.object_code, kernel.text, machine, tier0=tier0)
        return store.get(entry(tier0=tier0), compile_text)

    if not tier0:
        return Code(object_code(tier0=False))
    if optimised := store.read(entry(tier0=False)):
        return Code(optimised)
    return Code(object_code(tier0=True), partial(object_code, tier0=False))
