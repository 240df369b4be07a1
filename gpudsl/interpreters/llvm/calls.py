"""Prints calls to C functions as LLVM IR: `extern`, and `printf` for `debug_print`."""

import hashlib
from collections.abc import Callable

from gpudsl.base.dtypes import F32
from gpudsl.compiler.loops import ir
from gpudsl.interpreters.llvm.instructions import Function, type_of


def extern(f: Function, call: ir.Extern, address: str, name: Callable[[ir.Operand], str]) -> str:
    """Calls the C function at `address`, and gives the name of its result."""
    arguments = (f"{type_of(x)}{_extension(x)} {name(x)}" for x in call.operands)
    return f.value(f"call {type_of(call.target)} {address}({', '.join(arguments)})")


def _extension(x: ir.Operand) -> str:
    """The parameter attribute for `x`: in the C ABI, the caller widens a small integer."""
    return "" if x.dtype.itemsize >= 4 else " signext" if x.dtype.kind == "i" else " zeroext"


def print_line(f: Function, line: ir.Print, name: Callable[[ir.Operand], str]) -> None:
    """Calls `printf`, and then `fflush`, since Python does not share C's buffer."""
    f.declarations |= dict.fromkeys(["declare i32 @printf(ptr, ...)", "declare i32 @fflush(ptr)"])
    for template, values in line.calls("ll"):
        arguments = []
        for value in (template, *values):
            if isinstance(value, str):
                arguments.append(f"ptr {_text(f, value)}")
            elif value.dtype == F32:
                arguments.append(f"double {f.value(f'fpext float {name(value)} to double')}")
            else:
                arguments.append(f"{type_of(value)} {name(value)}")
        f.value(f"call i32 (ptr, ...) @printf({', '.join(arguments)})")
    f.value("call i32 @fflush(ptr null)")


def _text(f: Function, text: str) -> str:
    data = ir.c_bytes(text) + b"\0"
    name, escaped = (
        f"@text.{hashlib.sha256(data).hexdigest()[:16]}",
        "".join(f"\\{x:02X}" for x in data),
    )
    f.declarations[f'{name} = private constant [{len(data)} x i8] c"{escaped}"'] = None
    return name
