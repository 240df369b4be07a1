"""Prints the loop IR's types, literals and pure operations as LLVM IR."""

import struct
from collections import defaultdict
from collections.abc import Iterable

from gpudsl.base.dtypes import BOOL, F16, F32, F64, NUMPY_DTYPES, DType, is_float
from gpudsl.compiler.loops import ir

# Halves are kept as their bits: LLVM's own types would call helpers that a process may not have.
_SCALARS = defaultdict[DType, str](lambda: "i16")
_SCALARS |= {x: f"i{8 * x.itemsize}" for x in NUMPY_DTYPES}
_SCALARS |= {BOOL: "i1", F32: "float", F64: "double"}

# The instruction for floats, signed integers and unsigned ones. `@` marks an intrinsic.
_OPERATIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "min": ("@minimum", "@smin", "@umin"),
    "max": ("@maximum", "@smax", "@umax"),
    "neg": ("fneg", "", ""),
    "abs": ("@fabs", "", ""),
    "sqrt": ("@sqrt", "", ""),
    "floor": ("@floor", "", ""),
    "fma": ("@fma", "", ""),
    "mad": ("@fmuladd", "", ""),
}


def vector_of(scalar: str, lanes: int) -> str:
    """The type with `lanes` of `scalar`."""
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def type_of(operand: ir.Operand) -> str:
    """The type of a register or literal."""
    return vector_of(_SCALARS[operand.dtype], operand.lanes)


def stored_type(dtype: DType) -> str:
    """The type of an element in memory."""
    return "i8" if dtype == BOOL else _SCALARS[dtype]


def suffix(scalar: str, lanes: int) -> str:
    """A type as it is mangled in an intrinsic's name, such as `v8f32`."""
    element = {"float": "f32", "double": "f64"}.get(scalar, scalar)
    return f"v{lanes}{element}" if lanes > 1 else element


def numbers(scalar: str, values: Iterable[int]) -> str:
    """A vector of integer constants."""
    return "<" + ", ".join(f"{scalar} {x}" for x in values) + ">"


def literal(operand: ir.Literal) -> str:
    """A constant. LLVM spells every float as the bits of a double."""
    bits = operand.bits
    if operand.dtype == F32:
        (value,) = struct.unpack("<f", struct.pack("<I", bits))
        (bits,) = struct.unpack("<Q", struct.pack("<d", value))
    text = f"0x{bits:016X}" if is_float(operand.dtype) else str(bits)
    return text if operand.lanes == 1 else f"splat ({_SCALARS[operand.dtype]} {text})"


