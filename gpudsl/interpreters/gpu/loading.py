"""Starts a vendor's runtime once, and keeps forked children away from it."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from gpudsl.base.errors import DeviceUnavailable

V = TypeVar("V")


class Locking:
    """Gives an object a `_lock`. A forked child gets a new one: the holder may not exist there."""

    def __init__(self) -> None:
        self._reset_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()


class Once(Locking, Generic[V]):
    """Decorates a function that loads something, so that it runs once for given arguments.

    `DeviceUnavailable` is remembered too, since a list of targets asks again on every run.
    """

    def __init__(self, load: Callable[..., V]) -> None:
        super().__init__()
        self._load = load
        self._results: dict[Hashable, V | DeviceUnavailable] = {}

    def __call__(self, *arguments: Hashable) -> V:
        if arguments not in self._results:
            with self._lock:
                try:
                    if arguments not in self._results:
                        self._results[arguments] = self._load(*arguments)
                except DeviceUnavailable as error:
                    self._results[arguments] = DeviceUnavailable(error.message)
        found = self._results[arguments]
        if isinstance(found, DeviceUnavailable):
            raise DeviceUnavailable(found.message)
        return found


class Owner:
    """The process that started a vendor's runtime. Such a runtime hangs or crashes after a fork."""

    def __init__(self, runtime: str) -> None:
        self._runtime = runtime
        self._process = os.getpid()

    def check(self) -> None:
        """Raises `DeviceUnavailable` in any other process."""
        if os.getpid() != self._process:
            raise DeviceUnavailable(
                f"{self._runtime} was started before this process was forked, and does not survive"
                ' that: start workers with multiprocessing.get_context("spawn")'
            )
