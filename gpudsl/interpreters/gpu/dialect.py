"""What differs between the C-family languages. Each string is a `str.format` template."""

from collections.abc import Mapping
from typing import NamedTuple

from gpudsl.passes.capabilities import Capability


class Dialect(NamedTuple):
    """A table of spellings for the printer.

    Attributes:
        suffix: The extension of its source files.
        header: Opens a source, and names the types `i8` to `u64` and `f32`.
        function: The qualifiers of a helper function.
        kernel: Opens a kernel, from `name` and `threads`.
        buffer: A parameter, from `const`, `type`, `name` and `slot`.
        constants: The last parameters, from `struct` and `slot`. The struct's name is `a`.
        device: The address space qualifier of buffers, with a trailing space, or else empty.
        shared: The same for shared memory.
        array: Declares a shared array, aligned to 16 bytes, from `type`, `name` and `size`.
        barrier: The statement that synchronises a block.
        words: A vector of 32-bit words, from its `length` and its `words`.
        operations: Expressions, by an operation's name or by that and a type: `sqrt f32`.
            An `atomic` one is given a pointer, the operand, the address space and the type.
        helpers: Definitions, by the name that code uses. A source has those that it needs.
        abilities: What scalar programs may do. To print, `operations` must spell `long`.
        buffer_barrier: A barrier that also orders accesses to buffers, if `barrier` does not.
    """

    suffix: str
    header: str
    function: str
    kernel: str
    buffer: str
    constants: str
    device: str
    shared: str
    array: str
    barrier: str
    words: str
    operations: Mapping[str, str]
    helpers: Mapping[str, str]
    abilities: frozenset[Capability] = frozenset()
    buffer_barrier: str | None = None
