"""A bundle: one zip file with a function, what was built of it, and a manifest of checksums."""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gpudsl.aot import functions
from gpudsl.aot.functions import Captured, Function
from gpudsl.aot.signatures import spelled
from gpudsl.base import records
from gpudsl.base.errors import GPUError, InvalidArgument, Unsupported
from gpudsl.base.files import write_whole
from gpudsl.base.location import caller
from gpudsl.base.text import amount, printable, table
from gpudsl.effects.results import GPUFailed, GPUResult, GPUSuccess
from gpudsl.graph.scalar_validation import require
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
            write_whole(path, bytes(self))
        except (OSError, TypeError, ValueError) as error:
            return GPUFailed(
                InvalidArgument(f"the bundle cannot be saved: {error}", where=caller())
            )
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
        found, function = self.manifest, functions.read(self.files["function.json"])
        emitters = [str(each) for each in found["emitters"]]
        rows = {
            "function": function.name + spelled(function.arguments),
            "result": spelled(
                function.result, (function.graph.steps[x].kind for x in function.graph.outputs)
            ),
            "target": f"{found['target']}, {found['arch']}",
            "format": f"{found['version']}, written by gpudsl {found['gpudsl']}",
            "toolchain": ", ".join(f"{k} {x}" for k, x in found["toolchains"].items()) or "none",
            "launches": ", ".join(f"{emitters.count(x)} {x}" for x in dict.fromkeys(emitters))
            or "none",
        }
        files = [
            [k, amount(len(x)), found["checksums"][k][:12]] for k, x in sorted(self.files.items())
        ]
        head = "".join(f"{name:10} {printable(text)}\n" for name, text in rows.items())
        return f"{head}\n{table(['file', 'size', 'sha256'], files, [1])}"


def packed(function: Function, built: Built) -> Bundle:
    """A bundle of these."""
    files = {
        "function.json": functions.written(functions.without_data(function)),
        "plan.json": built.plan,
    }
    for number, each in enumerate(function.inputs):
        if isinstance(each, Captured) and each.data is not None:
            files[f"arrays/{number}"] = each.data
    files |= {f"sources/{name}": text.encode() for name, text in built.sources.items()}
    files |= {f"binaries/{name}": data for name, data in built.binaries.items()}
    manifest = {"format": _FORMAT, "version": VERSION, "gpudsl": version("gpudsl")}
    manifest |= {name: getattr(built, name) for name in _FIELDS if name in Built._fields}
    manifest["checksums"] = {name: hashlib.sha256(x).hexdigest() for name, x in files.items()}
    return Bundle(manifest, files)


def unpacked(bundle: Bundle) -> tuple[Function, Built]:
    """The reverse."""
    function, files = functions.read(bundle.files["function.json"]), bundle.files
    inputs = [
        each._replace(data=files.get(f"arrays/{number}")) if isinstance(each, Captured) else each
        for number, each in enumerate(function.inputs)
    ]

    def within(folder: str) -> dict[str, bytes]:
        return {k.removeprefix(folder): x for k, x in files.items() if k.startswith(folder)}

    built = Built(
        plan=files["plan.json"],
        sources={name: text.decode(errors="replace") for name, text in within("sources/").items()},
        binaries=within("binaries/"),
        **{name: bundle.manifest[name] for name in _FIELDS if name in Built._fields},
    )
    return function._replace(inputs=tuple(inputs)), built


def opened(data: bytes) -> Bundle:
    """The bundle in a file. Raises `InvalidArgument`, or `Unsupported` for a later version."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            is_plain = all(each.compress_type == zipfile.ZIP_STORED for each in members)
            require(is_plain and sum(x.file_size for x in members) <= len(data), "it is compressed")
            files = {each.filename: archive.read(each) for each in members}
        require("manifest.json" in files, "it has no manifest")
        manifest = records.parsed(files.pop("manifest.json"))
        require(
            isinstance(manifest, dict) and manifest.get("format") == _FORMAT,
            "its manifest is another's",
        )
        if type(found := manifest.get("version")) is int and found > VERSION:
            raise Unsupported(
                f"this bundle is in format {found}, and this gpudsl reads up to {VERSION}"
            )
        is_whole = all(isinstance(manifest.get(name), kind) for name, kind in _FIELDS.items())
        require(is_whole and found == VERSION, "its manifest is incomplete")
        for name in {*files, *manifest["checksums"], "function.json", "plan.json"}:
            digest = hashlib.sha256(files[name]).hexdigest() if name in files else "absent"
            require(
                digest == manifest["checksums"].get(name), f"{name} does not match its checksum"
            )
    except Unsupported:
        raise
    except Exception as error:  # A damaged zip file can fail in many ways.
        why = error.message if isinstance(error, GPUError) else error
        raise InvalidArgument(f"this is not a bundle, or it is damaged: {why}") from None
    return Bundle(manifest, files)


def read(path: str | os.PathLike[str]) -> Bundle:
    """The same, from a path."""
    try:
        return opened(Path(path).read_bytes())
    except (OSError, TypeError, ValueError) as error:
        raise InvalidArgument(f"a bundle cannot be read: {error}") from None
    except GPUError as error:
        raise type(error)(f"{path}: {error.message}") from None
