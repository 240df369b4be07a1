import numpy as np

from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Accumulator, Builder
from gpudsl.compiler.loops.scalars import DIVISIONS, RULES
from gpudsl.graph.scalar_ops import LOWERED_OPS, SCALAR_OPS


def test_every_scalar_operation_has_a_rule():
    assert {*RULES, *DIVISIONS} == SCALAR_OPS.keys() | LOWERED_OPS.keys()


def test_pure_operations_are_hoisted_and_shared():
    b = Builder()
    length, total = b.size("length", 10), Accumulator(b.literal(0))
    memory = ir.Buffer(b.argument("out", ir.BufferArgument(0, 0)))
    with b.loop(0, length) as i, b.when(i < 5):
        total.set(total.get() + (length * 2 + i) + length * 2)
    access = ir.Access(memory, b.literal(0).operand, b.literal(1).operand)
    b.emit(ir.Store(access, total.get().convert(np.dtype("f4")).operand))
    assert str(b.finish(1, "test")).splitlines() == [
        "r0: int64 = argument(0)",
        "r1: int64 := 0",
        "r5: int64 = mul(r0, 2)",
        "for r2 in range(0, r0, 1):",
        "  r3: bool = lt(r2, 5)",
        "  r6: int64 = add(r5, r2)",
        "  if r3:",
        "    r4: int64 = copy(r1)",
        "    r7: int64 = add(r4, r6)",
        "    r8: int64 = add(r7, r5)",
        "    r1: int64 := r8",
        "r9: int64 = copy(r1)",
        "r10: float32 = convert(r9)",
        "argument1[0 by 1] = r10",
    ]
