"""Describes gpudsl's public surface as JSON, and says where one description breaks another.

The surface is the Python names, the command line and the routes of the compile service.
"""

import contextlib
import dis
import enum
import inspect
import pkgutil
import re
import subprocess
import sys
import types
import typing

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# Special methods that callers pass keywords to. Python passes the others' arguments by position.
TAKE_KEYWORDS = ("__call__", "__array__", "__array_namespace__", "__dlpack__")
# Special methods that construct or copy an object, or that differ between versions of Python.
PLUMBING = re.compile(
    r"__(init|new|post_init|init_subclass|[gs]etstate|reduce|getnewargs|replace|setattr|delattr"
    r"|annotate\w*)__"
)
# These take private objects, so only gpudsl can construct them.
PRIVATE_CONSTRUCTORS = ("Loaded", "Session", "Tensor", "Update")


def default_text(default):
    """Without the address of an object or the private path of a class."""
    return default.__name__ if inspect.isclass(default) else re.sub(r" at 0x\w+", "", repr(default))


def parameters(function):
    """Each parameter as `[name, kind]`, followed by the text of its default if it has one."""
    return [
        [p.name, p.kind.name] + ([] if p.default is p.empty else [default_text(p.default)])
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def own_classes(cls):
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] == "gpudsl"]


def member_names(cls):
    """Public methods, operators and attributes, also those that only `__init__` sets."""
    names = set()
    for base in own_classes(cls):
        names |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(init := vars(base).get("__init__")):
            names |= {op.argval for op in dis.get_instructions(init) if op.opname == "STORE_ATTR"}

    def is_operator(name):
        is_special = name.startswith("__") and not PLUMBING.fullmatch(name)
        return is_special and callable(getattr(cls, name, None))

    return sorted(name for name in names if not name.startswith("_") or is_operator(name))


def describe(path):
    """What is at a dotted path, such as `gpudsl.Tensor.sum`. None if nothing is."""
    parent, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(parent)
        is_member = inspect.isclass(owner)
        found = getattr(owner, name, None) if is_member else pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None
    if is_member:
        return describe_member(owner, name, found)
    if inspect.ismodule(found):
        return {"kind": "module"}
    if typing.get_origin(found) in (types.UnionType, typing.Union, typing.Literal):
        options = [getattr(option, "__name__", option) for option in typing.get_args(found)]
        return {"kind": "union", "options": options}
    if typing.get_origin(found):
        return {"kind": "alias"}
    if inspect.isclass(found) and own_classes(found):
        return describe_class(found)
    if callable(found) and not inspect.isclass(found):
        return {"kind": "function", "parameters": parameters(found)}
    return {"kind": "value", "value": repr(found)}


def describe_member(cls, name, member):
    if name not in member_names(cls):
        return None
    if not inspect.isroutine(member) or not callable(member):
        return {"kind": "attribute"}
    if name.startswith("__") and name not in TAKE_KEYWORDS:
        return {"kind": "operator"}
    return {"kind": "function", "parameters": parameters(member)}


def describe_class(cls):
    entry = {"kind": "class", "abstract": sorted(getattr(cls, "__abstractmethods__", ()))}
    entry["patterns"] = [name for name in getattr(cls, "__match_args__", ()) if name[0] != "_"]
    entry["fields"] = list(getattr(cls, "_fields", ()))
    if not issubclass(cls, enum.Enum) and cls.__name__ not in PRIVATE_CONSTRUCTORS:
        with contextlib.suppress(ValueError):  # It inherits a built-in constructor.
            entry["parameters"] = parameters(cls)
    return entry


def broken_parameters(old, new):
    """Why some call that fitted the `old` parameters would not mean the same with the `new`."""
    slots = [p for p in new if p[1] in POSITIONAL]
    by_keyword = {p[0]: p for p in new if p[1] in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")}
    unmatched = list(new)
    for position, (name, kind, *default) in enumerate(old):
        if kind in POSITIONAL:
            match = slots[position] if position < len(slots) else None
            if kind == "POSITIONAL_OR_KEYWORD" and match != by_keyword.get(name):
                match = None
        elif kind == "KEYWORD_ONLY":
            match = by_keyword.get(name)
        else:
            match = next((p for p in new if p[1] == kind), None)
            if kind == "VAR_POSITIONAL" and len(slots) != position:
                match = None
        if match is None:
            yield f"the parameter {name} is gone, or has moved"
            continue
        unmatched.remove(match)
        if default and match[2:] != default:
            yield f"the default of {name} was {default[0]}"
    for name, kind, *default in unmatched:
        if not default and not kind.startswith("VAR_") and name != "self":  # Python passes that.
            yield f"the new parameter {name} has no default"


def broken(old, new):
    """Why a program written for the `old` description of a name could fail with the `new`."""
    if new is None or new["kind"] != old["kind"]:
        yield f"it is no longer {old['kind']}" if new else "it is gone"
        return
    if "parameters" in old:
        yield from broken_parameters(old["parameters"], new.get("parameters", []))
    if "value" in old and old["value"] != new["value"]:
        yield f"its value was {old['value']}"
    if lost := set(old.get("options", ())) - set(new.get("options", ())):
        yield f"it has lost {sorted(lost)}"
    if old["kind"] == "class":
        if added := set(new["abstract"]) - set(old["abstract"]):
            yield f"a subclass must now define {sorted(added)}"
        if new["patterns"][: len(old["patterns"])] != old["patterns"]:
            yield f"a class pattern matched {old['patterns']}"
        if old["fields"] and new["fields"] != old["fields"]:
            yield f"it unpacked as {old['fields']}"


def commands():
    """For each command, its arguments and options, in the form that `parameters` gives."""
    import typer

    from gpudsl.cli import app

    def entries(parameter):
        default = [] if parameter.required else [repr(parameter.default)]
        if "--workers" in parameter.opts:
            default = ["the host's cores"]
        if parameter.param_type_name == "argument":
            kind = "VAR_POSITIONAL" if parameter.nargs == -1 else "POSITIONAL_ONLY"
            return [[parameter.name, kind, *default]]
        flags = [*parameter.opts, *parameter.secondary_opts]
        value = "" if parameter.is_flag else " VALUE"
        return [[flag + value, "KEYWORD_ONLY", *default] for flag in flags]

    def walk(name, command):
        found = [entry for parameter in command.params for entry in entries(parameter)]
        yield name, sorted(found, key=lambda entry: entry[1] == "KEYWORD_ONLY")
        for word, inner in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {word}", inner)

    return dict(walk("gpudsl", typer.main.get_command(app)))


@contextlib.contextmanager
def service():
    """An HTTP client of a new `gpudsl serve` on loopback."""
    import httpx

    command = [sys.executable, "-P", "-m", "gpudsl", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().removeprefix("serving on ").strip()
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.terminate()


def routes(client):
    """For each route and its status on success, its parameters as `parameters` gives them."""
    return {
        f"{method.upper()} {path} {min(route['responses'])}": [
            [
                p["name"],
                "KEYWORD_ONLY",
                *([] if p["required"] else [str(p["schema"].get("default"))]),
            ]
            for p in route.get("parameters", ())
        ]
        for path, methods in client.get("/openapi.json").json()["paths"].items()
        for method, route in methods.items()
    }
