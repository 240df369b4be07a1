"""Prints a routine as a kernel in a C-family dialect, with a variable for each lane.

A kernel's parameters are its buffers, and then one struct with all of its sizes and scalars.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gpudsl.base.dtypes import BOOL, F32, F64, U32, U64, DType
from gpudsl.compiler.loops import ir
from gpudsl.compiler.plan.execution_plan import KernelSource
from gpudsl.compiler.schedule.gpu.context import ACCESS_BYTES
from gpudsl.interpreters.gpu.dialect import Dialect
from gpudsl.interpreters.gpu.expressions import TYPES, ExpressionPrinter, c_string, stored_type

_UNNAMED = "@"  # Stands for the kernel's name, which comes from the rest of its text.


def print_routine(routine: ir.Routine, dialect: Dialect) -> KernelSource:
    """The kernel for `routine`."""
    printer = _Printer(dialect)
    for number, (dtype, size) in enumerate(routine.shared):
        printer.line(dialect.array.format(type=stored_type(dtype), name=f"s{number}", size=size))
    for number, (dtype, size) in enumerate(routine.private):
        printer.line(f"{stored_type(dtype)} p{number}[{size}];")
    printer.block(routine.body)
    buffers, struct = sorted(printer.buffers), f"{_UNNAMED}_arguments"
    parameters = [
        dialect.buffer.format(
            const="" if argument in printer.written else "const ",
            type=stored_type(printer.buffers[argument]),
            name=f"b{argument}",
            slot=slot,
        )
        for slot, argument in enumerate(buffers)
    ]
    parameters.append(dialect.constants.format(struct=struct, slot=len(buffers)))
    fields = sorted(printer.fields.items(), key=lambda field: -field[1].itemsize)
    members = [f"{TYPES[dtype]} a{argument};" for argument, dtype in fields]
    members += ["u32 padding;"] * (sum(dtype.itemsize for _, dtype in fields) % 8 // 4)
    bounds = str(routine.threads)
    if routine.resident:
        bounds = dialect.operations.get("occupancy", "{0}").format(bounds, routine.resident)
    text = "\n".join(
        [
            f"// {routine.emitter}: {routine.layout}",
            f"struct {struct} {{ {' '.join(members)} }};",
            dialect.kernel.format(name=_UNNAMED, threads=bounds) + "(",
            "    " + ",\n    ".join(parameters) + ") {",
            *printer.lines,
            "}\n",
        ]
    )
    definitions = tuple(printer.definitions)
    name = "k_" + hashlib.sha256("".join([*definitions, text]).encode()).hexdigest()[:16]
    sizes = tuple((argument, dtype.itemsize) for argument, dtype in fields)
    return KernelSource(name, text.replace(_UNNAMED, name), tuple(buffers), sizes, definitions)


def translation_unit(kernels: Sequence[KernelSource], dialect: Dialect) -> str:
    """The dialect's header, the helpers that `kernels` need, and then the kernels."""
    texts, printer = "\n".join(kernel.text for kernel in kernels), ExpressionPrinter(dialect)
    words = set(re.findall(r"\w+", texts))
    helpers = [text for name, text in dialect.helpers.items() if name in words]
    helpers += [
        printer.min_max_helper(name, dtype)
        for name in ("min", "max")
        for dtype in (F32, F64)
        if f"{name}_{TYPES[dtype]}" in words
    ]
    helpers += dict.fromkeys(text for kernel in kernels for text in kernel.definitions)
    return "\n".join([dialect.header, *helpers, texts])


def _assignments(targets: list[str], values: list[str]) -> str:
    return " ".join(map("{} = {};".format, targets, values))


