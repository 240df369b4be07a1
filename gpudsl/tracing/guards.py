"""Guards: checks that the globals and closure cells which a traced function reads are unchanged.

The names come from bytecode: that of the function, and of every function that it can reach by
name. A guard is checked on each call, so it only compares identities, one for each name.
"""

from __future__ import annotations

import dis
import functools
import numbers
import sys
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from gpudsl.base import trees
from gpudsl.base.cache import Cache
from gpudsl.base.location import is_library_module

V = TypeVar("V")

_UNBOUND = object()


class Wrapper:
    """The base of `jit` functions, by which the layers below them find the plain function."""

    fn: Callable[..., Any]


class _Names(NamedTuple):
    """The names that a code object uses, with those of the code nested in it."""

    globals: set[str]
    cells: set[str]
    attributes: set[str]
    assigned: set[str]
    imports: set[tuple[int, str]]  # The number of leading dots, and the module.


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    names = _Names(set(), set(), set(), set(), set())
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(instructions):
        op = instruction.opname
        if op in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            names.globals.add(instruction.argval)
        elif op in ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"):
            names.cells.add(instruction.argval)
        elif op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            names.attributes.add(instruction.argval)
        elif op in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            names.assigned.add(instruction.argval)
        elif op == "IMPORT_NAME":  # Its operands are two constants: the level, and the names.
            names.imports.add((instructions[position - 2].argval, instruction.argval))
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            pairs: Iterable[Any] = zip(names, _names_in(nested), strict=True)
            for ours, theirs in pairs:
                ours.update(theirs)
    return names


def _content(function: FunctionType | None, key: str | int) -> Any:
    """A global by its name, or a closure cell by its index. A dead function gives a new object."""
    if function is None:
        return object()
    if isinstance(key, str):
        return function.__globals__.get(key, _UNBOUND)
    try:
        return (function.__closure__ or ())[key].cell_contents
    except ValueError:
        return _UNBOUND


def _reader(function: FunctionType, key: str | int) -> Callable[[], Any]:
    """Reads a variable, and holds no scope but a module's: any other may hold the function."""
    module = sys.modules.get(_module_of(function))
    if isinstance(key, str) and getattr(module, "__dict__", None) is function.__globals__:
        return functools.partial(function.__globals__.get, key, _UNBOUND)
    reference = weakref.ref(function)
    return lambda: _content(reference(), key)


def _module_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__", ""))


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _imported(function: FunctionType, level: int, name: str) -> Iterator[object]:
    """The module of an `import` statement in `function`, and its packages, if they are loaded."""
    path = name.split(".") if name else []
    if level:
        package = str(function.__globals__.get("__package__")).rsplit(".", level - 1)[0]
        path = [*package.split("."), *path]
    return (sys.modules.get(".".join(path[:end])) for end in range(1, len(path) + 1))


@functools.cache
def _is_installed(top_level_file: str) -> bool:
    path = Path(top_level_file)
    folder = path.parent.parent if path.stem == "__init__" else path.parent
    return folder.name.endswith("-packages") or any(folder.glob("*.dist-info"))


