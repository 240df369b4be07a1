"""Reads and writes `.npy`, `.npz` and `.safetensors`. Nothing here unpickles."""

import json
import math
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from gpudsl.base.casting import Array
from gpudsl.base.dtypes import NUMPY_DTYPES, U8, as_dtype, is_bfloat16
from gpudsl.base.errors import GPUError, InvalidArgument
from gpudsl.base.files import atomic_file

SUFFIXES = (".npy", ".npz", ".safetensors")
_CODES = {f"{x.kind.upper()}{8 * x.itemsize}": x.name for x in NUMPY_DTYPES[1:]}
_CODES |= {"BOOL": "bool", "BF16": "bfloat16"}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def read(path: Path) -> Array | dict[str, Array]:
    """The array, or the named arrays, of a file."""
    suffix = path.suffix.lower()
    with open(path, "rb") as file:
        try:
            if suffix == ".npy":
                return _npy(file, path.stat().st_size)
            return _npz(file) if suffix == ".npz" else _safetensors(file, path.stat().st_size)
        except Exception as error:  # Each parser has its own ways to refuse a file.
            reason = error.message if isinstance(error, GPUError) else str(error).partition("\n")[0]
            raise InvalidArgument(f"{path} cannot be read as {suffix}: {reason}") from None


def _npy(file: Any, size: int) -> Array:
    """Reads one array. The header is checked first, so that a corrupt one allocates nothing."""
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    if (missing := math.prod(shape) * as_dtype(dtype).itemsize + file.tell() - size) > 0:
        raise ValueError(f"it is cut short by {missing:,} bytes")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _npz(file: BinaryIO) -> dict[str, Array]:
    with zipfile.ZipFile(file) as archive:
        members = {x.filename.removesuffix(".npy"): x for x in archive.infolist()}
        return {name: _npy(archive.open(x), x.file_size) for name, x in members.items()}


def _safetensors(file: BinaryIO, size: int) -> dict[str, Array]:
    length = int.from_bytes(file.read(8), "little")
    if not 2 <= length <= min(size - 8, _MAX_HEADER_BYTES):
        raise ValueError("it has no header, or one that is cut short")
    arrays, header = {}, json.loads(file.read(length))
    for name, entry in (member for member in header.items() if member[0] != "__metadata__"):
        if entry["dtype"] not in _CODES:
            raise ValueError(f"{name!r} has the dtype {entry['dtype']}, which gpudsl lacks")
        dtype, (start, stop) = as_dtype(_CODES[entry["dtype"]]), entry["data_offsets"]
        shape = entry["shape"]
        if min([start, *shape]) < 0 or stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the place of {name!r} does not fit its shape")
        if 8 + length + stop > size:
            raise ValueError(f"it is cut short, within {name!r}")
        file.seek(8 + length + start)
        arrays[name] = np.fromfile(file, U8, stop - start).view(dtype).reshape(shape)
    return arrays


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
    with atomic_file(path) as file:
        if suffix == ".npy":
            npy.write_array(file, next(iter(arrays.values())), allow_pickle=False)
        elif suffix == ".npz":
            with zipfile.ZipFile(file, "w") as archive:
                for name, x in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        npy.write_array(member, x, allow_pickle=False)
        else:
            _write_safetensors(file, arrays)


def _write_safetensors(file: BinaryIO, arrays: dict[str, Array]) -> None:
    header, end = {}, 0
    ordered = sorted(arrays.items(), key=lambda pair: -pair[1].itemsize)  # So each is aligned.
    for name, x in ordered:
        code = next(code for code, dtype in _CODES.items() if dtype == x.dtype.name)
        header[name] = {"dtype": code, "shape": x.shape, "data_offsets": [end, end + x.nbytes]}
        end += x.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, x in ordered:
        file.write(x.reshape(-1).view(U8).data)
