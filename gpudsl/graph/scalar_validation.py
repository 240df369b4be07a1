"""The type checker of the scalar IR, for programs that are read from files."""

from collections.abc import Sequence

from gpudsl.base.dtypes import BOOL, I64, DType, is_complex, is_float, real_dtype
from gpudsl.base.errors import InvalidArgument, require
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.graph import TensorType
from gpudsl.graph.scalar_ops import COMPLEX_OPS, PART_OPS, SCALAR_OPS, signature

_FOR_FLOATS = ("floor", "ceil", "trunc", "round")
_MOST_FUNCTIONS, _MOST_INLINED, _MOST_LOCAL_ELEMENTS = 256, 200_000, 1 << 20


def check_operation(name: str, operands: Sequence[DType], result: DType) -> None:
    """Checks that the scalar operation `name` exists, and has exactly this signature."""
    require(name in SCALAR_OPS or name in PART_OPS, f"there is no operation {name[:40]!r}")
    if name in PART_OPS:
        whole = result if name == "complex" else next(iter(operands), BOOL)
        part = real_dtype(whole)
        expected = (part, part, whole) if name == "complex" else (whole, part)
        is_valid = is_complex(whole) and (*operands, result) == expected
    elif name == "cast":
        is_valid = len(operands) == 1 and (not is_complex(operands[0]) or result.kind in "cb")
    elif name == "bitcast":
        kinds = {(is_float(x), x.itemsize) for x in (*operands, result) if x != BOOL}
        is_valid = len(operands) == 1 and kinds == {(k, result.itemsize) for k in (False, True)}
    elif (ufunc := SCALAR_OPS[name].ufunc) is None:
        is_valid = list(operands) == [BOOL, result, result]
    else:
        is_valid = len(operands) == ufunc.nin and len(set(operands)) == 1
        is_valid = is_valid and signature(name, tuple(operands)) == (*operands, result)
    is_valid = is_valid and (name in COMPLEX_OPS or not any(map(is_complex, (*operands, result))))
    is_valid = is_valid and (name not in _FOR_FLOATS or is_float(result))
    require(is_valid, f"{name} does not give {result} of {', '.join(map(str, operands))}")


def check_program(program: s.Program, tables: Sequence[TensorType]) -> None:
    """Checks types, definite assignment, and that every path returns or fails."""
    functions, checker = program.functions, _Checker(program, tables)
    require(len(functions) <= _MOST_FUNCTIONS, f"it has over {_MOST_FUNCTIONS} functions")
    dtypes = (*program.dtypes, *(dtype for _, dtype in tables))
    require(not any(map(is_complex, dtypes)), "only a tensor is complex")
    for function in functions:
        checker.function(function)
    sizes: dict[int, int] = {}

    def inlined_size(number: int) -> int:
        if number not in sizes:
            cycle = program.cycles[number] | {number}
            statements = [x for member in cycle for x in s.walk(functions[member].body)]
            calls = (x.function for x in statements if isinstance(x, s.Invoke | s.TailCall))
            sizes[number] = len(statements) + sum(inlined_size(x) for x in calls if x not in cycle)
        return sizes[number]

    size = inlined_size(0)
    require(size <= _MOST_INLINED, f"with its calls it has over {_MOST_INLINED:,} statements")


_Assigned = set[s.Variable] | None  # Definitely assigned, or None in unreachable code.


def _join(*paths: _Assigned) -> _Assigned:
    reachable = [path for path in paths if path is not None]
    return set.intersection(*reachable) if reachable else None