class _Reads:
    """The variables that the functions reachable from some objects read.

    Attributes:
        found: By its scope's `id` and its name, a reader of each variable, and its value.
        assigned: The names that those functions assign to.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.found: dict[tuple[int, str], tuple[Callable[[], Any], Any]] = {}
        self.assigned: set[str] = set()
        self._attributes = {"__init__", "__post_init__"}
        self._objects: list[Any] = []  # The user's modules, classes and instances.
        self._seen: dict[int, object] = {}
        self._home: set[str] = set()
        functions = self._functions_in(roots)
        self._home |= {_package_of(_module_of(f)) for f in functions}
        while True:
            values = [x for f in functions for x in self._variables(f)]
            values = [x for x in (*values, *self._members()) if id(x) not in self._seen]
            if not values:
                break
            functions = self._functions_in(values)

    def _is_users(self, module: str) -> bool:
        """Whether a module is not installed, or is in the package of a function that was given."""
        if module in sys.builtin_module_names or is_library_module(module):
            return False
        path = getattr(sys.modules.get(_package_of(module)), "__dict__", {}).get("__file__")
        return _package_of(module) in self._home or not (path and _is_installed(str(path)))

    def _functions_in(self, values: Iterable[object]) -> list[FunctionType]:
        """The functions that `values` are or hold, less those that have been seen."""
        functions, pending = [], list(values)
        while pending:
            if id(value := pending.pop()) not in self._seen:
                self._seen[id(value)] = value
                pending += self._parts(value)
                if type(value) is FunctionType:
                    functions.append(value)
        return functions

    def _parts(self, value: Any) -> list[Any]:
        """What `value` holds that may be, or lead to, a function that is called."""
        kind = type(value)
        if kind is FunctionType:
            cells = [_content(value, index) for index in range(len(value.__closure__ or ()))]
            return [value.__defaults__, value.__kwdefaults__, *cells]
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if kind is staticmethod or kind is classmethod:
            return [value.__func__]
        if kind is property:
            return [value.fget]
        if issubclass(kind, functools.partial):
            return [value.func, value.args, value.keywords]
        if issubclass(kind, Wrapper):
            return [value.fn]
        if kind is set or kind is frozenset or kind is deque:
            return list(value)
        if kind is ModuleType:
            if self._is_users(str(vars(value).get("__name__"))):
                self._objects.append(value)
            return []
        is_class = issubclass(kind, type)
        module = str(getattr(value if is_class else kind, "__module__", ""))
        if kind is SimpleNamespace or self._is_users(module):
            self._objects.append(value)
        if is_class:
            return [*value.__bases__, vars(value).get("__call__")]
        children = (trees.split(value) or (None, ()))[1]
        return [kind, *(x for x in children if type(x) not in (int, float, str))]

    def _variables(self, function: FunctionType) -> Iterator[Any]:
        """Records the variables that a function reads, and gives their values."""
        if is_library_module(_module_of(function)):
            return
        names, is_users = _names_in(function.__code__), self._is_users(_module_of(function))
        self.assigned |= names.assigned
        self._attributes |= names.attributes
        for name in names.globals:
            value = self._record(function.__globals__, name, _reader(function, name))
            # A library is followed within its module only, or it could add thousands of names.
            plain = value.fn if issubclass(type(value), Wrapper) else value
            is_sibling = type(plain) is FunctionType and plain.__globals__ is function.__globals__
            if is_users or is_sibling:
                yield value
        for level, name in names.imports if is_users else ():
            yield from _imported(function, level, name)
        for index, name in enumerate(function.__code__.co_freevars):
            if name in names.cells:
                cell = (function.__closure__ or ())[index]
                yield self._record(cell, name, _reader(function, index))

    def _members(self) -> Iterator[Any]:
        """The attributes that some function names. Those of a module are variables too."""
        for owner in self._objects:
            scope = vars(owner) if type(owner).__dictoffset__ else {}
            for name in self._attributes & scope.keys():
                if type(owner) is ModuleType:
                    self._record(scope, name, functools.partial(scope.get, name, _UNBOUND))
                yield scope[name]

    def _record(self, scope: object, name: str, read: Callable[[], Any]) -> Any:
        return self.found.setdefault((id(scope), name), (read, read()))[1]


class _Weak(weakref.ref[Any]):
    """A guard's own weak reference, as opposed to one that is the value of a name."""

    __slots__ = ()


def _held(value: object) -> object:
    try:
        return value if _is_constant(value) else _Weak(value)
    except TypeError:  # Lists, dicts and tuples have no weak references.
        return value


def _is_constant(x: object) -> bool:
    if type(x) is tuple or type(x) is frozenset:
        return all(map(_is_constant, x))
    return x is None or issubclass(type(x), numbers.Number | np.generic | str | bytes | range)


def _is_equal_constant(a: object, b: object) -> bool:
    return _is_constant(a) and _is_constant(b) and trees.exact_key(a) == trees.exact_key(b)


class Guard:
    """The bindings that a trace depends on. Make it before tracing, and `settle` it after.

    Attributes:
        checks: For each name, a function that reads it, and the value that it had.
    """

    def __init__(self, *roots: object) -> None:
        self._roots, self._before = roots, _Reads(roots).found
        self.checks: list[tuple[Callable[[], Any], Any]] = []

    def settle(self) -> None:
        """Leaves out the counters that tracing has rebound, and lets go of all that it can."""
        after = _Reads(self._roots)
        for (scope, name), (read, value) in after.found.items():
            _, old = self._before.get((scope, name), (read, value))
            if old is not value and name in after.assigned:
                if old is not None and old is not _UNBOUND:
                    continue
                old = value  # It was initialised on first use.
            self.checks.append((read, _held(old)))
        self._roots, self._before = (), {}

    def holds(self) -> bool:
        """Whether every name still has its value, or an equal constant."""
        for read, held in self.checks:
            value = read()
            if type(held) is _Weak:
                if value is not held() or value is None:
                    return False
            elif value is not held and not _is_equal_constant(value, held):
                return False
        return True


class _Entry(NamedTuple, Generic[V]):
    value: V
    guard: Guard
    watchers: list[weakref.ref[Any]]


class GuardedCache(Generic[V]):
    """A cache whose entries go when their guards fail, or when an object in their key dies."""

    def __init__(self, capacity: int) -> None:
        self._entries: Cache[_Entry[V]] = Cache(capacity)

    def find(self, key: Hashable) -> V | None:
        """The value under `key`, if it is still valid. If it is not, all that are stale go."""
        if (entry := self._entries.find(key)) is None:
            return None
        if entry.guard.holds():
            return entry.value
        for each, other in self._entries.items():
            if not other.guard.holds():
                self._entries.discard(each)
        return None

    def put(self, key: Hashable, value: V, guard: Guard, mortal: Iterable[object]) -> V:
        """Keeps `value` while `guard` holds, and while each of `mortal` is alive."""
        entries = weakref.ref(self._entries)

        def discard(_: object) -> None:
            if (cache := entries()) is not None:
                cache.discard(key)

        guard.settle()
        self._entries.put(key, _Entry(value, guard, [weakref.ref(x, discard) for x in mortal]))
        return value

    def clear(self) -> None:
        """Forgets everything."""
        self._entries.clear()
