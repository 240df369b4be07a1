"""Prints a routine as an LLVM function, already in SSA form, so that it needs no IR passes.

The function is `void kernel(i64* arguments, i64 task, i8* scratch)`. Each argument is 64 bits: a
size, an address, or a scalar in the low bits. The word before the first points to the cancel flag.
"""

import hashlib
from functools import cache

from gpudsl.base.dtypes import BOOL, F32
from gpudsl.compiler.loops import ir
from gpudsl.interpreters.llvm import accesses
from gpudsl.interpreters.llvm.instructions import Function, literal, stored_type, type_of, vector_of
from gpudsl.interpreters.llvm.machine import Machine

ENTRY = "kernel"
# Marks a module for LLVM's peephole optimiser, which takes a few milliseconds. It pays only for a
# recurrence of bit operations, such as a check sum's, whose dependency chain it may halve.
WANTS_PEEPHOLES = "; instcombine"


def print_routine(routine: ir.Routine, machine: Machine) -> str:
    """The text of a module. It holds no size and no address, so it can be shared and cached."""
    printer = _Printer(machine)
    printer.cancel = printer.argument(-1, "ptr")
    pointers = [k for k, x in enumerate(routine.arguments) if isinstance(x, ir.BufferArgument)]
    printer.buffers = {number: printer.argument(number, "ptr") for number in pointers}
    printer.block(routine.body)
    printer.lines += ["  br label %end", "end:"]
    if printer.needs_fence:  # Only x86 is given non-temporal stores. They must end with the task.
        printer.emit(printer.call("void", "x86.sse.sfence", []))
    width = 8 * machine.processor(1).vector_bytes
    return "\n".join(
        [
            *([WANTS_PEEPHOLES] if routine.emitter == "loop" and printer.has_shifts else []),
            f'target triple = "{machine.triple}"',
            *printer.declarations,
            f"define void @{ENTRY}(ptr %arguments, i64 %task, ptr %scratch) #0 {{",
            "entry:",
            f"  %spill = alloca [{accesses.SPILL_BYTES} x i8], align 16",
            *(
                f"  %private{number} = alloca [{size} x {stored_type(dtype)}], align 16"
                for number, (dtype, size) in enumerate(routine.private)
            ),
            *printer.lines,
            "  ret void",
            "}",
            f'attributes #0 = {{ nounwind "prefer-vector-width"="{width}" }}',
            "!0 = !{}",
            "!1 = !{i32 1}",
            "",
        ]
    )


@cache
def _print_subroutine(subroutine: ir.Subroutine, arrays: int, machine: Machine) -> list[str]:
    """The declarations that it needs, and its definition."""
    printer = _Printer(machine)
    printer.buffers = {number: f"%array{number}" for number in range(arrays)}
    printer.block(subroutine.body)
    parameters = ", ".join(f"ptr {name}" for name in printer.buffers.values())
    head = f"define internal void @{subroutine.name}({parameters}) cold noinline #0 {{"
    return [*printer.declarations, "\n".join([head, "entry:", *printer.lines, "  ret void", "}"])]


def _extension(x: ir.Operand) -> str:
    """The parameter attribute for `x`: in the C ABI, the caller widens a small integer."""
    return "" if x.dtype.itemsize >= 4 else " signext" if x.dtype.kind == "i" else " zeroext"


