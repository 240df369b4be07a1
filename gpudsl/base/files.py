"""Atomic file writes: the file appears complete or not at all."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import BinaryIO


@contextlib.contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A temporary file that replaces `path` if the block succeeds. An `OSError` names `path`."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):  # A pipe, a device or a folder.
        with open(path, "wb") as file:
            yield file
        return
    partial = os.path.join(os.path.dirname(target), f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            os.chmod(partial, os.stat(target).st_mode)
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replaces the file at `path` with `data`, atomically."""
    with atomic_file(path) as file:
        file.write(data)
