"""The bundle format: a zip file of a function, its compiled form, and a checksummed manifest."""

import hashlib
import io
import json
import os
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpudsl.aot import functions
from gpudsl.aot.functions import Captured, Function
from gpudsl.aot.signatures import describe
from gpudsl.base import records, version
from gpudsl.base.errors import GPUError, InvalidArgument, Unsupported, require
from gpudsl.base.files import write_atomically
from gpudsl.base.location import caller
from gpudsl.base.text import format_bytes, printable, table
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.runtime.prebuilt import Built

VERSION = 1
_FORMAT = "gpudsl bundle"
_FIELDS = {
    "gpudsl": str,
    "target": str,
    "arch": str,
    "profile": dict,
    "plan_version": int,
    "toolchains": dict,
    "emitters": list,
    "checksums": dict,
}


class Bundle:
    """What `build` gives. It prints as a summary, and `bytes(bundle)` is its file.

    Attributes:
        manifest: The format's version, the target, its hardware profile, the versions of the
            toolchains, each launch's emitter, and the SHA-256 of each of `files`.
        files: The contents of every other member, by name.
    """

    def __init__(self, manifest: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        self.manifest, self.files = manifest, files

    def save(self, path: str | os.PathLike[str]) -> GPUResult[Path]:
        """Writes the file, whole or not at all."""
        try:
            write_atomically(path, bytes(self))
        except (OSError, TypeError, ValueError) as error:
            message = f"the bundle cannot be saved: {error}"
            return GPUFailed(InvalidArgument(message, where=caller()))
        return GPUSuccess(Path(path))

    def __bytes__(self) -> bytes:
        """Members are in order, with no dates and no compression, so equal bundles are equal."""
        manifest = json.dumps(self.manifest, indent=1, sort_keys=True).encode()
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, data in [("manifest.json", manifest), *sorted(self.files.items())]:
                member = zipfile.ZipInfo(name)
                member.create_system, member.external_attr = 3, 0o644 << 16
                archive.writestr(member, data)
        return buffer.getvalue()

    def __repr__(self) -> str:
        manifest, function = self.manifest, functions.read(self.files["function.json"])
        outputs = (function.graph.steps[x].kind for x in function.graph.outputs)
        emitters = Counter(map(str, manifest["emitters"]))
        rows = {
            "function": function.name + describe(function.arguments),
            "result": describe(function.result, outputs),
            "target": f"{manifest['target']}, {manifest['arch']}",
            "format": f"{manifest['version']}, written by gpudsl {manifest['gpudsl']}",
            "toolchain": ", ".join(f"{k} {x}" for k, x in manifest["toolchains"].items()) or "none",
            "launches": ", ".join(f"{count} {name}" for name, count in emitters.items()) or "none",
        }
        files = [
            [k, format_bytes(len(x)), manifest["checksums"][k][:12]]
            for k, x in sorted(self.files.items())
        ]
        head = "".join(f"{name:10} {printable(text)}\n" for name, text in rows.items())
        return f"{head}\n{table(['file', 'size', 'sha256'], files, [1])}"


def pack(function: Function, built: Built) -> Bundle:
    """The bundle that holds a function and its compiled form."""
    text = functions.written(functions.without_data(function))
    files = {"function.json": text, "plan.json": built.plan}
    for number, source in enumerate(function.inputs):
        if isinstance(source, Captured) and source.data is not None:
            files[f"arrays/{number}"] = source.data
    files |= {f"sources/{name}": text.encode() for name, text in built.sources.items()}
    files |= {f"binaries/{name}": data for name, data in built.binaries.items()}
    manifest = {"format": _FORMAT, "version": VERSION, "gpudsl": version.VERSION}
    manifest |= {name: getattr(built, name) for name in _FIELDS if name in Built._fields}
    manifest["checksums"] = {name: hashlib.sha256(x).hexdigest() for name, x in files.items()}
    return Bundle(manifest, files)


def unpack(bundle: Bundle) -> tuple[Function, Built]:
    """The function in a bundle, and its compiled form."""
    function, files = functions.read(bundle.files["function.json"]), bundle.files
    inputs = [
        source._replace(data=files.get(f"arrays/{number}"))
        if isinstance(source, Captured)
        else source
        for number, source in enumerate(function.inputs)
    ]

    def members_in(folder: str) -> dict[str, bytes]:
        return {k.removeprefix(folder): x for k, x in files.items() if k.startswith(folder)}

    built = Built(
        plan=files["plan.json"],
        sources={k: x.decode(errors="replace") for k, x in members_in("sources/").items()},
        binaries=members_in("binaries/"),
        **{name: bundle.manifest[name] for name in _FIELDS if name in Built._fields},
    )
    return function._replace(inputs=tuple(inputs)), built


def parse(data: bytes) -> Bundle:
    """The bundle with these bytes. Raises `InvalidArgument`, or `Unsupported` for a later one."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            is_stored = all(member.compress_type == zipfile.ZIP_STORED for member in members)
            fits = sum(member.file_size for member in members) <= len(data)
            require(is_stored and fits, "it is compressed")
            files = {member.filename: archive.read(member) for member in members}
        require("manifest.json" in files, "it has no manifest")
        manifest = records.parsed(files.pop("manifest.json"))
        is_ours = isinstance(manifest, dict) and manifest.get("format") == _FORMAT
        require(is_ours, "its manifest is another's")
        if type(found := manifest.get("version")) is int and found > VERSION:
            raise Unsupported(
                f"this bundle is in format {found}, and this gpudsl reads up to {VERSION}"
            )
        has_fields = all(isinstance(manifest.get(name), kind) for name, kind in _FIELDS.items())
        require(has_fields and found == VERSION, "its manifest is incomplete")
        for name in {*files, *manifest["checksums"], "function.json", "plan.json"}:
            digest = hashlib.sha256(files[name]).hexdigest() if name in files else "absent"
            expected = manifest["checksums"].get(name)
            require(digest == expected, f"{name} does not match its checksum")
    except Unsupported:
        raise
    except Exception as error:  # A damaged zip file can fail in many ways.
        why = error.message if isinstance(error, GPUError) else error
        raise InvalidArgument(f"this is not a bundle, or it is damaged: {why}") from None
    return Bundle(manifest, files)


def read(path: str | os.PathLike[str]) -> Bundle:
    """The bundle in the file at `path`. It raises as `parse` does."""
    try:
        return parse(Path(path).read_bytes())
    except (OSError, TypeError, ValueError) as error:
        raise InvalidArgument(f"a bundle cannot be read: {error}") from None
    except GPUError as error:
        raise type(error)(f"{path}: {error.message}") from None
