"""Persistent arrays: the versions of a large tensor share one buffer, which holds one of them.

    old --patch--> newer --patch--> newest: the buffer

Each other version is a *patch*, an undo record, to apply to the next. Nothing points back, so
dropping a version frees its patch. This is Baker's shallow binding.

No call ever waits for another. One that finds the buffer in use copies it, even in mid-update:
whatever is being overwritten is in a patch by then, and the copy is patched.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from gpudsl.base.casting import Array
from gpudsl.graph.graph import Shape
from gpudsl.passes.undo import Layout
from gpudsl.runtime.memory import Allocation

_LEAST_WEIGHT = 4096  # What a patch counts for, in bytes. It stands for the launch that applies it.

# Held for a few assignments at a time. They are ordered so that Ctrl-C may come between any two.
_lock = threading.RLock()


def _unlock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


class Patch:
    """An undo record: the buffers that `layout` describes."""

    __slots__ = ("__weakref__", "arrays", "layout")

    def __init__(self, layout: Layout, arrays: Sequence[Allocation]) -> None:
        self.layout, self.arrays = layout, arrays


class Snapshot:
    """An array that a program holds, and uploads each time it runs.

    A device may keep that very array. It is the device's own if the program ran once and is gone.
    """

    def __init__(self, holder: object) -> None:
        self._holder = weakref.ref(holder)
        self._uploads, self._is_repeated = itertools.count(), False

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle may refer to the array's memory, so both programs share it for good."""
        self._is_repeated = True
        return Snapshot, (Snapshot,)  # A holder that is never dropped.

    def count_upload(self) -> None:
        """Notes a run of the program."""
        if next(self._uploads):
            self._is_repeated = True

    def is_shared(self) -> bool:
        """Whether anything but one upload can still read it."""
        return self._holder() is not None or self._is_repeated


class Backing:
    """The buffer that versions share.

    Attributes:
        is_shared: Whether its memory is lent or exported.
        snapshot: Given if its memory is a program's.
        is_written: Whether a launch may still be writing it. After Ctrl-C that stays true.
        packed: By layout, each packed copy of its elements: its size, and what it is counted as in
            the session and in the process. See prepacking.py.
        was_used: Whether a product has read these elements.
    """

    __slots__ = (
        "__weakref__",
        "_pins",
        "_weight",
        "_weights",
        "allocation",
        "is_shared",
        "is_written",
        "packed",
        "snapshot",
        "was_used",
    )

    def __init__(
        self, allocation: Allocation, snapshot: Snapshot | None = None, *, is_shared: bool = False
    ) -> None:
        self.snapshot = snapshot
        self.allocation, self.is_shared, self.is_written = allocation, is_shared, False
        self.packed: dict[Hashable, tuple[int, Allocation, Allocation]] = {}
        self.was_used = False
        self._pins: set[weakref.ref[_Pin]] = set()
        self._weights: dict[weakref.ref[Patch], int] = {}  # Of the patches that lead here.
        self._weight = 0  # No less than their sum.

    @property
    def is_free(self) -> bool:
        """Whether the caller's pin is the only use of the buffer."""
        is_shared = self.is_shared or (self.snapshot and self.snapshot.is_shared())
        return not (is_shared or self.is_written or len(self._pins) > 1)

    def has_room(self, nbytes: int) -> bool:
        """Whether the patches that lead here weigh less than a tensor of `nbytes`."""
        if self._weight >= nbytes:
            self._weight = sum(self._weights.copy().values())
        return self._weight < nbytes

    def claim(self, version: Version, patch: Patch) -> Version | None:
        """Begins to overwrite `version`, whose elements are here, and gives the version to be.

        None unless the buffer `is_free`.
        """
        weight = max(patch.layout.nbytes, _LEAST_WEIGHT)
        with _lock:
            if not self.is_free:
                return None
            self._weights[weakref.ref(patch, self._weights.pop)] = weight
            self._weight += weight
            self.packed, self.was_used = {}, False
            self.is_written = True
            version.content = Diff(patch, newer := Version(self))
        return newer


class Diff(NamedTuple):
    """The elements of `base`, after `patch`."""

    patch: Patch
    base: Version


class Version:
    """The elements of a large tensor. They never change, though where they are kept does."""

    __slots__ = ("content",)

    def __init__(self, content: Backing | Diff) -> None:
        self.content = content

    def take_over(self, backing: Backing, previous: Version, patch: Patch) -> None:
        """`backing` now has these elements, and `patch` leads back to the `previous` ones."""
        with _lock:
            self.content = backing
            previous.content = Diff(patch, self)

    def read(self, download: Callable[[Allocation, Shape], Array], shape: Shape) -> Array:
        """A host copy. It takes no launch and no device memory, so no limit can lose a version."""
        with Pins() as pins:
            backing, _, path = pins.add(self)
            array = download(backing.allocation, shape)
        for _, patch in path:
            layout, shapes = patch.layout, (shape for shape, _ in patch.layout.types)
            arrays = map(download, patch.arrays, shapes)
            for region in layout.regions:
                view = array.reshape(region.view)
                if region.place:
                    view[np.ix_(*region.ranges())] = next(arrays)
                else:
                    positions, rows = next(arrays), next(arrays)
                    is_inside = (positions >= 0) & (positions < len(view))
                    view[positions[is_inside]] = rows[is_inside]
        return array


Held: TypeAlias = Allocation | Version  # How a session keeps a tensor.


class Pinned(NamedTuple):
    """A version's buffer, the version that is in it, and the way back from there.

    `path` has each earlier version in turn, with the patch that gives it.
    """

    backing: Backing
    root: Version
    path: list[tuple[Version, Patch]]


class _Pin:
    __slots__ = ("__weakref__",)


class Pins:
    """The buffers that one call uses. No other call begins to overwrite them until it ends."""

    def __init__(self) -> None:
        self._held: list[_Pin] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.clear()

    def add(self, version: Version) -> Pinned:
        """Pins the buffer that `version` leads to."""
        path = []
        self._held.append(pin := _Pin())
        with _lock:
            while isinstance(content := version.content, Diff):
                path.append((version, content.patch))
                version = content.base
            content._pins.add(weakref.ref(pin, content._pins.discard))
        return Pinned(content, version, path[::-1])

    def add_current(self, version: Version) -> Backing | None:
        """A quicker `add`, for a version that is in its buffer. For any other it does nothing."""
        with _lock:
            if type(content := version.content) is not Backing:
                return None
            self._held.append(pin := _Pin())
            content._pins.add(weakref.ref(pin, content._pins.discard))
        return content

    def adopt(self, allocation: Allocation) -> Backing:
        """A pinned backing for a new buffer."""
        return self.add(Version(Backing(allocation))).backing
