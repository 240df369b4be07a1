"""Writes `fixtures/` from commit 701d89e. Those files stand for what users hold: never edit them.

    git worktree add RELEASE 701d89e && pip install --no-deps --target SITE ./RELEASE
    PYTHONPATH=SITE:. python -P -m tests.released.record RELEASE

It needs the `dev` extra, and hipcc.
"""

import ast
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path

import gpudsl as gd
from gpudsl import aot
from tests.released import programs, surface

FIXTURES = Path(__file__).with_name("fixtures")
# Target, architecture, toolchain and function of each bundle.
BUNDLES = [
    ("llvm", "x86-64", None, "everything"),
    ("llvm", "aarch64", None, "composites"),
    ("cuda", "sm_90", "nvrtc", "everything"),
    ("metal", "apple7", "none", "everything"),
    ("opencl", "generic", "none", "everything"),
    ("hip", "gfx90a", None, "indexing"),
]


def exported(module):
    """Its `__all__`, or else the public names that it defines."""
    if hasattr(module, "__all__"):
        return module.__all__
    names = []
    for statement in ast.parse(inspect.getsource(module)).body:
        targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
        names += [getattr(target, "id", None) or getattr(target, "name", "_") for target in targets]
    return [name for name in names if not name.startswith("_")]


def documented(release):
    """The paths that the reference lists, and those that the manual and the tutorials import."""
    listed = re.findall(r"^::: (\S+)", (release / "docs/reference.md").read_text(), re.MULTILINE)
    for entry in [*listed, "interpreters"]:
        path = entry if entry.startswith("gpudsl") else f"gpudsl.{entry}"
        if inspect.ismodule(found := pkgutil.resolve_name(path)):
            yield from (f"{path}.{name}" for name in exported(found))
        else:
            yield path
    pages = [release / "README.md", *release.glob("docs/**/*.md"), *release.glob("tutorials/*.py")]
    for page in sorted(pages):
        for module, names in re.findall(r"from (gpudsl\S*) import ([\w, ]+)", page.read_text()):
            yield from (f"{module}.{name.strip()}" for name in names.split(","))


def names(release):
    """A class is described at its first path, and is `same_as` that at any other."""
    entries, first_paths = {}, {}
    for path in dict.fromkeys(documented(release)):
        entries[path] = entry = surface.describe(path)
        if path.endswith(".RULES"):  # A tutorial patches it. What it holds is private.
            del entry["value"]
        if entry["kind"] == "class":
            cls = pkgutil.resolve_name(path)
            if first_paths.setdefault(cls, path) != path:
                entries[path] = {"kind": "class", "same_as": first_paths[cls]}
                continue
            members = (f"{path}.{name}" for name in surface.member_names(cls))
            entries |= {member: surface.describe(member) for member in members}
    for cls, path in first_paths.items():
        foreign = [base for base in cls.__mro__[:-1] if base.__module__ in ("builtins", "enum")]
        entries[path]["bases"] = [first_paths[b] for b in cls.__mro__[1:] if b in first_paths]
        entries[path]["bases"] += [f"{base.__module__}.{base.__name__}" for base in foreign]
    return entries


def write(name, entries):
    """One line for each entry."""
    lines = (f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
    (FIXTURES / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(release):
    if Path(gd.__file__).is_relative_to(Path(__file__).parents[2]):
        sys.exit("this is the checkout's gpudsl: put the release first on PYTHONPATH")
    write("names.json", names(release))
    write("commands.json", surface.commands())
    with surface.service() as client:
        write("routes.json", surface.routes(client))
    outcomes = {}
    for name, f in programs.FUNCTIONS.items():
        text = aot.serialize(f, *programs.calls(name)["good"]).unwrap()
        if name != "everything":  # The bundles hold that one.
            (FIXTURES / f"{name}.function.json").write_bytes(text)
        loaded = aot.deserialize(text, "cpu").unwrap()
        for call, arguments in programs.calls(name).items():
            outcomes[f"{name}: {call}"] = programs.flatten(loaded(*arguments))
    write("outcomes.json", outcomes)
    for target, arch, toolchain, name in BUNDLES:
        f, arguments = programs.FUNCTIONS[name], programs.calls(name)["good"]
        bundle = gd.build(f, *arguments, target=target, arch=arch, toolchain=toolchain).unwrap()
        bundle.save(FIXTURES / f"{name}.{target}.{arch}.gpudsl").unwrap()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
