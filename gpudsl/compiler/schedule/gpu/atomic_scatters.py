"""Emits a scatter whose positions may repeat, with integer atomics, which commute exactly.

If the matrix is small and the updates are many, it is privatised: a block combines its share in
shared memory, and then applies the elements that have changed.
"""

import math

from gpudsl.base.dtypes import I64, U32
from gpudsl.base.integers import ceil_div, next_power_of_two
from gpudsl.compiler.fusion import kernel as k
from gpudsl.compiler.hardware import CodegenTarget
from gpudsl.compiler.loops import ir, monoids
from gpudsl.compiler.loops.builder import Accumulator, Term
from gpudsl.compiler.schedule.gpu.context import BlockContext
from gpudsl.compiler.schedule.gpu.costs import RESIDENT, WAVE
from gpudsl.compiler.schedule.gpu.scan_tiles import vector_lanes

_LEAST_TABLE = 2048  # A smaller matrix is copied to fill this, so that fewer warps contend for one.
_UPDATES_PER_ELEMENT = 4  # Of the table. With fewer, a block would mostly clear and apply it.
_MOST_COUNTED = 1 << 31  # By one block, whose counts have 32 bits.


def emit_atomic_scatter(kernel: k.Kernel, target: CodegenTarget) -> ir.Routine | None:
    """The routine for `kernel`, or None if it has no scatter that needs atomics."""
    return _Emitter(kernel, target).finish("atomic") if kernel.serial_axes(k.Scatter) else None


class _Emitter(BlockContext):
    """A sum of equal terms, as in a histogram, is counted in 32 bits and then multiplied."""

    def __init__(self, kernel: k.Kernel, target: CodegenTarget) -> None:
        super().__init__(kernel, target, target.threads)
        self.scatters = {
            n: x.op for n, x in enumerate(kernel.values) if isinstance(x.op, k.Scatter)
        }
        (value_id, op), *_ = self.scatters.items()
        assert op.combine in ("sum", "min", "max")
        self.op, self.monoid, self.dtype = op, op.combine, kernel.values[value_id].dtype
        term, *others = {kernel.values[x].operands[1] for x in self.scatters}
        is_count = op.combine == "sum" and not others and self.is_uniform(term)
        self.factor = term if is_count else None
        self.table: ir.Shared | None = None

        last = kernel.grid[-1]  # Along a row of the matrix, neighbouring threads are coalesced.
        self.lanes = vector_lanes(kernel, last) if len(kernel.grid) == 1 else 1
        self.counts = {x: kernel.axes[x].extent for x in kernel.grid}
        updates = math.prod(self.counts.values()) * len(self.scatters)
        self.counts[last] = ceil_div(self.counts[last], self.lanes)
        self.layout = f"{self.lanes} adjacent lanes"
        length = max(_LEAST_TABLE, next_power_of_two(op.length * op.stride))
        nbytes, spec = length * (U32 if is_count else self.dtype).itemsize, target.spec
        blocks = updates // (_UPDATES_PER_ELEMENT * length)
        if blocks and nbytes <= spec.shared_bytes:
            blocks = min(blocks, spec.units * RESIDENT // self.threads)
            self.privatised(length, max(blocks, ceil_div(updates, _MOST_COUNTED)))
            return
        with (
            self.grid_stride_loop(math.prod(self.counts.values()), self.threads) as (first, total),
            self.builder.when(first + self.thread < total),
        ):
            self.task(first + self.thread)

    def is_uniform(self, value_id: int) -> bool:
        op, operands, _ = self.kernel.values[value_id]
        moves = isinstance(op, k.ADDRESSED) and op.offset.terms
        return not moves and all(map(self.is_uniform, operands))

    def privatised(self, length: int, blocks: int) -> None:
        b, size = self.builder, self.op.length * self.op.stride
        dtype = self.dtype if self.factor is None else U32
        self.table = table = self.shared("table", dtype, length)
        self.layout += f", a table of {length} in shared memory"
        (identity,) = monoids.identity(b, self.monoid, dtype, I64)
        pitch = b.size("pitch", next_power_of_two(size))
        self.copy = self.divmod(self.thread, WAVE)[0] * pitch & length - 1
        with self.grid_stride_loop(blocks) as (block, count):
            self.barrier()  # Other threads may still be reading the previous table.
            with b.loop(self.thread, length, self.threads) as place:
                b.store(b.access(table, place), identity)
            self.barrier()
            first, total = block * self.threads + self.thread, math.prod(self.counts.values())
            with b.loop(first, b.size("vectors", total), count * self.threads) as task:
                self.task(task)
            self.barrier()
            with b.loop(self.thread, b.size("elements", size), self.threads) as element:
                merged = Accumulator(identity)
                with b.loop(element, length, pitch) as place:
                    own = b.load(b.access(table, place), dtype, 1)
                    merged.set(*monoids.merge(self.monoid, (merged.get(),), (own,)))
                with b.when(merged.get() != identity):
                    self.apply(element, merged.get())

    def apply(self, element: Term, value: Term) -> None:
        """Combines an element of the table into the matrix."""
        if self.factor is not None:
            self.compute([self.factor])
            value = value.convert(self.dtype) * self.terms[self.factor]
        self.atomic(self.builder.access(self.buffer_pointer(self.op.buffer), element), value)

    def task(self, task: Term) -> None:
        self.index |= self.unflatten(task, self.counts)
        last = self.kernel.grid[-1]
        with self.vectorised(last, self.index[last] * self.lanes, self.extent(last), self.lanes):
            self.compute(x for n in self.scatters for x in self.kernel.values[n].operands)
            for value_id, op in self.scatters.items():
                position = self.kernel.values[value_id].operands[0]
                self.terms[position] = self.terms[position].splat(self.lanes)
                self.scatter(value_id, op)

    def combine_into(self, value_id: int, access: ir.Access, lanes: int, value: Term) -> None:
        if self.table is not None:
            b = self.builder
            access = b.access(self.table, self.copy + b.wrap(access.offset))
            value = value if self.factor is None else b.literal(1, U32)
        self.atomic(access, value)

    def atomic(self, access: ir.Access, value: Term) -> None:
        name = "add" if self.monoid == "sum" else self.monoid
        self.builder.emit(ir.Atomic(name, access, value.operand))
