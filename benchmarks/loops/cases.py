"""What the kernels share: how one is declared and called, its inputs, and the check of a result."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any
MID = (slice(1, -1),) * 2
_TOLERANCES = {"float32": 1e-5, "float64": 1e-10}


class Case(NamedTuple):
    """A pure `function(xp, *make_args())`, where `xp` has the array functions and `fori_loop`.

    `make_args` may be given a size. The arrays come first, and the Python numbers are static.
    """

    make_args: Callable[..., tuple[Any, ...]]
    function: Callable[..., Any]

    @property
    def has_loop(self) -> bool:
        return "fori_loop" in self.function.__code__.co_names

    def bind(self, xp: Any, args: tuple[Any, ...]) -> tuple[Callable[..., Any], list[Array]]:
        """A function of arrays alone, and the arrays among `args`."""
        arrays = [x for x in args if isinstance(x, np.ndarray)]
        static = args[len(arrays) :]
        return lambda *xs: self.function(xp, *xs, *static), arrays


class Cases(dict[str, Case]):
    """Kernels by name."""

    def case(self, make_args: Callable[..., tuple[Any, ...]]) -> Callable[[Any], Any]:
        """A decorator that adds a kernel."""

        def register(f: Any) -> Any:
            self[f.__name__] = Case(make_args, f)
            return f

        return register


def noise(*shapes: Any, dtype: Any = np.float64, low: float = 0.0) -> tuple[Array, ...]:
    """Arrays of those shapes, uniform from `low` to `low + 1`."""
    rng = np.random.default_rng(2026)
    return tuple(rng.random(shape, dtype) + dtype(low) for shape in shapes)


def integers(low: int, high: int, *shapes: Any) -> tuple[Array, ...]:
    """int32 arrays of those shapes, uniform from `low` to `high - 1`."""
    rng = np.random.default_rng(2026)
    return tuple(rng.integers(low, high, shape, np.int32) for shape in shapes)


def dominant(n: int) -> Array:
    """Symmetric and positive definite, so it needs no pivoting."""
    (a,) = noise((n, n), low=-0.5)
    return a + a.T + n * np.eye(n)


def neighbours(a: Array) -> tuple[Array, ...]:
    """Centre, west, east, south and north of each inner cell."""
    return a[1:-1, 1:-1], a[1:-1, :-2], a[1:-1, 2:], a[:-2, 1:-1], a[2:, 1:-1]


def as_arrays(result: Any) -> list[np.ndarray]:
    """A kernel's result, which is one value or a tuple of them, as NumPy arrays."""
    return [np.asarray(x) for x in (result if isinstance(result, tuple | list) else [result])]


def agree(got: Any, expected: Any) -> bool:
    """Whether two results have equal integers, and floats that differ only by rounding.

    An error is relative to the largest element of its array, and NaN agrees with nothing.
    """

    def is_close(x: np.ndarray, y: np.ndarray) -> bool:
        if x.shape != y.shape or y.dtype.kind != "f":
            return np.array_equal(x, y)
        return x.dtype == y.dtype and abs(x - y).max() <= _TOLERANCES[y.dtype.name] * abs(y).max()

    xs, ys = as_arrays(got), as_arrays(expected)
    return len(xs) == len(ys) and all(map(is_close, xs, ys))
