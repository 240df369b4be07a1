"""Parses a command line's words into a function and its arguments."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from gpudsl.aot import Loaded, load
from gpudsl.base.errors import GPUError, InvalidArgument, require
from gpudsl.cli import arrays
from gpudsl.cli.failures import unwrapped
from gpudsl.tracing.arguments import Spec
from gpudsl.tracing.dims import Dim
from gpudsl.tracing.trace import check_call

_SPEC = re.compile(r"\s*(\w+)\s*\[\s*((?:\w+\s*,\s*)*\w*)\s*\]\s*")
_ENTRY = re.compile(r"(.*\.gpudsl)(?::([^:/]+))?", re.DOTALL)
_LENGTHS = re.compile(r"\s*([0-9]{1,20})\s*(?:\.\.\s*([0-9]{1,20})\s*)?")
_MEMBER = re.compile(r"(.*?\.(?:npz|safetensors)):(.+)", re.IGNORECASE | re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "none": None}


def function_at(name: str) -> Callable[..., Any]:
    """`module:function`, from here or from the path, `file.py:function`, or a bundle's entry."""
    return as_function(object_at(name), name)


def as_function(found: object, name: str) -> Callable[..., Any]:
    """What `object_at(name)` has `found`, if that is a function."""
    if not callable(found):
        module, _, attributes = name.rpartition(":")
        raise InvalidArgument(f"{module} has no function {attributes}")
    return found


def _entry_at(path: str, name: str | None) -> Loaded:
    loaded = unwrapped(load(path))
    if name is None and len(names := list(loaded)) > 1:
        raise InvalidArgument(
            f"{path} has the entries {', '.join(names)}: choose one, as in {path}:{names[0]}"
        )
    return loaded if name is None else loaded[name]


def object_at(name: str) -> Any:
    """Like `function_at`, for an attribute of any type. None if the module has no such thing."""
    # `package.gpudsl:f` is a module's function, unless there is such a file.
    if (entry := _ENTRY.fullmatch(name)) and not (entry[2] and _is_module(entry[1])):
        return _entry_at(entry[1], entry[2])
    module, _, attributes = name.rpartition(":")
    if not module or not attributes:
        raise InvalidArgument(
            f"name the function as module:function or file.py:function, not {name!r}"
        )
    is_file = module.endswith(".py")
    if is_file and not os.path.isfile(module):
        raise InvalidArgument(f"there is no file {module}")
    sys.path.insert(0, os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd())
    try:
        found: Any = _from_file(module) if is_file else importlib.import_module(module)
    except GPUError:
        raise
    except Exception as error:
        raise InvalidArgument(
            f"importing {module} failed: {type(error).__name__}: {error}"
        ) from None
    for attribute in attributes.split("."):
        found = getattr(found, attribute, None)
    return found


def _is_module(name: str) -> bool:
    return not os.path.exists(name) and all(map(str.isidentifier, name.split(".")))


def _from_file(path: str) -> Any:
    spec = importlib.util.spec_from_file_location(Path(path).stem, os.path.abspath(path))
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


def dims_of(words: Iterable[str]) -> dict[str, Dim]:
    """Parses words such as `tokens=1..8,16`, in which a range includes both of its ends."""
    found: dict[str, Dim] = {}
    for word in words:
        name, _, rest = word.partition("=")
        parts = list(map(_LENGTHS.fullmatch, rest.split(",")))
        ranges = [range(int(x[1]), int(x[2] or x[1]) + 1) for x in parts if x]
        if len(ranges) != len(parts) or not all(ranges):
            raise InvalidArgument(f"--dim takes a name and lengths, as in n=1..8,16, not {word!r}")
        dim = Dim(name.strip(), chain.from_iterable(ranges))
        require(dim.name not in found, f"--dim {dim.name} is given twice")
        found[dim.name] = dim
    return found


def _length(word: str, dims: Mapping[str, Dim] | None) -> int | Dim:
    if word.isdecimal():
        return int(word)
    if dims is None:
        raise InvalidArgument(f"only build takes a named length: give a number in place of {word}")
    require(word in dims, f"a spec has the length {word}: list it, as in --dim {word}=1..8")
    return dims[word]


def value_of(word: str, dims: Mapping[str, Dim] | None = None) -> Any:
    """Parses one argument: a file's arrays, `file:member`, a number, a bool, None or a `Spec`.

    The lengths of a spec may be the names of `dims`.
    """
    if Path(word).suffix.lower() in arrays.SUFFIXES:
        return arrays.read(Path(word))
    if member := _MEMBER.fullmatch(word):
        return arrays.read(Path(member[1]), member[2])
    if spec := _SPEC.fullmatch(word):
        return Spec([_length(x, dims) for x in re.findall(r"\w+", spec[2])], spec[1])
    for kind in (int, float, lambda text: _CONSTANTS[text.lower()]):
        try:
            return kind(word)
        except (ValueError, KeyError):
            continue
    raise InvalidArgument(
        f"{word!r} is not a {', '.join(arrays.SUFFIXES)} file, a number or a spec like int8[8,3]"
    )


def arguments_of(words: Iterable[str]) -> tuple[list[Any], dict[str, Any]]:
    """The positional arguments, and the keyword arguments given as `name=value`."""
    args, kwargs = [], {}
    for word in words:
        name, equals, rest = word.partition("=")
        if equals and name.isidentifier() and not os.path.exists(word):
            kwargs[name] = value_of(rest)
        else:
            args.append(value_of(word))
    return args, kwargs


def check_arguments(
    f: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], each: str = "argument"
) -> None:
    """Refuses arguments that `f` does not take, and says which it does. `each` names one."""
    try:
        check_call(f, args, kwargs)
    except InvalidArgument as error:
        signature = inspect.signature(f, follow_wrapped=False)
        bare = [  # An annotation or a default may take hundreds of characters.
            x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else ...)
            for x in signature.parameters.values()
        ]
        takes = str(inspect.Signature(bare)).replace("=Ellipsis", "=...")
        raise InvalidArgument(
            f"{error.message}. It takes {takes}, and was given {len(args) + len(kwargs)} {each}(s)"
        ) from None


def target_of(names: str | None) -> str | list[str] | None:
    """The target for `--on`: one name is exact, and several are in order of preference."""
    if names is None:
        return None
    return [name.strip() for name in names.split(",") if name.strip()] if "," in names else names
