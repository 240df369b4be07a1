"""Reads and writes `.npy`, `.npz` and `.safetensors`. Nothing here unpickles."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
from numpy.lib import format as npy

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import BOOL, C128, NUMPY_DTYPES, as_dtype, is_bfloat16
from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.base.files import atomic_file

SUFFIXES = (".npy", ".npz", ".safetensors")
_SAFETENSORS_DTYPES = {
    f"{x.kind.upper()}{8 * x.itemsize}": x.name for x in NUMPY_DTYPES if x not in (BOOL, C128)
}
_SAFETENSORS_DTYPES |= {"BOOL": "bool", "BF16": "bfloat16"}
_MOST_NAMES_SHOWN = 12


def read(path: Path, member: str | None = None) -> Array | dict[str, Array]:
    """The array, or the named arrays, of a file. With `member`, only that one is read."""
    suffix = path.suffix.lower()
    with open(path, "rb") as file:
        if suffix == ".npy":
            with _reading(str(path)):
                return _checked(np.load(_starting_with(file, npy.MAGIC_PREFIX)))
        if suffix == ".npz":
            with _reading(str(path)):
                zipped = np.load(_starting_with(file, b"PK"))
            with zipped:
                return _members(path, zipped.files, zipped.__getitem__, member)
        with _reading(str(path)):
            mapped: Any = safetensors.safe_open(path, framework="numpy")
        with mapped:
            return _members(path, mapped.keys(), lambda name: _tensor(mapped, name), member)


def _members(
    path: Path, names: list[str], get: Callable[[str], object], member: str | None
) -> Array | dict[str, Array]:
    def one(name: str) -> Array:
        with _reading(f"{path}:{name}"):
            return _checked(get(name))

    if member is None:
        return {name: one(name) for name in names}
    if member not in names:
        more = len(names) - _MOST_NAMES_SHOWN
        listed = ", ".join(names[:_MOST_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)
        raise InvalidArgument(f"{path} has no array {member!r}; it has: {listed or 'none'}")
    return one(member)


def _tensor(file: Any, name: str) -> object:
    code = file.get_slice(name).get_dtype()
    if code not in _SAFETENSORS_DTYPES:
        raise InvalidArgument(f"it has the dtype {code}, which gpudsl lacks")
    as_dtype(_SAFETENSORS_DTYPES[code])  # NumPy knows bfloat16 only once this has loaded it.
    return file.get_tensor(name)


def _starting_with(file: BinaryIO, magic: bytes) -> BinaryIO:
    """Refuses a file in another format, which `np.load` would report as a pickle."""
    if file.read(len(magic)) != magic:
        raise InvalidArgument("it is empty, or is not in the format that its suffix names")
    file.seek(0)
    return file


def _checked(found: object) -> Array:
    if not isinstance(found, np.ndarray):  # A zip archive can hold any file.
        raise InvalidArgument("it is not an array")
    as_dtype(found.dtype)
    return found


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """Turns each reader's own ways to refuse a file into one line that names the cause."""
    try:
        yield
    except Exception as error:
        detail = str(error).partition("\n")[0][:200]
        if isinstance(error, GPUError):
            reason = error.message
        elif detail.startswith("Object arrays"):
            reason = "it holds pickled objects, which are never loaded"
        elif isinstance(error, MemoryError):
            reason = f"it is damaged, or too large for memory ({detail})"
        else:
            reason = f"it is damaged or cut short ({detail})"
        raise InvalidArgument(f"{what} cannot be read: {reason}") from None


def check_suffix(path: Path) -> None:
    """Refuses an output path with an unknown suffix, or in a folder that does not exist."""
    if path.suffix.lower() not in SUFFIXES:
        raise InvalidArgument(f"{path} must end in one of {', '.join(SUFFIXES)}")
    if not path.parent.is_dir():
        raise InvalidArgument(f"{path} cannot be written: there is no folder {path.parent}")


def write(path: Path, arrays: dict[str, Array]) -> None:
    """Writes the arrays atomically, in the format that the suffix names."""
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(arrays) != 1:
        raise InvalidArgument(
            f"{path} holds one array, not {len(arrays)}: use .npz or .safetensors"
        )
    if suffix != ".safetensors" and any(is_bfloat16(x.dtype) for x in arrays.values()):
        raise InvalidArgument(f"{suffix} has no bfloat16: use .safetensors")
    if suffix == ".safetensors" and any(x.dtype == C128 for x in arrays.values()):
        raise InvalidArgument(f"{suffix} has no complex128: use .npz, or convert it to complex64")
    with atomic_file(path) as file:
        if suffix == ".npy":
            npy.write_array(file, next(iter(arrays.values())), allow_pickle=False)
        elif suffix == ".npz":
            with zipfile.ZipFile(file, "w") as archive:
                for name, x in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        npy.write_array(member, x, allow_pickle=False)
        else:
            row_major = {name: np.asarray(x, order="C") for name, x in arrays.items()}
            file.write(safetensors.numpy.save(row_major))
