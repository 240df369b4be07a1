"""A bundle's zip file, whose large members are aligned so that a reader can map them in place."""

import contextlib
import hashlib
import io
import mmap
import os
import struct
import weakref
import zipfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, TypeAlias

from gpudsl.base.errors import InvalidArgument, require

Buffer: TypeAlias = bytes | memoryview

ALIGNMENT = 64  # A cache line, and the widest vector.
LEAST_MAPPED_BYTES = 64 << 10  # A smaller member is read, so a small file is not held open.
MANIFEST, ARRAYS = "manifest.json", "arrays/"

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and the extra field.
_PADDING = struct.Struct("<HHH")  # An extra field: its id, its length, the alignment, then zeros.
_PADDING_ID = 0xD935  # As Android's zipalign writes it.
_ZIP64_BYTES, _LEAST_ZIP64 = 20, 1 << 30
# What a repacked file may inflate to: so many times its size, and so many bytes more.
_MOST_INFLATION, _FREE_INFLATED_BYTES = 100, 64 << 20
_LEAST_PARALLEL_BYTES = 16 << 20  # Hashing less takes about as long as starting threads.


def checksums(members: Mapping[str, Buffer]) -> dict[str, str]:
    """The SHA-256 of each member."""

    def digest(data: Buffer) -> str:
        return hashlib.sha256(data).hexdigest()

    if sum(map(len, members.values())) < _LEAST_PARALLEL_BYTES:
        return {name: digest(data) for name, data in members.items()}
    with ThreadPoolExecutor() as pool:  # hashlib releases the GIL.
        return dict(zip(members, pool.map(digest, members.values()), strict=True))


class _OpenFile:
    """A file that members are mapped from. Renaming or removing it does not affect them."""

    def __init__(self, file: BinaryIO) -> None:
        self._descriptor, self.name = os.dup(file.fileno()), file.name
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.verified = self.stamp()  # The stamp at which its checksums were last compared.

    def stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class Members(Mapping[str, bytes]):
    """The contents of a zip file, by name. Indexing copies a member, and `buffers` does not."""

    def __init__(self, buffers: Mapping[str, Buffer], file: _OpenFile | None = None) -> None:
        self._buffers, self._file = dict(buffers), file
        self._checksums: dict[str, str] = {}

    def __getitem__(self, name: str) -> bytes:
        return bytes(self.buffers()[name])

    def __contains__(self, name: object) -> bool:
        return name in self._buffers

    def __iter__(self) -> Iterator[str]:
        return iter(self._buffers)

    def __len__(self) -> int:
        return len(self._buffers)

    def __reduce__(self) -> tuple[object, ...]:
        return Members, (dict(self),)

    def buffers(self) -> dict[str, Buffer]:
        """The members themselves. Raises `InvalidArgument` if their file has been overwritten."""
        if self._file and (stamp := self._file.stamp()) != self._file.verified:
            # Reading a mapping past the end of its file would kill the process.
            if stamp[0] < self._file.verified[0] or checksums(self._buffers) != self._checksums:
                raise InvalidArgument(
                    f"{self._file.name} was overwritten while its arrays were mapped: load it "
                    "again. To replace a bundle that is in use, rename a new file to it"
                )
            self._file.verified = stamp
        return self._buffers

    def is_untouched(self) -> bool:
        """Whether their file, if any are mapped, is as it was when it was last verified."""
        return self._file is None or self._file.stamp() == self._file.verified

    def verify(self, expected: Mapping[str, str]) -> None:
        """Raises `InvalidArgument` unless these are the checksums of just its members."""
        self._checksums = found = checksums(self._buffers)
        for name in sorted({*found, *expected}):
            is_same = found.get(name, "absent") == expected.get(name)
            require(is_same, f"{name} does not match its checksum")


def write(file: BinaryIO, members: Mapping[str, Buffer]) -> None:
    """Writes members in order, with no dates and no compression, so equal ones give equal files."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            member, is_zip64 = zipfile.ZipInfo(name), len(data) >= _LEAST_ZIP64
            member.create_system, member.external_attr = 3, 0o644 << 16
            if name.startswith(ARRAYS):
                header = _LOCAL_HEADER.size + len(name.encode()) + _ZIP64_BYTES * is_zip64
                zeros = -(archive.start_dir + header + _PADDING.size) % ALIGNMENT
                member.extra = _PADDING.pack(_PADDING_ID, 2 + zeros, ALIGNMENT) + bytes(zeros)
            with archive.open(member, "w", force_zip64=is_zip64) as stream:
                stream.write(data)


def read(file: BinaryIO) -> tuple[bytes, Members]:
    """The manifest and the other members, unverified. A damaged file may raise anything.

    A large array is mapped, if the system can do that and the array is aligned and not compressed.
    """
    opened, mapped = None, None
    with contextlib.suppress(OSError, ValueError):  # It is in memory, empty, or a pipe.
        opened = _OpenFile(file)
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    file = file if file.seekable() else io.BytesIO(file.read())
    most_bytes = _MOST_INFLATION * file.seek(0, os.SEEK_END) + _FREE_INFLATED_BYTES
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        fits = sum(member.file_size for member in members) <= most_bytes
        require(fits, f"it inflates over {_MOST_INFLATION} times: repack it with no compression")
        buffers = {x.filename: _view(x, mapped) or _contents(archive, x) for x in members}
    require(MANIFEST in buffers, "it has no manifest")
    manifest, is_mapped = bytes(buffers.pop(MANIFEST)), memoryview in map(type, buffers.values())
    return manifest, Members(buffers, opened if is_mapped else None)


def _contents(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    is_usual = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    require(is_usual, "it is compressed, and not by deflate: repack it with no compression")
    with archive.open(member) as stream:
        return stream.read(member.file_size + 1)  # With no bound, it inflates all that there is.


def _view(member: zipfile.ZipInfo, mapped: memoryview | None) -> memoryview | None:
    """A member in the mapping of its file, if it is a large array that can be used there."""
    is_stored = member.compress_type == zipfile.ZIP_STORED
    is_large_array = member.filename.startswith(ARRAYS) and member.file_size >= LEAST_MAPPED_BYTES
    if mapped is None or not (is_stored and is_large_array):
        return None
    lengths = _LOCAL_HEADER.unpack_from(mapped, member.header_offset)
    start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
    return None if start % ALIGNMENT else mapped[start : start + member.file_size]