class _Checker:
    def __init__(self, program: s.Program, tables: Sequence[TensorType]) -> None:
        self.functions, self.tables = program.functions, tables
        self.arrays: dict[int, s.Local] = {}
        self.exits: dict[int, list[_Assigned]] = {}

    def function(self, function: s.Function) -> None:
        self.results, self.labels = function.results, set[int]()
        self.variables = {x.number: x for x in function.parameters}
        require(len(self.variables) == len(function.parameters), "two parameters are one variable")
        require(self.body(function.body, set(function.parameters)) is None, "it never returns")

    def body(self, body: s.Body, assigned: set[s.Variable]) -> _Assigned:
        state: _Assigned = set(assigned)
        for statement in body:
            require(state is not None, "a statement cannot be reached")
            state = self.statement(statement, state or set())
        return state

    def statement(self, statement: s.Statement, assigned: set[s.Variable]) -> _Assigned:
        def read(
            operands: Sequence[s.Operand], expected: Sequence[DType] | None = None
        ) -> list[DType]:
            for x in operands:
                if isinstance(x, s.Literal):
                    require(len(x.bits) == x.dtype.itemsize, "a number is cut short")
                else:
                    require(x in assigned, "a variable is read before it is set")
            dtypes = [x.dtype for x in operands]
            require(expected is None or dtypes == list(expected), "an operand has the wrong type")
            return dtypes

        def write(targets: Sequence[s.Variable], dtypes: Sequence[DType]) -> _Assigned:
            require([x.dtype for x in targets] == list(dtypes), "a result has the wrong type")
            for x in targets:
                require(self.variables.setdefault(x.number, x) == x, "a variable has two types")
            assigned.update(targets)
            return assigned

        match statement:
            case s.Let(target, name, operands):
                require(name != "bitcast", "only a tensor has a bitcast")
                check_operation(name, read(operands), target.dtype)
                return write([target], [target.dtype])
            case s.Length(target, table, axis):
                require(0 <= axis < len(self.table(table)[0]), "a table has no such axis")
                return write([target], [I64])
            case s.Load(target, array, position):
                read([position], [I64])
                return write([target], [self.element(array)])
            case s.Store(array, position, value):
                read([position, value], [I64, self.element(array)])
            case s.Extern():
                raise InvalidArgument("it calls a C function")
            case s.Print(pieces):
                read([x for x in pieces if not isinstance(x, str)])
            case s.If(condition, then, otherwise):
                read([condition], [BOOL])
                return _join(self.body(then, assigned), self.body(otherwise, assigned))
            case s.Block(label, inner):
                require(label not in self.labels, "two blocks have one label")
                self.labels.add(label)
                self.exits[label] = []
                return _join(self.body(inner, assigned), *self.exits.pop(label))
            case s.Exit(label):
                require(label in self.exits, "an exit is outside its block")
                self.exits[label].append(assigned)
                return None
            case s.Loop(inner):
                self.body(inner, assigned)
                return None
            case s.Invoke(targets, number, operands, reason):
                callee = self.callee(number)
                read(operands, [x.dtype for x in callee.parameters])
                require(reason.bounds is None, "a call has no index")
                return write(targets, callee.results)
            case s.TailCall(number, operands):
                read(operands, [x.dtype for x in self.callee(number).parameters])
                require(self.callee(number).results == self.results, "a tail call's types differ")
                return None
            case s.Return(values):
                read(values, self.results)
                return None
            case s.Fail(reason, index):
                read([index] if index else [], [I64] if index else [])
                if reason.bounds and isinstance(indexed := reason.bounds[1], s.Table):
                    require(0 <= reason.bounds[0] < len(self.table(indexed)[0]), "no such axis")
                return None
        return assigned

    def callee(self, number: int) -> s.Function:
        require(0 <= number < len(self.functions), "it calls a function that is not there")
        return self.functions[number]

    def table(self, table: s.Table) -> TensorType:
        require(0 <= table.number < len(self.tables), "it reads a table that is not there")
        return self.tables[table.number]

    def element(self, array: s.Table | s.Local) -> DType:
        if isinstance(array, s.Table):
            return self.table(array)[1]
        require(0 < array.size <= _MOST_LOCAL_ELEMENTS, "a list is empty or too long")
        require(self.arrays.setdefault(array.number, array) == array, "a list has two types")
        return array.dtype
