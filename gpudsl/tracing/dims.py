"""`Dim`: a named length in a `Spec`, which stands for each of a list."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, islice

from gpudsl.base.errors import InvalidArgument, InvalidShape
from gpudsl.tensor.arguments import integer

MOST_VARIANTS = 1024  # The combinations of lengths in one bundle, over all of its entries.


class Dim:
    """A length in a `Spec` that is any of `lengths`, such as `Dim("tokens", range(1, 65))`.

    `build` compiles a function for every combination of its `Dim`s. Among the arguments of one
    function, equal names are equal lengths.

    Attributes:
        name: An identifier.
        lengths: In ascending order, once each.
    """

    __slots__ = ("_lengths", "_name")

    def __init__(self, name: str, lengths: Iterable[int]) -> None:
        if not (isinstance(name, str) and name.isidentifier()):
            raise InvalidArgument(f"a Dim's name is an identifier, such as 'batch', not {name!r}")
        try:
            given = list(islice(lengths, MOST_VARIANTS + 1))
        except TypeError:
            raise InvalidArgument(
                f"Dim {name!r} takes a list or a range of lengths, not {lengths!r}"
            ) from None
        if not 1 <= len(given) <= MOST_VARIANTS:
            count = "more" if given else "none"
            raise InvalidArgument(f"Dim {name!r} takes 1 to {MOST_VARIANTS:,} lengths, not {count}")
        self._name = name
        self._lengths = tuple(sorted({integer(f"a length of Dim {name!r}", x) for x in given}))
        if self._lengths[0] < 0:
            raise InvalidShape(f"Dim {name!r} has the negative length {self._lengths[0]}")

    @property
    def name(self) -> str:
        """What messages and `gpudsl inspect` call it."""
        return self._name

    @property
    def lengths(self) -> tuple[int, ...]:
        """Those that it may have."""
        return self._lengths

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and (self.name, self.lengths) == (other.name, other.lengths)

    def __hash__(self) -> int:
        return hash((self.name, self.lengths))

    def __reduce__(self) -> tuple[object, ...]:
        return Dim, (self.name, self.lengths)

    def __repr__(self) -> str:
        whole = range(self.lengths[0], self.lengths[-1] + 1)
        is_range = len(self.lengths) > 2 and len(self.lengths) == whole.stop - whole.start
        return f"Dim({self.name!r}, {whole if is_range else list(self.lengths)})"


def format_lengths(lengths: Sequence[int]) -> str:
    """Ascending lengths in short, as in `1..8, 16, 32`."""
    runs = ([x for _, x in run] for _, run in groupby(enumerate(lengths), lambda x: x[1] - x[0]))
    return ", ".join(f"{x[0]}..{x[-1]}" if len(x) > 2 else ", ".join(map(str, x)) for x in runs)


def format_choice(lengths: Mapping[str, int]) -> str:
    """A length for each of some names, as in `batch=4, tokens=7`."""
    return ", ".join(f"{name}={length}" for name, length in lengths.items())
