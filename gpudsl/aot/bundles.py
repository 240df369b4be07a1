"""The bundle format: a zip file of functions, their arrays and code, and a checksummed manifest.

A *variant* is an entry at one combination of its lengths. Variants are numbered entry by entry.
"""

import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gpudsl.aot import archives, functions, signatures
from gpudsl.aot.archives import ARRAYS, Buffer, Members
from gpudsl.aot.backends import Compiled, emitters_in
from gpudsl.aot.functions import Captured, Function
from gpudsl.aot.signatures import Signature, describe
from gpudsl.aot.weights import Weights
from gpudsl.base import record_tables, records, version
from gpudsl.base.errors import GPUError, InvalidArgument, Unsupported, require
from gpudsl.base.files import atomic_file
from gpudsl.base.location import caller
from gpudsl.base.text import format_bytes, printable, table
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.runtime.prebuilt import Built
from gpudsl.tracing.dims import format_choice, format_lengths

VERSION = 2
_FORMAT = "gpudsl bundle"
_BUILT_FIELDS = {
    "target": str,
    "arch": str,
    "profile": dict,
    "plan_version": int,
    "toolchains": dict,
}
_FIELDS = _BUILT_FIELDS | {"gpudsl": str, "emitters": list, "checksums": dict}
_MOST_FILES_SHOWN = 100  # Past that, a summary has a row for each folder.


class Variant(NamedTuple):
    """A function without the data of its `Captured` arrays, and the number of each of those."""

    function: Function
    arrays: tuple[int | None, ...]


class Index(NamedTuple):
    """The root of `index.json`."""

    entries: tuple[Signature, ...]
    kernels: tuple[str, ...]