class _Printer(ExpressionPrinter):
    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self.lines: list[str] = []
        self.depth = 1
        self.names: dict[int, list[str]] = {}
        self.accumulators: set[ir.Operand] = set()
        self.buffers: dict[int, DType] = {}
        self.written: set[int] = set()
        self.fields: dict[int, DType] = {}
        self.definitions: dict[str, None] = {}

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def braces(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}" + tail)

    def lanes(self, operand: ir.Operand) -> list[str]:
        if isinstance(operand, ir.Register):
            return self.names[operand.number]
        text = self.literal(operand)
        return [text] * operand.lanes or [self.spell("matrix fill", operand.dtype, text)]

    def one(self, operand: ir.Operand) -> str:
        return self.lanes(operand)[0]

    def typed(self, operand: ir.Operand) -> str:
        return f"({TYPES[operand.dtype]}){self.one(operand)}"

    def declare(self, target: ir.Register, values: list[str] | None = None) -> list[str]:
        """Declares a variable for each lane of `target`, and gives their names."""
        names = [str(target)]
        if target.lanes > 1:
            names = [f"{target}_{lane}" for lane in range(target.lanes)]
        self.names[target.number] = names
        kind = self.operations["matrix"] if target.lanes == ir.MATRIX else TYPES[target.dtype]
        parts = names if values is None else map("{} = {}".format, names, values)
        self.line(f"{kind} {', '.join(parts)};")
        return names

    def block(self, body: tuple[ir.Statement, ...]) -> None:
        for statement in body:
            match statement:
                case ir.Let():
                    self.let(statement)
                case ir.Load(target, access):
                    self.load(target, access)
                case ir.Store(access, value):
                    self.store(access, value)
                case ir.Atomic(operation, access, value):
                    self.atomic(operation, access, value)
                case ir.AsyncCopy(to, source, dtype, valid):
                    pointers = self.pointer(to, dtype), self.pointer(source, dtype)
                    self.line(self.spell("copy async", dtype, *pointers, self.one(valid)) + ";")
                case ir.AsyncCommit():
                    self.line(self.operations["commit copies"] + ";")
                case ir.AsyncWait(pending):
                    self.line(self.operations["wait for copies"].format(pending) + ";")
                case ir.LoadFragments():
                    self.load_fragments(statement)
                case ir.WarpBarrier():
                    self.line(self.operations["warp barrier"] + ";")
                case ir.Assign(target, value) if target in self.accumulators:
                    self.line(_assignments(self.lanes(target), self.lanes(value)))
                case ir.Assign(target, value):
                    self.accumulators.add(target)
                    self.declare(target, self.lanes(value))
                case ir.For():
                    self.loop(statement)
                case ir.If(condition, inner):
                    with self.braces(f"if ({self.one(condition)})"):
                        self.block(inner)
                case ir.Repeat(condition, inner):
                    with self.braces("for (;;)"):
                        self.block(inner)
                        self.line(f"if (!{self.one(condition)}) break;")
                case ir.Extern(target, symbol, definition, _, operands):
                    self.definitions |= dict.fromkeys(filter(None, [definition]))
                    self.declare(target, [f"{symbol}({', '.join(map(self.typed, operands))})"])
                case ir.Print():
                    for form, values in statement.calls(self.operations["long"]):
                        texts = (
                            c_string(x) if isinstance(x, str) else self.typed(x) for x in values
                        )
                        self.line(f"printf({', '.join([json.dumps(form), *texts])});")
                case ir.Barrier(covers_buffers):
                    wider = self.dialect.buffer_barrier if covers_buffers else None
                    self.line(wider or self.dialect.barrier)

    def loop(self, loop: ir.For) -> None:
        index, bounds = loop.index, (loop.start, loop.stop, loop.step)
        first, end, by = map(self.one, bounds)
        if loop.entered:
            self.declare(index, [first])
            with self.braces("do", f" while (({index} += {by}) < {end});"):
                return self.block(loop.body)
        self.names[index.number], kind = [str(index)], TYPES[index.dtype]
        if all(isinstance(bound, ir.Literal) for bound in bounds):
            self.line("#pragma unroll")
        with self.braces(f"for ({kind} {index} = {first}; {index} < {end}; {index} += {by})"):
            return self.block(loop.body)

    def let(self, let: ir.Let) -> None:
        target, operands, dtype = let.target, let.operands, let.target.dtype
        xs = list(map(self.lanes, operands))
        match let.operation, operands:
            case "argument", (ir.Literal(number),):
                self.fields[number] = dtype if dtype.itemsize >= 4 else U32
                field = f"a.a{number}"
                value = field if dtype.itemsize >= 4 else self.from_bits(field, dtype)
                self.declare(target, [value])
            case "ramp", _:
                lanes = (ir.Literal(lane, dtype, 1) for lane in range(target.lanes))
                self.names[target.number] = list(map(self.literal, lanes))
            case "any", _:
                self.declare(target, [" || ".join(xs[0])])
            case "splat", _:
                self.names[target.number] = xs[0] * target.lanes
            case "lanes", (_, ir.Literal(first)):
                self.names[target.number] = xs[0][first : first + target.lanes]
            case "permute", _:
                self.names[target.number] = [(xs[0] + xs[1])[lane] for lane in let.order]
            case "copy", (original,) if original in self.accumulators:
                self.declare(target, xs[0])
            case "copy", _:
                self.names[target.number] = xs[0]
            case "mma", (half, *_):
                pairs = [self.to_words(pair, half.dtype)[0] for pair in xs[:-1]]
                self.line(f"mma_{half.dtype}({', '.join(self.declare(target, xs[-1]) + pairs)});")
            case "mad", _ if target.lanes == ir.MATRIX:
                names = self.declare(target) + [x[0] for x in xs]
                self.line(self.spell("matrix mad", dtype, *names) + ";")
            case _:
                per_lane = ([x[lane % len(x)] for x in xs] for lane in range(target.lanes))
                self.declare(target, [self.pure(let, lane) for lane in per_lane])

    def memory(self, access: ir.Access, dtype: DType) -> tuple[str, str]:
        """The name of the array, and its address space."""
        if isinstance(access.memory, ir.Shared):
            return f"s{access.memory.number}", self.dialect.shared
        if isinstance(access.memory, ir.Private):
            return f"p{access.memory.number}", ""
        assert isinstance(access.memory, ir.Buffer)
        self.buffers[access.memory.argument] = dtype
        return f"b{access.memory.argument}", self.dialect.device

    def elements(self, access: ir.Access, operand: ir.Operand) -> list[tuple[str, str]]:
        """Each lane's element as an lvalue, with its predicate or else an empty string."""
        (name, _), offset = self.memory(access, operand.dtype), self.one(access.offset)
        if access.offset.lanes > 1:
            return [(f"{name}[{index}]", "") for index in self.lanes(access.offset)]
        stride, lvalues = access.stride, [f"{name}[{offset}]"]
        for lane in range(1, operand.lanes):
            if isinstance(stride, ir.Literal) and stride.bits < 2**16:
                lvalues.append(f"({name} + {offset})[{lane * stride.bits}]")
            else:  # It may be negative, and so must wrap in its own type.
                lvalues.append(f"{name}[{offset} + {lane}u * {self.one(stride)}]")
        count = access.count
        return [
            (x, f"{lane} < {self.one(count)}" if count else "") for lane, x in enumerate(lvalues)
        ]

    def chunks(self, access: ir.Access, operand: ir.Operand, const: str) -> list[tuple[str, int]]:
        """An aligned access as vector lvalues, each with its length in words. Else it is empty."""
        name, space = self.memory(access, operand.dtype)
        nbytes = operand.lanes * operand.dtype.itemsize
        if not access.aligned or operand.lanes == 1 or nbytes < 4:
            return []
        words = min(nbytes, ACCESS_BYTES) // 4
        kind = f"uint{words}" if words > 1 else "u32"
        pointer = f"(({const}{space}{kind}*)({name} + {self.one(access.offset)}))"
        return [(f"{pointer}[{k}]", words) for k in range(nbytes // (4 * words))]

    def to_words(self, lanes: list[str], dtype: DType) -> list[str]:
        bits, size = [self.to_bits(x, dtype) for x in lanes], dtype.itemsize
        if size == 8:
            return [f"(u32)({x}{shift})" for x in bits for shift in ("", " >> 32")]
        groups = (bits[k : k + 4 // size] for k in range(0, len(bits), 4 // size))
        return [
            " | ".join([first, *(f"(u32){x} << {8 * size * k}" for k, x in enumerate(rest, 1))])
            for first, *rest in groups
        ]

    def from_words(self, words: list[str], dtype: DType) -> list[str]:
        if dtype.itemsize == 8:
            bits = list(map("{} | (u64){} << 32".format, words[::2], words[1::2]))
        else:
            shifts = range(0, 32, 8 * dtype.itemsize)
            bits = [f"{word} >> {shift}" if shift else word for word in words for shift in shifts]
        return [self.from_bits(x, dtype) for x in bits]

    def pointer(self, access: ir.Access, dtype: DType) -> str:
        return f"{self.memory(access, dtype)[0]} + {self.one(access.offset)}"

    def atomic(self, operation: str, access: ir.Access, value: ir.Operand) -> None:
        name, space = self.memory(access, value.dtype)
        if isinstance(access.memory, ir.Buffer):
            self.written.add(access.memory.argument)
        # A sum is the same in either signedness, and not every language has both.
        dtype = value.dtype if operation != "add" else U64 if value.dtype.itemsize == 8 else U32
        element, operand = f"{name} + {self.one(access.offset)}", self.one(value)
        parts = element, f"({TYPES[dtype]}){operand}", space, TYPES[dtype]
        self.line(self.spell(f"atomic {operation}", dtype, *parts) + ";")

    def load_fragments(self, load: ir.LoadFragments) -> None:
        target, name = load.target, "ldmatrix transposed" if load.transposed else "ldmatrix"
        words = [f"{target}_w{k}" for k in range(target.lanes // 2)]
        pointer = self.pointer(load.access, target.dtype)
        call = self.spell(name, target.dtype, ", ".join(words), pointer)
        self.line(f"u32 {', '.join(words)}; {call};")
        self.declare(target, self.from_words(words, target.dtype))

    def matrix_access(self, verb: str, name: str, access: ir.Access) -> None:
        pointer = self.pointer(access, F32)
        self.line(self.spell(f"matrix {verb}", F32, name, pointer, self.one(access.stride)) + ";")

    def load(self, target: ir.Register, access: ir.Access) -> None:
        if target.lanes == ir.MATRIX:
            return self.matrix_access("load", self.declare(target)[0], access)
        test = " != 0" if target.dtype == BOOL else ""
        scalar_loads = [
            f"{on} ? {x}{test} : 0" if on else x + test for x, on in self.elements(access, target)
        ]
        chunks = self.chunks(access, target, "const ")

        def vector_load() -> list[str]:
            words = []
            for k, (chunk, length) in enumerate(chunks):
                name = f"{target}_w{k}"
                self.line(f"{f'uint{length}' if length > 1 else 'u32'} {name} = {chunk};")
                words += [f"{name}.{part}" for part in "xyzw"[:length]] if length > 1 else [name]
            return self.from_words(words, target.dtype)

        if not chunks or access.count is None:
            self.declare(target, vector_load() if chunks else scalar_loads)
            return None
        names = self.declare(target)
        with self.braces(f"if ({target.lanes} <= {self.one(access.count)})"):
            self.line(_assignments(names, vector_load()))
        return self.line(f"else {{ {_assignments(names, scalar_loads)} }}")

    def store(self, access: ir.Access, value: ir.Operand) -> None:
        if isinstance(access.memory, ir.Buffer):
            self.written.add(access.memory.argument)
        if value.lanes == ir.MATRIX:
            return self.matrix_access("store", self.one(value), access)
        lanes = zip(self.elements(access, value), self.lanes(value), strict=True)
        text = " ".join(f"if ({on}) {to} = {x};" if on else f"{to} = {x};" for (to, on), x in lanes)
        if chunks := self.chunks(access, value, ""):
            words, stores = self.to_words(self.lanes(value), value.dtype), []
            for k, (chunk, length) in enumerate(chunks):
                own = ", ".join(words[k * length : (k + 1) * length])
                vector = self.dialect.words.format(length=length, words=own) if length > 1 else own
                stores.append(f"{chunk} = {vector};")
            if access.count is None:
                return self.line(" ".join(stores))
            self.line(f"if ({value.lanes} <= {self.one(access.count)}) {{ {' '.join(stores)} }}")
            text = f"else {{ {text} }}"
        return self.line(text)
