"""A kernel's machine code, which may be made hastily at first and better once it is used often.

LLVM's quickest code generator takes a third of the time, for code that runs a few times slower.
Both start from the same text, with no freedom in its arithmetic, so they give the same numbers.
"""

import contextlib
import hashlib
import threading

from gpudsl.base.disk_cache import Store
from gpudsl.interpreters.llvm import native
from gpudsl.interpreters.llvm.machine import Machine
from gpudsl.interpreters.llvm.printer import ENTRY

THREAD_NAME = "gpudsl compiler"
HASTY_RUNS = 8


def name_of(text: str) -> str:
    """What a kernel is known by."""
    return f"k_{hashlib.sha256(text.encode()).hexdigest()[:32]}"


class Code:
    """`address` is where to call it. What it was before stays loaded, for runs under way."""

    def __init__(self, code: bytes) -> None:
        self._libraries = [native.Library(code, [ENTRY])]
        self.address = self._libraries[0][ENTRY]
        self._source: tuple[str, Machine, Store] | None = None
        self._runs = 0

    @staticmethod
    def made(text: str, machine: Machine, store: Store, *, hasty: bool) -> "Code":
        """Compiles `text`, and keeps the result on disk. A hasty one is kept with its text."""
        code = native.object_code(text, machine, hasty=hasty)
        entry = store.name(name_of(text), machine, native.VERSION, hasty)
        store.write(entry, text.encode() + b"\0" + code if hasty else code)
        made = Code(code)
        made._source = (text, machine, store) if hasty else None
        return made

    @staticmethod
    def stored(name: str, machine: Machine, store: Store) -> "Code | None":
        """The best that is on disk."""
        if code := store.read(store.name(name, machine, native.VERSION, False)):
            return Code(code)
        if both := store.read(store.name(name, machine, native.VERSION, True)):
            text, _, code = both.partition(b"\0")
            made = Code(code)
            made._source = text.decode(), machine, store
            return made
        return None

    @property
    def is_hasty(self) -> bool:
        """Whether `improve` has something to do."""
        return self._source is not None

    def improve(self) -> None:
        """Replaces hasty code."""
        if source := self._source:
            better = Code.made(*source, hasty=False)
            self._libraries += better._libraries
            self.address, self._source = better.address, None

    def count_run(self) -> None:
        """After a few, another thread improves it, so that no call waits for that."""
        self._runs += 1
        if self._runs == HASTY_RUNS:
            with contextlib.suppress(RuntimeError):  # Python is ending, or has no more threads.
                threading.Thread(target=self.improve, name=THREAD_NAME).start()