class Bundle:
    """What `build` gives. It prints as a summary, and `bytes(bundle)` is its file.

    Attributes:
        manifest: The format's version, the target, its hardware profile, the versions of the
            toolchains, each launch's emitter, and the SHA-256 of each of `files`.
        files: The contents of every other member, by name.
    """

    def __init__(self, manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        self.manifest = manifest
        self.files: Mapping[str, bytes] = files if isinstance(files, Members) else Members(files)

    def save(self, path: str | os.PathLike[str]) -> GPUResult[Path]:
        """Writes the file, whole or not at all. Whoever has loaded an older one keeps that."""
        try:
            with atomic_file(path) as file:
                self._write(file)
        except (OSError, TypeError, ValueError, InvalidArgument) as error:
            message = f"the bundle cannot be saved: {error}"
            return GPUFailed(InvalidArgument(message, where=caller()))
        return GPUSuccess(Path(path))

    def __bytes__(self) -> bytes:
        """Members are in order and have no dates, so equal bundles are equal."""
        self._write(buffer := io.BytesIO())
        return buffer.getvalue()

    def _write(self, file: BinaryIO) -> None:
        manifest = json.dumps(self.manifest, indent=1, sort_keys=True).encode()
        members = sorted(members_of(self).buffers().items(), key=lambda member: member[0])
        archives.write(file, {archives.MANIFEST: manifest, **dict(members)})

    def __repr__(self) -> str:
        manifest, emitters = self.manifest, Counter(map(str, self.manifest["emitters"]))
        tools = ", ".join(f"{k} {x}" for k, x in manifest["toolchains"].items())
        rows = [
            *_entry_rows(self),
            ("target", f"{manifest['target']}, {manifest['arch']}"),
            ("format", f"{manifest['version']}, written by gpudsl {manifest['gpudsl']}"),
            ("toolchain", tools or "none"),
            ("launches", ", ".join(f"{n} {name}" for name, n in emitters.items()) or "none"),
        ]
        head = "".join(f"{name:10} {printable(text)}\n" for name, text in rows)
        return f"{head}\n{table(['file', 'size', 'sha256'], _file_rows(self), [1])}"


def _entry_rows(bundle: Bundle) -> Iterator[tuple[str, str]]:
    for signature, first in numbered(signatures_in(bundle)):
        function, dims = variant_in(bundle, first).function, signature.dims
        outputs = (function.graph.steps[x].kind for x in function.graph.outputs)
        result = describe(function.result, outputs)
        yield "function", signature.name + describe(signature.arguments)
        if dims:
            yield "lengths", "; ".join(f"{k} in {format_lengths(x)}" for k, x in dims.items())
            result += f" with {format_choice({name: x[0] for name, x in dims.items()})}"
        yield "result", result


def _file_rows(bundle: Bundle) -> list[list[str]]:
    buffers, groups = members_of(bundle).buffers(), dict[str, list[str]]()
    for name in sorted(buffers):
        is_folded = len(buffers) > _MOST_FILES_SHOWN and "/" in name
        groups.setdefault(name.partition("/")[0] + "/" if is_folded else name, []).append(name)
    return [
        [
            title if title in buffers else f"{title} ({len(names):,})",
            format_bytes(sum(len(buffers[name]) for name in names)),
            bundle.manifest["checksums"].get(title, "")[:12],
        ]
        for title, names in groups.items()
    ]


def numbered(entries: Sequence[Signature]) -> Iterator[tuple[Signature, int]]:
    """Each entry, with the number of its first variant."""
    first = 0
    for signature in entries:
        yield signature, first
        first += math.prod(map(len, signature.dims.values()))


def pack(
    entries: Sequence[Signature], variants: Sequence[Variant], weights: Weights, compiled: Compiled
) -> Bundle:
    """The bundle of some entries. Its arrays are those of `weights`, and not copies."""
    plans, built = compiled
    index = records.dumped(Index(tuple(entries), tuple(built.kernels)))
    files: dict[str, Buffer] = {"index.json": index}
    stored: dict[int, int] = {}  # Numbered by first use, whatever else the pool has.
    for number, ((function, used), plan) in enumerate(zip(variants, plans, strict=True)):
        arrays = tuple(x if x is None else stored.setdefault(x, len(stored)) for x in used)
        files[f"variants/{number}"] = record_tables.written(Variant(function, arrays))
        files[f"plans/{number}"] = plan
    files |= {f"{ARRAYS}{number}": weights[x] for x, number in stored.items()}
    files |= {f"sources/{name}": text for name, text in built.sources.items()}
    files |= {f"binaries/{name}": data for name, data in built.binaries.items()}
    manifest = {"format": _FORMAT, "version": VERSION, "gpudsl": version.VERSION}
    manifest |= {name: getattr(built, name) for name in _BUILT_FIELDS}
    firsts = (plans[first] for _, first in numbered(entries))
    manifest["emitters"] = [x for plan in firsts for x in emitters_in(plan, built)]
    manifest["checksums"] = archives.checksums(files)
    return Bundle(manifest, Members(files))


def members_of(bundle: Bundle) -> Members:
    """`bundle.files`, which can be read with no copy."""
    return bundle.files if isinstance(bundle.files, Members) else Members(bundle.files)


def _member(bundle: Bundle, name: str) -> bytes:
    require(name in bundle.files, f"this bundle is damaged: it has no {name}")
    return bundle.files[name]


def _index(bundle: Bundle) -> Index:
    if bundle.manifest["version"] == 1:
        return Index((signatures.of(variant_in(bundle, 0).function),), ())
    index = records.typed(Index, records.parsed(_member(bundle, "index.json")))
    require(bool(index.entries), "this bundle is damaged: it has no entry")
    for signature in index.entries:
        signatures.check(signature)
    return index


def signatures_in(bundle: Bundle) -> tuple[Signature, ...]:
    """Those of its entries."""
    return _index(bundle).entries


def variant_in(bundle: Bundle, number: int) -> Variant:
    """One of its variants. `build` has validated the graph, so it is not validated again."""
    if bundle.manifest["version"] == 1:  # One function, whose arrays have their inputs' numbers.
        function = functions.read(_member(bundle, "function.json"))
        arrays = (k for k, x in enumerate(function.inputs) if isinstance(x, Captured))
        return Variant(function, tuple(arrays))
    function, numbers = record_tables.read(Variant, _member(bundle, f"variants/{number}"))
    return Variant(functions.with_trusted_calls(function), numbers)


def plan_in(bundle: Bundle, number: int) -> bytes:
    """The table of a variant's plan."""
    return _member(bundle, f"plans/{number}")


def built_in(bundle: Bundle) -> Built | None:
    """Its code. None for version 1, whose plans are older than any that this gpudsl runs."""

    def folder(prefix: str) -> dict[str, bytes]:
        names = (name for name in bundle.files if name.startswith(prefix))
        return {name.removeprefix(prefix): bundle.files[name] for name in names}

    if bundle.manifest["version"] == 1:
        return None
    return Built(
        kernels=list(_index(bundle).kernels),
        sources=folder("sources/"),
        binaries=folder("binaries/"),
        **{name: bundle.manifest[name] for name in _BUILT_FIELDS},
    )


def _opened(file: BinaryIO) -> Bundle:
    try:
        text, files = archives.read(file)
        manifest = records.parsed(text)
        is_ours = isinstance(manifest, dict) and manifest.get("format") == _FORMAT
        require(is_ours, "its manifest is another's")
        if type(found := manifest.get("version")) is int and found > VERSION:
            raise Unsupported(
                f"this bundle is in format {found}, and this gpudsl reads up to {VERSION}"
            )
        has_fields = all(isinstance(manifest.get(name), kind) for name, kind in _FIELDS.items())
        require(has_fields and found in range(1, VERSION + 1), "its manifest is incomplete")
        files.verify(manifest["checksums"])
    except (Unsupported, MemoryError):
        raise
    except Exception as error:  # A damaged zip file can fail in many ways.
        why = error.message if isinstance(error, GPUError) else error
        raise InvalidArgument(f"this is not a bundle, or it is damaged: {why}") from None
    return Bundle(manifest, files)


def parse(data: bytes) -> Bundle:
    """The bundle with these bytes. Raises `InvalidArgument`, or `Unsupported` for a later one."""
    return _opened(io.BytesIO(data))


def read(path: str | os.PathLike[str]) -> Bundle:
    """The bundle in the file at `path`, with its large arrays mapped. It raises as `parse` does."""
    try:
        with Path(path).open("rb") as file:
            return _opened(file)
    except (OSError, TypeError, ValueError) as error:
        raise InvalidArgument(f"a bundle cannot be read: {error}") from None
    except GPUError as error:
        raise type(error)(f"{path}: {error.message}") from None
