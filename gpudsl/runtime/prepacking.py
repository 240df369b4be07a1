"""Keeps the packed form of resident weights, so that a product need not pack them in each call.

A packed copy belongs to the tensor's buffer, so it serves every graph that wants the same layout.
It goes when that buffer is overwritten or freed, or when any allocation fails.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gpudsl.base import idle_memory, signals
from gpudsl.base.errors import OutOfMemory
from gpudsl.runtime.interpreter import PackedInput
from gpudsl.runtime.memory import MemoryTracker
from gpudsl.runtime.versions import Backing, Held, Pins, Version

_MOST_BYTES = 512 << 20  # Of all packed copies in the process.
_MOST_GROWTH = 2.5  # Those of one tensor take at most so many times its bytes.

_budget = MemoryTracker(_MOST_BYTES)
_holders: dict[weakref.ref[Backing], None] = {}


def packed_inputs(
    wanted: Sequence[PackedInput],
    held: Sequence[Held],
    memory: MemoryTracker,
    pack: Callable[[PackedInput, Any], Any],
) -> list[Any | None]:
    """A buffer for each of `wanted`, or None where the kernel should do its own packing.

    A tensor is packed in its second call, so that one which is used once costs nothing more.
    """
    buffers: list[Any | None] = [None] * len(wanted)
    with Pins() as pins:  # While a buffer is pinned, no other call overwrites it.
        backings = []
        for k, each in enumerate(wanted):
            if isinstance(version := held[each.input], Version):
                backing, _, path = pins.add(version)
                if not (path or backing.is_shared):
                    backings.append(backing)
                    buffers[k] = _packed(backing, each, memory, pack) if backing.was_used else None
        for backing in backings:
            backing.was_used = True
    return buffers


def _packed(
    backing: Backing,
    wanted: PackedInput,
    memory: MemoryTracker,
    pack: Callable[[PackedInput, Any], Any],
) -> Any | None:
    if (found := backing.packed.get(wanted.layout)) is None:
        total = wanted.nbytes + sum(nbytes for nbytes, _, _ in backing.packed.copy().values())
        if total > _MOST_GROWTH * wanted.input_bytes:
            return None
        try:
            (charge,), (copy,) = _budget.reserve([wanted.nbytes]), memory.reserve([wanted.nbytes])
            copy.buffer = pack(wanted, backing.allocation.buffer)
        except OutOfMemory as error:
            signals.reraise(error)
            return None
        _holders.setdefault(weakref.ref(backing, _holders.pop))
        found = backing.packed.setdefault(wanted.layout, (wanted.nbytes, copy, charge))
    return found[1].buffer


def _free_all() -> bool:
    """Drops every packed copy, and says whether there were any."""
    backings = [x for ref in _holders.copy() if (x := ref()) and x.packed]
    for backing in backings:
        backing.packed, backing.was_used = {}, False
    return bool(backings)


idle_memory.POOLS["packed weights"] = _free_all
