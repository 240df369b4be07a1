"""The disk cache: bounded, checked, and shared by processes without a lock.

An entry is a file named by the hash of its key. It holds a checksum of that name and the contents,
and then the contents. It appears whole, by a rename. Whatever goes wrong only costs time.
"""

import contextlib
import hashlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpudsl.base import records
from gpudsl.base.errors import InvalidArgument

A = TypeVar("A")

_USUAL_BYTES = 512 << 20
_BLOCK = 4096
# Each block that is written adds a byte to this file, so its size says when to trim.
_TALLY = "gpudsl.tally"
_OURS = re.compile(r"[0-9a-f]{64}\.gpudsl(\.\d+-\d+)?")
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
        """The one that `GPUDSL_CACHE_DIR` and `GPUDSL_CACHE_BYTES` describe."""
        size, folder = os.environ.get("GPUDSL_CACHE_BYTES"), os.environ.get("GPUDSL_CACHE_DIR")
        if size and not size.strip().isdecimal():
            raise InvalidArgument(f"GPUDSL_CACHE_BYTES must be a whole number, not {size!r}")
        if not folder:
            import platformdirs

            folder = platformdirs.user_cache_dir("gpudsl", appauthor=False)
        return Store(Path(os.path.expanduser(folder)), int(size or _USUAL_BYTES))

    def name(self, *key: object) -> str:
        """The entry for a key of records, as this version of the compiler makes it."""
        return (
            hashlib.sha256(records.dumped((fingerprint(), key))).hexdigest()
            if self.capacity
            else ""
        )

    def read(self, name: str) -> bytes | None:
        """The contents of an entry, if it is there and whole."""
        if not self.capacity:
            return None
        try:
            with open(self._path(name), "rb") as file:
                owner, data = os.fstat(file.fileno()).st_uid, file.read()
        except OSError:
            return None
        if hasattr(os, "geteuid") and owner not in (0, os.geteuid()):  # It may be machine code.
            return None
        if data[:32] != _checksum(name, data[32:]):
            _log.info("the cache entry %s is damaged, and will be made again", name)
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(name))
        return data[32:]

    def write(self, name: str, data: bytes) -> None:
        """Keeps `data`, if there is room."""
        blocks = -(-(len(data) + 32) // _BLOCK)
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
            _log.info("the cache in %s cannot be written: %s", self.folder, error)
            with contextlib.suppress(OSError):
                os.unlink(partial)

    def get(self, name: str, make: Callable[[], bytes]) -> bytes:
        """The contents of an entry, which are made and kept if need be."""
        data = self.read(name)
        if data is None:
            self.write(name, data := make())
        return data

    def record(self, name: str, kind: type[A]) -> A | None:
        """An entry that holds a record."""
        data = self.read(name)
        return None if data is None else records.typed(kind, records.parsed(data))

    def keep(self, name: str, record: object) -> None:
        """Writes such an entry."""
        if self.capacity:
            self.write(name, records.dumped(record))

    def entries(self) -> Iterator[Entry]:
        """The cache's own files, and no others that the folder may hold."""
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as files:
            for each in (each for each in files if _OURS.fullmatch(each.name)):
                with contextlib.suppress(FileNotFoundError):
                    yield Entry(each.stat().st_mtime, each.stat().st_size, each.path)

    def trim(self, most: int) -> None:
        """Keeps the most recently used entries that fit `most` bytes."""
        blocks = kept = 0
        for _, nbytes, path in sorted(self.entries(), reverse=True):
            blocks += max(1, -(-nbytes // _BLOCK))
            if blocks * _BLOCK <= most:
                kept = blocks
            else:
                Path(path).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            os.truncate(self.folder / _TALLY, kept)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.gpudsl"


NOWHERE = Store(Path(), 0)


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


@cache
def fingerprint() -> str:
    """A hash of the whole package's source, which changes in a checkout with no new version."""
    digest = hashlib.sha256()
    for within, inner, names in os.walk(Path(__file__).parents[1]):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(each for each in names if each.endswith((".py", ".ll"))):
            digest.update(Path(within, name).read_bytes())
    return digest.hexdigest()
