"""The disk cache: bounded, checked, and shared by processes without a lock.

An entry is a file named by the hash of its key. It holds a checksum of that name and the contents,
and then the contents. It is written atomically, by a rename. Any failure is a cache miss.
"""

import hashlib
import io
import logging
import os
import pickle
import re
import threading
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from gpudsl.base import records, signals
from gpudsl.base.dtypes import DType
from gpudsl.base.errors import InvalidArgument
from gpudsl.base.integers import ceil_div
from gpudsl.base.location import ScopedLine
from gpudsl.base.version import VERSION

A = TypeVar("A")

_DEFAULT_BYTES = 512 << 20
_BLOCK = 4096
# Each block that is written adds a byte to this file, so its size says when to trim.
_TALLY = "gpudsl.tally"
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.gpudsl(\.\d+-\d+)?")
_log = logging.getLogger("gpudsl")


class Entry(NamedTuple):
    """A file of the cache, and when it was last used."""

    used: float
    nbytes: int
    path: str


class Store(NamedTuple):
    """A folder of at most `capacity` bytes. With 0, nothing is read or written."""

    folder: Path
    capacity: int

    @staticmethod
    def of_user() -> "Store":
        """The store that `GPUDSL_CACHE_DIR` and `GPUDSL_CACHE_BYTES` describe."""
        size, folder = os.environ.get("GPUDSL_CACHE_BYTES"), os.environ.get("GPUDSL_CACHE_DIR")
        if size and not size.strip().isdecimal():
            raise InvalidArgument(f"GPUDSL_CACHE_BYTES must be a whole number, not {size!r}")
        if not folder:
            import platformdirs

            folder = platformdirs.user_cache_dir("gpudsl", appauthor=False)
        return Store(Path(os.path.expanduser(folder)), int(size or _DEFAULT_BYTES))

    def name(self, *key: object) -> str:
        """The name of the entry for a key of records. It depends on gpudsl's source too."""
        if not self.capacity:
            return ""
        return hashlib.sha256(records.dumped((fingerprint(), key))).hexdigest()

    def read(self, name: str) -> bytes | None:
        """The contents of an entry, if it exists and its checksum matches."""
        if not self.capacity:
            return None
        try:
            with open(self._path(name), "rb") as file:
                owner, data = os.fstat(file.fileno()).st_uid, file.read()
        except OSError as error:
            signals.reraise(error)
            return None
        if hasattr(os, "geteuid") and owner not in (0, os.geteuid()):  # It may be machine code.
            return None
        if data[:32] != _checksum(name, data[32:]):
            _log.info("the cache entry %s is damaged, and will be made again", name)
            return None
        with signals.suppress(OSError):
            os.utime(self._path(name))
        return data[32:]

    def write(self, name: str, data: bytes) -> None:
        """Writes an entry, unless it would fill over half of the store."""
        blocks = ceil_div(len(data) + 32, _BLOCK)
        if blocks * _BLOCK > self.capacity // 2:
            return
        partial = f"{self._path(name)}.{os.getpid()}-{threading.get_ident()}"
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            Path(partial).write_bytes(_checksum(name, data) + data)
            os.replace(partial, self._path(name))
            with open(self.folder / _TALLY, "ab") as tally:
                tally.write(bytes(blocks))
                is_full = tally.tell() * _BLOCK > self.capacity
            if is_full:
                self.trim(self.capacity * 3 // 4)
        except OSError as error:
            signals.reraise(error)
            _log.info("the cache in %s cannot be written: %s", self.folder, error)
            with signals.suppress(OSError):
                os.unlink(partial)

    def get(self, name: str, make: Callable[[], bytes]) -> bytes:
        """The contents of an entry. On a miss, `make` gives them and they are written."""
        data = self.read(name)
        if data is None:
            self.write(name, data := make())
        return data

    def record(self, name: str, kind: type[A]) -> A | None:
        """The record that `keep` wrote under `name`, if it is there."""
        data = self.read(name)
        return None if data is None else cast(A, _Unpickler(data, kind).load())

    def keep(self, name: str, record: object) -> None:
        """Writes a record as an entry. Each new shape waits for this, so it uses pickle."""
        if self.capacity:
            _Pickler(file := io.BytesIO()).dump(record)
            self.write(name, file.getvalue())

    def entries(self) -> Iterator[Entry]:
        """The cache's own files, and no others that the folder may hold."""
        with signals.suppress(FileNotFoundError), os.scandir(self.folder) as files:
            for file in (file for file in files if _ENTRY_NAME.fullmatch(file.name)):
                with signals.suppress(FileNotFoundError):
                    yield Entry(file.stat().st_mtime, file.stat().st_size, file.path)

    def trim(self, max_bytes: int) -> None:
        """Keeps the most recently used entries that fit in `max_bytes`."""
        blocks = kept = 0
        for _, nbytes, path in sorted(self.entries(), reverse=True):
            blocks += max(1, ceil_div(nbytes, _BLOCK))
            if blocks * _BLOCK <= max_bytes:
                kept = blocks
            else:
                Path(path).unlink(missing_ok=True)
        with signals.suppress(FileNotFoundError):
            os.truncate(self.folder / _TALLY, kept)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.gpudsl"


NOWHERE = Store(Path(), 0)


class _Pickler(pickle.Pickler):
    """Writes a dtype by its name, since NumPy's own pickle gives back a copy of it."""

    def reducer_override(self, value: Any) -> Any:
        return (_dtype, (records.plain(value),)) if isinstance(value, np.dtype) else NotImplemented


class _Unpickler(pickle.Unpickler):
    """Makes only dtypes, and the records that `kind` may hold."""

    def __init__(self, data: bytes, kind: type) -> None:
        super().__init__(io.BytesIO(data))
        allowed: tuple[Any, ...] = (*records.records_in(kind), _dtype, ScopedLine)
        self._allowed = {(x.__module__, x.__qualname__): x for x in allowed}

    def find_class(self, module: str, name: str) -> Any:
        return self._allowed[module, name]


def _dtype(name: str) -> DType:
    return records.typed(DType, name)


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


@cache
def fingerprint() -> str:
    """Identifies this gpudsl. Unlike its version, it changes with every edit to a checkout."""
    return hash_tree(Path(__file__).parents[1])


def hash_tree(root: Path) -> str:
    """A hash of the path and contents of every file under `root`, Python's bytecode caches aside.

    No list says which files can affect generated code, so no such list can go out of date.
    """
    digest = hashlib.sha256(VERSION.encode())  # A zipped package has no files to walk.
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for path in (os.path.join(folder, name) for name in sorted(names)):
            # An editor's lock file may be a dangling link, or gone by now.
            with signals.suppress(OSError), open(path, "rb") as file:
                data = file.read()
                digest.update(os.fsencode(path.removeprefix(str(root))) + b"\0%d\0" % len(data))
                digest.update(data)
    return digest.hexdigest()
