"""What the emitters of row kernels share: the parts of such a kernel, and an FFT's butterfly."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gpudsl.base.dtypes import DType
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.fusion.affine import Affine
from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Term
from gpudsl.compiler.loops.butterflies import Complex, dft
from gpudsl.compiler.schedule.context import EmitterContext

_CONTIGUOUS = 2  # The largest stride that counts as such: that of the parts of complex numbers.


class Phase(NamedTuple):
    """The prologue of some operands, or the epilogue: loops over `axes` that compute `roots`.

    `offsets` are those of its accesses to buffers.
    """

    axes: tuple[int, ...]
    roots: tuple[int, ...]
    offsets: tuple[Affine, ...]

    def contiguity(self, axis: int) -> int:
        """How many more of its accesses are contiguous along `axis` than jump along it."""
        strides = (abs(offset.stride(axis)) for offset in self.offsets)
        return sum(1 if stride <= _CONTIGUOUS else -1 for stride in strides if stride)


class RowKernel(NamedTuple):
    """A kernel that is built around a `RowTable`.

    Attributes:
        operands: The values of the table's operands.
        batch: The axes of the grid that count rows.
        prologues: For the operands that have rows. Those of one shape share one.
        lookups: The offset in its row of each value that the epilogue takes from the result.
    """

    table: k.RowTable
    dtype: DType
    operands: tuple[int, ...]
    batch: tuple[int, ...]
    prologues: tuple[Phase, ...]
    epilogue: Phase
    lookups: dict[int, Affine]

    def shared(self, context: EmitterContext, number: int, position: Term) -> Term:
        """An element of an operand that is a vector, and the same for all rows."""
        context.index[self.table.operand_axes[number][0]] = position
        context.compute([self.operands[number]])
        return context.terms[self.operands[number]]


def find_rows(kernel: k.Kernel) -> RowKernel | None:
    """The parts of `kernel`, if it has a `RowTable`."""
    found = next((x for x in kernel.values if isinstance(x.op, k.RowTable)), None)
    if found is None:
        return None
    table, operands, dtype = found
    assert isinstance(table, k.RowTable)
    lookups = {n: x.op.offset for n, x in enumerate(kernel.values) if isinstance(x.op, k.Lookup)}
    within = {axis for offset in lookups.values() for axis, _ in offset.terms}

    def phase(axes: Iterable[int], roots: Iterable[int], writes: Sequence[k.Write] = ()) -> Phase:
        roots = tuple(roots)
        ops = (kernel.values[x].op for x in needed_for(kernel, roots))
        reads = (op.offset for op in ops if isinstance(op, k.Read | k.Gather))
        return Phase(tuple(axes), roots, (*reads, *(write.offset for write in writes)))

    own = list(zip(table.operand_axes, operands, strict=True))[: table.batched]
    prologues = [phase(axes, (x for y, x in own if y == axes)) for axes in dict(own)]
    results = (write.value for write in kernel.writes)
    epilogue = phase((x for x in kernel.grid if x in within), results, kernel.writes)
    batch = tuple(axis for axis in kernel.grid if axis not in within)
    return RowKernel(table, dtype, operands, batch, tuple(prologues), epilogue, lookups)


def needed_for(kernel: k.Kernel, roots: Iterable[int], known: Iterable[int] = ()) -> list[int]:
    """The values that `roots` need, in order, as far back as the lookups and those `known`."""
    needed, known = set(roots), set(known)
    for value_id, (op, operands, _) in reversed(list(enumerate(kernel.values))):
        if value_id in needed and value_id not in known and not isinstance(op, k.Lookup):
            needed.update(operands)
    return sorted(needed - known)


def lookup_offset(context: EmitterContext, rows: RowKernel, value_id: int) -> Term:
    """Where a lookup is in its row, in the first lane. A speculative one is clamped."""
    offset, b = rows.lookups[value_id], context.builder
    position = context.position(offset, ("lookup", value_id))
    low, high = offset.bounds(context.kernel.axes)
    if low >= 0 and high < rows.table.size:
        return position
    return position.apply("min", b.size("last in a row", rows.table.size - 1)).apply("max", 0)


def butterfly(
    context: EmitterContext,
    rows: RowKernel,
    places: Sequence[Callable[[int], ir.Access]],
    lanes: int,
    root: Term | None,
) -> None:
    """Transforms values in place. Each of `places` gives the access to a part of one.

    Value `t` is first multiplied by the root of unity at `t * root`.
    """
    b, xs = context.builder, []
    for t, place in enumerate(places):
        x = Complex(*(b.load(place(part), rows.dtype, lanes) for part in (0, 1)))
        if t and root is not None:
            x = x.times(*(rows.shared(context, 3, root * (2 * t) + part) for part in (0, 1)))
        xs.append(x)
    for place, y in zip(places, dft(xs), strict=True):
        for part, value in enumerate(y):
            b.store(place(part), value)
