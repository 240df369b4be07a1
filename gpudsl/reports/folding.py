"""Finds the kernels and scopes that repeat one another, as a model's layers do, and names them.

layer 0/mlp, layer 1/mlp, ... layer 29/mlp    ->    layer 0-29/mlp
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from gpudsl.base.text import format_ranges

_NUMBER = re.compile(r"([0-9]{1,18})")
_STEP = re.compile(r"%[0-9]+")
_MOST_RANGES = 4  # In a name. With more, it gives only the first and the last numbers.


def likeness(summary: str, where: Iterable[str]) -> tuple[str, frozenset[str]]:
    """What the repeats of a kernel have in common, from its summary and its lines.

    That leaves out the numbers of steps, and the order of fused operations: work that all layers
    share, such as a mask, comes earlier in the later ones.
    """
    extents, _, operations = _STEP.sub("%", summary).partition("] ")
    words = sorted(operations.split()) if extents.startswith("[") else [operations]
    return " ".join([extents, *words]), frozenset(where)


def folded_scopes(kernels: Iterable[tuple[str, Hashable]]) -> dict[str, str]:
    """For each scope, one name for it and its repeats, given pairs of a scope and a kernel in it.

    Two scopes are repeats if they differ only in numbers, and have a kernel in common. So `fc1` and
    `fc2` stay apart if their shapes differ, and a first layer joins the rest if any of it is alike.
    """
    leaders: dict[str, str] = {}  # Union-find.
    first_with: dict[Hashable, str] = {}

    def find(scope: str) -> str:
        while leaders.setdefault(scope, scope) != scope:
            leaders[scope] = leaders[leaders[scope]]
            scope = leaders[scope]
        return scope

    for scope, kernel in dict.fromkeys(kernels):
        other = first_with.setdefault((*_NUMBER.split(scope)[::2], kernel), scope)
        leaders[find(scope)] = find(other)
    repeats = defaultdict[str, list[str]](list)
    for scope in leaders:
        repeats[find(scope)].append(scope)
    names = {leader: _name(scopes) for leader, scopes in repeats.items()}
    return {scope: names[find(scope)] for scope in leaders}


def _name(scopes: Sequence[str]) -> str:
    """Their common text, with the range of each number that varies."""
    columns = map(set, zip(*map(_NUMBER.split, scopes), strict=True))
    return "".join(x.pop() if len(x) == 1 else _ranges({*map(int, x)}) for x in columns)


def _ranges(numbers: set[int]) -> str:
    ranges = format_ranges(numbers).split(",")
    return ",".join(ranges if len(ranges) <= _MOST_RANGES else [*ranges[:2], "...", ranges[-1]])