class Function:
    """Collects the instructions of one function, and the declarations that they need."""

    def __init__(self, *, is_x86: bool) -> None:
        self._is_x86 = is_x86
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}

    def declare(self, text: str) -> None:
        """Adds a declaration or a definition to the module, once."""
        self.declarations[text] = None

    def emit(self, instruction: str) -> None:
        """Appends an instruction that has no result."""
        self.lines.append(f"  {instruction}")

    def value(self, instruction: str) -> str:
        """Appends an instruction, and gives the name of its result."""
        name = f"%v{len(self.lines)}"
        self.emit(f"{name} = {instruction}")
        return name

    def call(self, result: str, name: str, arguments: list[tuple[str, str]]) -> str:
        """The instruction that calls an intrinsic with these types and values."""
        self.declare(f"declare {result} @llvm.{name}({', '.join(t for t, _ in arguments)})")
        return f"call {result} @llvm.{name}({', '.join(f'{t} {x}' for t, x in arguments)})"

    def shuffle(self, kind: str, x: str, order: Iterable[int], y: str = "poison") -> str:
        """Picks lanes from two vectors of type `kind`."""
        order = list(order)
        mask = f"<{len(order)} x i32> {numbers('i32', order)}"
        return self.value(f"shufflevector {kind} {x}, {kind} {y}, {mask}")

    def splat(self, scalar: str, lanes: int, x: str) -> str:
        """`x` in every lane."""
        kind = vector_of(scalar, lanes)
        first = self.value(f"insertelement {kind} poison, {scalar} {x}, i32 0")
        mask = f"<{lanes} x i32> zeroinitializer"
        return self.value(f"shufflevector {kind} {first}, {kind} poison, {mask}")

    def pure(self, let: ir.Let, xs: list[str]) -> str:
        """The result of an operation on the operands named `xs`."""
        target, scalar = let.target, _SCALARS[let.target.dtype]
        if let.operation == "ramp":
            return numbers(scalar, range(target.lanes))
        source = let.operands[0]
        kind, result = type_of(source), type_of(target)
        match let.operation:
            case "copy":
                return xs[0]
            case "any":
                bits = self.value(f"bitcast {kind} {xs[0]} to i{source.lanes}")
                return self.value(f"icmp ne i{source.lanes} {bits}, 0")
            case "first":
                mask = f"i{source.lanes}"
                bits = self.value(f"bitcast {kind} {xs[0]} to {mask}")
                zeros = self.value(self.call(mask, f"cttz.{mask}", [(mask, bits), ("i1", "false")]))
                return zeros if mask == result else self.value(f"zext {mask} {zeros} to {result}")
            case "splat":
                return self.splat(scalar, target.lanes, xs[0])
            case "lanes" if target.lanes == 1:
                return self.value(f"extractelement {kind} {xs[0]}, i32 {xs[1]}")
            case "lanes":
                return self.shuffle(kind, xs[0], range(int(xs[1]), int(xs[1]) + target.lanes))
            case "permute":
                return self.shuffle(kind, xs[0], let.order, xs[1])
            case "select":
                return self.value(f"select {kind} {xs[0]}, {result} {xs[1]}, {result} {xs[2]}")
            case "bitcast":
                return self.value(f"bitcast {kind} {xs[0]} to {result}")
            case "convert":
                return self.convert(source, target, xs[0])
            case "min" | "max" if self._is_x86 and is_float(source.dtype):
                if not any(isinstance(x, ir.Literal) for x in let.operands):
                    return self._x86_extreme(let.operation, target, *xs)
        column = 0 if is_float(source.dtype) else 1 if source.dtype.kind == "i" else 2
        name = _OPERATIONS[let.operation][column]
        if name.startswith("@"):
            intrinsic = f"{name[1:]}.{suffix(scalar, target.lanes)}"
            return self.value(self.call(kind, intrinsic, [(kind, x) for x in xs]))
        return self.value(f"{name} {kind} {', '.join(xs)}")

    def _x86_extreme(self, name: str, target: ir.Register, a: str, b: str) -> str:
        """A float minimum or maximum, with a shorter dependency chain than LLVM's own.

        x86's minimum gives its second operand for a tie or a NaN, so it is taken in both orders.
        They differ only then. A NaN survives an `or` of their bits, and so does the sign of -0.
        """
        kind, lanes, both = type_of(target), target.lanes, []
        if name == "max" and lanes == 1:  # A scalar's sign would be set in an integer register.
            wide = target._replace(lanes=16 // target.dtype.itemsize)
            x, y = (
                self.value(f"insertelement {type_of(wide)} poison, {kind} {x}, i32 0")
                for x in (a, b)
            )
            return self.value(
                f"extractelement {type_of(wide)} {self._x86_extreme(name, wide, x, y)}, i32 0"
            )
        if name == "max":
            negated = (self.value(f"fneg {kind} {x}") for x in (a, b))
            return self.value(f"fneg {kind} {self._x86_extreme('min', target, *negated)}")
        bits = vector_of(f"i{8 * target.dtype.itemsize}", lanes)
        for x, y in ((a, b), (b, a)):
            wins = self.value(f"fcmp olt {kind} {x}, {y}")
            best = self.value(f"select {vector_of('i1', lanes)} {wins}, {kind} {x}, {kind} {y}")
            both.append(self.value(f"bitcast {kind} {best} to {bits}"))
        either = self.value(f"or {bits} {', '.join(both)}")
        return self.value(f"bitcast {bits} {either} to {kind}")

    def convert(self, source: ir.Operand, target: ir.Register, x: str) -> str:
        """`x` in the dtype of `target`."""
        old, new, half = type_of(source), type_of(target), vector_of("half", target.lanes)
        if source.dtype == F16:
            return self.value(f"fpext {half} {self.value(f'bitcast {old} {x} to {half}')} to {new}")
        if target.dtype == F16:
            rounded = self.value(f"fptrunc {old} {x} to {half}")
            return self.value(f"bitcast {half} {rounded} to {new}")
        if old == new:
            return x
        widens = source.dtype == BOOL or source.dtype.itemsize < target.dtype.itemsize
        match is_float(source.dtype), is_float(target.dtype):
            case True, True:
                name = "fpext" if widens else "fptrunc"
            case True, False:
                name = "fptosi" if target.dtype.kind == "i" else "fptoui"
            case False, True:
                name = "sitofp" if source.dtype.kind == "i" else "uitofp"
            case _:
                name = "trunc" if not widens else "sext" if source.dtype.kind == "i" else "zext"
        return self.value(f"{name} {old} {x} to {new}")
