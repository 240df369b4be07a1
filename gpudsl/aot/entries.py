"""`Entry`: a function of a bundle with its specs, which stand for each combination of lengths."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpudsl.base import trees
from gpudsl.base.errors import InvalidArgument, require
from gpudsl.tracing.arguments import Spec, is_leaf
from gpudsl.tracing.dims import MOST_VARIANTS, Dim


class Entry:
    """One function of a bundle, and its arguments as for `explain`, whose specs may have `Dim`s.

    `load(path).unwrap()[name]` gives it back. The name is the function's own by default.
    """

    def __init__(self, f: Callable[..., Any], /, *specs: Any, name: str | None = None) -> None:
        inner = f.func if isinstance(f, functools.partial) else f
        self.f, self.specs = f, specs
        self.name: str = getattr(inner, "__name__", "") if name is None else name

    def __repr__(self) -> str:
        return f"<entry {self.name}>"


def entries_of(f: Any, specs: Sequence[Any]) -> list[Entry]:
    """The entries that the arguments of `build` stand for, checked."""
    if not any(isinstance(x, Entry) for x in (f, *specs)):
        is_many = isinstance(f, list | tuple) and any(isinstance(x, Entry) for x in f)
        require(not is_many, "build takes each Entry as an argument: write build(*entries, ...)")
        entries = [Entry(f, *specs, name=str(getattr(f, "__name__", "function")))]
    else:
        entries = [f, *specs]
        _check_names(entries)
    counts = {x.name: math.prod(map(len, dims_in(x).values())) for x in entries}
    if (total := sum(counts.values())) > MOST_VARIANTS:
        each = ", ".join(f"{count:,} of {name}" for name, count in counts.items())
        raise InvalidArgument(
            f"a bundle has at most {MOST_VARIANTS:,} combinations of lengths, and this would have "
            f"{total:,} ({each}): list fewer, and pad an argument to the next length"
        )
    return entries


def _check_names(entries: Sequence[Any]) -> None:
    names = set[str]()
    for entry in entries:
        if not isinstance(entry, Entry):
            raise InvalidArgument(
                "build takes a function and its specs, or else only entries: "
                f"put the {type(entry).__name__} within an Entry(f, *specs)"
            )
        if not (isinstance(entry.name, str) and entry.name.isidentifier()):
            raise InvalidArgument(
                f"an entry's name is an identifier, not {entry.name!r}: give it one with name="
            )
        is_new = entry.name not in names
        require(is_new, f"two entries are named {entry.name!r}: give one another with name=")
        names.add(entry.name)


def leaves_of(entry: Entry) -> list[Any]:
    """The leaves of an entry's specs, in the order of a trace's arguments."""
    return trees.flatten(entry.specs, is_leaf)[0]


def dims_in(entry: Entry) -> dict[str, tuple[int, ...]]:
    """The lengths of each `Dim` in an entry, by name, in order of first use."""
    found: dict[str, Dim] = {}
    for dim in (x for spec in leaves_of(entry) if isinstance(spec, Spec) for x in spec.shape):
        if isinstance(dim, Dim) and found.setdefault(dim.name, dim) != dim:
            raise InvalidArgument(
                f"{entry.name} has both {found[dim.name]!r} and {dim!r}: equal names are equal "
                "lengths, so give them one list or two names"
            )
    return {name: dim.lengths for name, dim in found.items()}


def combinations(dims: Mapping[str, Sequence[int]]) -> Iterator[dict[str, int]]:
    """Each choice of a length for every name. The last name varies fastest."""
    return (dict(zip(dims, each, strict=True)) for each in itertools.product(*dims.values()))


def specs_at(entry: Entry, lengths: Mapping[str, int]) -> tuple[Any, ...]:
    """The specs of an entry, with these lengths in place of its `Dim`s."""

    def fixed(spec: Spec) -> Spec:
        return Spec([lengths[x.name] if isinstance(x, Dim) else x for x in spec.shape], spec.dtype)

    if not lengths:
        return entry.specs
    leaves, structure = trees.flatten(entry.specs, is_leaf)
    specs: tuple[Any, ...] = trees.unflatten(
        structure, [fixed(x) if isinstance(x, Spec) else x for x in leaves]
    )
    return specs
