"""Prints the loop IR's types, literals and pure operations as C expressions, for one lane."""

import sys
from collections import defaultdict

import numpy as np

from gpudsl.base.dtypes import BOOL, F16, F32, F64, NUMPY_DTYPES, DType, is_float, is_half
from gpudsl.compiler.loops import ir
from gpudsl.interpreters.gpu.dialect import Dialect

# Halves are kept as their bits.
TYPES = defaultdict[DType, str](lambda: "u16")
TYPES |= {x: f"{x.kind}{8 * x.itemsize}" for x in NUMPY_DTYPES if not is_half(x)} | {BOOL: "bool"}

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "shl": "<<", "shr": ">>"}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_MAY_OVERFLOW = {"add", "sub", "mul", "shl"}

# What all dialects have, unless their own table says otherwise.
_OPERATIONS = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()} | {
    "select": "{0} ? {1} : {2}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} < {1} ? {1} : {0}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "floor": "floor({0})",
    "sqrt": "sqrt({0})",
    "fma": "fma({0}, {1}, {2})",
}
for _real in ("f32", "f64"):
    _OPERATIONS |= {f"{x} {_real}": f"{x}_{_real}({{0}}, {{1}})" for x in ("min", "max")}
    _OPERATIONS[f"rem {_real}"] = "fmod({0}, {1})"


def stored_type(dtype: DType) -> str:
    """The type of an element in memory."""
    return "u8" if dtype == BOOL else TYPES[dtype]


def c_string(text: str) -> str:
    """A literal with each byte escaped, so that no tool that reads the source can mistake it."""
    return '"' + "".join(f"\\{x:03o}" for x in ir.c_bytes(text)) + '"'


class ExpressionPrinter:
    """Prints expressions in a dialect. Their operands are names, literals or calls."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.operations = _OPERATIONS | dict(dialect.operations)

    def spell(self, operation: str, dtype: DType, *operands: str) -> str:
        """An operation on operands of `dtype`, from the dialect's table or the shared one."""
        found = self.operations.get(f"{operation} {TYPES[dtype]}") or self.operations[operation]
        return found.format(*operands)

    def literal(self, literal: ir.Literal) -> str:
        """A constant, exactly."""
        bits, dtype, _, _ = literal
        if dtype == BOOL:
            return "true" if bits else "false"
        if dtype in (F32, F64):
            value = np.frombuffer(bits.to_bytes(dtype.itemsize, sys.byteorder), dtype)[0]
            if bits and not np.finfo(dtype).tiny <= abs(value) < np.inf:
                return self.spell("as", dtype, f"{bits:#x}{'u' if dtype == F32 else 'ul'}")
            text = np.format_float_scientific(value, trim="0").removesuffix("e+00")
            text += "f" if dtype == F32 else ""
            return f"({text})" if value < 0 else text
        if dtype.itemsize == 8:
            return f"(({TYPES[dtype]}){bits if abs(bits) < 2**31 else f'{bits % 2**64:#x}ul'})"
        if bits == -(2**31):
            return "(-2147483647 - 1)"
        return f"{bits}u" if TYPES[dtype] == "u32" else f"({bits})" if bits < 0 else str(bits)

    def to_bits(self, x: str, dtype: DType) -> str:
        """An element as an unsigned integer of its size."""
        if dtype in (F32, F64):
            return self.spell("bits", dtype, x)
        unsigned = f"u{8 * dtype.itemsize}"
        return x if TYPES[dtype] == unsigned else f"({unsigned}){x}"

    def from_bits(self, x: str, dtype: DType) -> str:
        """The element in the low bits of an unsigned integer. Any byte but zero is true."""
        if dtype in (F32, F64):
            return self.spell("as", dtype, x)
        return f"(u8)({x}) != 0" if dtype == BOOL else f"({TYPES[dtype]})({x})"

    def pure(self, let: ir.Let, xs: list[str]) -> str:
        """One lane of an operation."""
        operation, target = let.operation, let.target.dtype
        source = let.operands[0].dtype if xs else target
        match operation:
            case "bitcast":
                bits = self.to_bits(xs[0], source)
                return bits if TYPES[target][0] == "u" else self.from_bits(bits, target)
            case "convert" if F16 in (source, target):
                return f"{'from' if source == F16 else 'to'}_half({xs[0]})"
            case "convert":
                return f"({TYPES[target]}){xs[0]}"
            case "mad":  # Every GPU has the instruction.
                operation = "fma"
            case _ if operation in _MAY_OVERFLOW and not is_float(source):
                unsigned = f"u{max(32, 8 * source.itemsize)}"  # Only these wrap around in C.
                xs = xs if TYPES[source] == unsigned else [f"({unsigned}){x}" for x in xs]
        return self.spell(operation, source, *xs)

    def min_max_helper(self, name: str, dtype: DType) -> str:
        """The definition of `min` or `max` for floats: NaN propagates, and -0 is below +0."""
        kind, (beats, sign) = TYPES[dtype], ("<", "<") if name == "min" else (">", ">=")
        wins_tie = f"(i{8 * dtype.itemsize}){self.to_bits('x', dtype)} {sign} 0"
        return (
            f"{self.dialect.function} {kind} {name}_{kind}({kind} x, {kind} y) {{\n"
            f"  return (x == y ? {wins_tie} : x {beats} y || x != x) ? x : y;\n}}"
        )