class _Printer(Function):
    def __init__(self, machine: Machine) -> None:
        super().__init__(is_x86=machine.triple.startswith("x86_64"))
        self.least_masked_bytes = machine.least_masked_bytes
        self.prefetch_level = machine.prefetch_level
        self.label = "entry"
        self.needs_fence = self.has_shifts = False
        self.names: dict[int, str] = {}
        self.buffers: dict[int, str] = {}
        self.machine, self.cancel = machine, ""

    def name(self, operand: ir.Operand) -> str:
        return literal(operand) if isinstance(operand, ir.Literal) else self.names[operand.number]

    def argument(self, number: int, kind: str) -> str:
        address = self.value(f"getelementptr i64, ptr %arguments, i64 {number}")
        return self.value(f"load {kind}, ptr {address}, !invariant.load !0")

    def from_memory(self, target: ir.Register, x: str) -> str:
        """A loaded value as a register. For a bool, any byte but zero is true, as in NumPy."""
        if target.dtype != BOOL:
            return x
        return self.value(f"icmp ne {vector_of('i8', target.lanes)} {x}, zeroinitializer")

    def resolve(self, access: ir.Access, operand: ir.Operand) -> accesses.Span:
        memory, offset, stride, count, _ = access
        assert not isinstance(memory, ir.Shared)
        if isinstance(memory, ir.Buffer):
            base = self.buffers[memory.argument]
        elif isinstance(memory, ir.Pointer):
            base = self.value(f"inttoptr i64 {self.name(memory.address)} to ptr")
        elif isinstance(memory, ir.Private):
            base = f"%private{memory.number}"
        else:
            base = self.value(f"getelementptr i8, ptr %scratch, i64 {self.name(memory.start)}")
        scalar, size = stored_type(operand.dtype), operand.dtype.itemsize
        offsets = self.name(offset) if offset.lanes > 1 else None
        if offsets is None:
            base = self.value(f"getelementptr {scalar}, ptr {base}, i64 {self.name(offset)}")
        active = None if count is None else self.name(count)
        can_mask = size >= self.least_masked_bytes
        return accesses.Span(
            base, scalar, size, operand.lanes, self.name(stride), active, can_mask, offsets
        )

    def block(self, body: tuple[ir.Statement, ...]) -> None:
        for statement in body:
            match statement:
                case ir.Let(target, "task"):
                    self.names[target.number] = "%task"
                case ir.Let(target, "scratch"):
                    self.names[target.number] = self.value("ptrtoint ptr %scratch to i64")
                case ir.Let(target, "argument", (ir.Literal(number),)):
                    x = self.argument(number, stored_type(target.dtype))
                    self.names[target.number] = self.from_memory(target, x)
                case ir.Let(target, operation, operands):
                    self.has_shifts |= operation in ("shl", "shr") and target.lanes == 1
                    self.names[target.number] = self.pure(statement, list(map(self.name, operands)))
                case ir.Load(target, access):
                    x = accesses.load(self, self.resolve(access, target))
                    self.names[target.number] = self.from_memory(target, x)
                case ir.Prefetch(access, dtype):
                    span = self.resolve(access, ir.Literal(0, dtype, 1))
                    accesses.prefetch(self, span, self.prefetch_level)
                case ir.Store(access, value, is_nontemporal):
                    span, x = self.resolve(access, value), self.name(value)
                    if value.dtype == BOOL:
                        x = self.value(f"zext {type_of(value)} {x} to {span.type}")
                    if is_nontemporal and span.offsets is None:
                        self.needs_fence = True
                        accesses.store_nontemporal(self, span, x)
                    else:
                        accesses.store(self, span, x)
                case ir.Extern(target, _, _, address, operands):
                    function = self.argument(address, "ptr")
                    xs = ", ".join(f"{type_of(x)}{_extension(x)} {self.name(x)}" for x in operands)
                    call = f"call {type_of(target)} {function}({xs})"
                    self.names[target.number] = self.value(call)
                case ir.Call(subroutine, arrays):
                    for text in _print_subroutine(subroutine, len(arrays), self.machine):
                        self.declare(text)
                    xs = ", ".join(f"ptr %private{x.number}" for x in arrays)
                    self.emit(f"call void @{subroutine.name}({xs})")
                case ir.Print():
                    self.printf(statement)
                case ir.Repeat():
                    self.repeat(statement)
                case ir.Poll():
                    self.poll()
                case ir.Assign(target, value):
                    self.names[target.number] = self.name(value)
                case ir.For():
                    self.loop(statement)
                case ir.If(condition, inner, assigns):
                    before, skipped, done = self.enter(self.name(condition), assigns)
                    self.block(inner)
                    self.emit(f"br label %{done}")
                    self.join(done, assigns, before, skipped)

    def printf(self, line: ir.Print) -> None:
        """Calls `printf`, and then `fflush`, since Python does not share C's buffer."""
        self.declare("declare i32 @printf(ptr, ...)")
        self.declare("declare i32 @fflush(ptr)")
        for template, values in line.calls("ll"):
            arguments = ", ".join(map(self.printf_argument, (template, *values)))
            self.value(f"call i32 (ptr, ...) @printf({arguments})")
        self.value("call i32 @fflush(ptr null)")

    def printf_argument(self, x: str | ir.Operand) -> str:
        if isinstance(x, str):
            data = ir.c_bytes(x) + b"\0"
            name = f"@text.{hashlib.sha256(data).hexdigest()[:16]}"
            escaped = "".join(f"\\{byte:02X}" for byte in data)
            self.declare(f'{name} = private constant [{len(data)} x i8] c"{escaped}"')
            return f"ptr {name}"
        if x.dtype == F32:
            return f"double {self.value(f'fpext float {self.name(x)} to double')}"
        return f"{type_of(x)} {self.name(x)}"

    def enter(self, condition: str, assigns: tuple[ir.Register, ...]) -> tuple[list[str], str, str]:
        """Opens a conditional block. Gives what `join` needs: old values and the labels around."""
        skipped, self.label = self.label, f"body{len(self.lines)}"
        done = f"after.{self.label}"
        self.lines += [f"  br i1 {condition}, label %{self.label}, label %{done}", f"{self.label}:"]
        return list(map(self.name, assigns)), skipped, done

    def join(
        self, done: str, assigns: tuple[ir.Register, ...], before: list[str], skipped: str
    ) -> None:
        self.lines.append(f"{done}:")
        for register, old in zip(assigns, before, strict=True):
            self.names[register.number] = self.value(self.phi(register, old, skipped))
        self.label = done

    def phi(self, register: ir.Register, old: str, origin: str) -> str:
        return f"phi {type_of(register)} [{old}, %{origin}], [{self.name(register)}, %{self.label}]"

    def loop(self, loop: ir.For) -> None:
        start, stop = self.name(loop.start), self.name(loop.stop)
        is_entered = self.value(f"icmp slt i64 {start}, {stop}")
        before, skipped, done = self.enter(is_entered, loop.assigns)
        head, first_phi = self.label, len(self.lines)
        carried = (loop.index, *loop.assigns)
        for register in carried:  # Filled in below, once the body has named the new values.
            self.names[register.number] = self.value("")
        self.block(loop.body)
        after = self.value(f"add nsw i64 {self.name(loop.index)}, {self.name(loop.step)}")
        self.names[loop.index.number] = after
        more = self.value(f"icmp slt i64 {after}, {stop}")
        self.emit(f"br i1 {more}, label %{head}, label %{done}")
        for k, (register, old) in enumerate(zip(carried, [start, *before], strict=True)):
            self.lines[first_phi + k] += self.phi(register, old, skipped)
        self.join(done, loop.assigns, before, skipped)

    def poll(self) -> None:
        flag = self.value(f"load atomic i64, ptr {self.cancel} monotonic, align 8")
        is_live = self.value(f"icmp eq i64 {flag}, 0")
        self.label = f"live{len(self.lines)}"
        self.lines += [f"  br i1 {is_live}, label %{self.label}, label %end", f"{self.label}:"]

    def repeat(self, loop: ir.Repeat) -> None:
        before = list(map(self.name, loop.assigns))
        origin, head = self.label, f"repeat{len(self.lines)}"
        self.lines += [f"  br label %{head}", f"{head}:"]
        self.label, first_phi = head, len(self.lines)
        for register in loop.assigns:  # As in `loop`.
            self.names[register.number] = self.value("")
        self.block(loop.body)
        self.poll()
        for k, (register, old) in enumerate(zip(loop.assigns, before, strict=True)):
            self.lines[first_phi + k] += self.phi(register, old, origin)
        more, self.label = self.name(loop.condition), f"after.{head}"
        self.lines += [f"  br i1 {more}, label %{head}, label %{self.label}", f"{self.label}:"]
