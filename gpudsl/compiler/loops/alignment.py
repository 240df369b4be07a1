"""Finds a power of two that divides an integer term, as known-bits analysis does.

It uses the values of the routine's sizes. Code that relies on the answer differs with it, and so is
not shared with shapes for which it would be wrong.
"""

from gpudsl.compiler.loops import ir
from gpudsl.compiler.loops.builder import Builder, Term

_MOST = 1 << 30  # The answer for 0. Wrapping at 32 bits or more keeps a multiple of this one.
_KEEP_COMMON_FACTORS = "add", "sub", "min", "max", "copy", "convert", "bitcast", "select"


def alignment(term: Term) -> int:
    """A power of two that divides every lane of `term`, whenever it is computed."""
    return _alignment(term.builder, term.operand, {})


def _alignment(b: Builder, operand: ir.Operand, known: dict[ir.Operand, int]) -> int:
    if operand.dtype.kind not in "iu" or operand.dtype.itemsize < 4:
        return 1
    if isinstance(operand, ir.Literal):
        return _lowest_bit(operand.bits)
    if operand not in known:
        known[operand] = _of_register(b, operand, known)
    return known[operand]


def _of_register(b: Builder, register: ir.Register, known: dict[ir.Operand, int]) -> int:
    operation, operands = b.definitions.get(register.number, ("", ()))
    if operation == "argument":
        assert isinstance(operands[0], ir.Literal)
        argument = b.arguments()[operands[0].bits]
        return _lowest_bit(argument.value) if isinstance(argument, ir.SizeArgument) else 1
    if operation not in (*_KEEP_COMMON_FACTORS, "and", "mul", "shr"):
        return 1
    factors = [_alignment(b, x, known) for x in operands[operation == "select" :]]
    if operation == "shr":
        count = operands[1]
        return max(1, factors[0] >> count.bits) if isinstance(count, ir.Literal) else 1
    if operation == "mul":
        return min(factors[0] * factors[1], _MOST)
    return max(factors) if operation == "and" else min(factors)


def _lowest_bit(number: int) -> int:
    return min(number & -number or _MOST, _MOST)
