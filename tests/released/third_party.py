"""Interpreters as another package would write them, knowing only what 701d89e documents.

They match primitives by position and unpack steps as tuples. Never teach them anything newer.
"""

import contextlib

import numpy as np

import gpudsl as gd
from gpudsl.effects.interpreter import Device
from gpudsl.graph import primitives as p
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.graph import Graph, Step
from gpudsl.interpreters import DeviceInfo, Executable, HostDevice, Interpreter


def scalar_op(name, operands, dtype):
    function = np.asarray if name == "cast" else getattr(np, name)
    return np.asarray(function(*operands)).astype(dtype)


def region(place, shape):
    axes = zip(place.starts, place.steps, shape, strict=True)
    return np.ix_(*(start + step * np.arange(length) for start, step, length in axes))


def apply(op, xs, shape, dtype):
    """The value of a step that has no body."""
    match op:
        case p.Constant():
            return op.value(dtype)
        case p.Iota():
            return np.arange(shape[0])
        case p.Map(name):
            return scalar_op(name, xs, dtype)
        case p.Reshape():
            return xs[0].reshape(shape)
        case p.Broadcast():
            return np.broadcast_to(xs[0], shape)
        case p.Transpose(axes):
            return xs[0].transpose(axes)
        case p.Slice():
            return xs[0][region(op, shape)]
        case p.Window(axis):
            return np.lib.stride_tricks.sliding_window_view(xs[0], shape[-1], axis)
        case p.Assemble(places):
            result = np.empty(shape, dtype)
            for place, x in zip(places, xs, strict=True):
                result[region(place, x.shape)] = x
            return result
        case p.CheckIndex(axis, length):
            for index in xs[0][(xs[0] < op.least) | (xs[0] >= length)].flat:
                message = f"index {index} is out of range for axis {axis} of length {length}"
                raise gd.InvalidArgument(message)
            return xs[0].astype(np.int64) % length
        case p.Gather(axis):
            return np.take(*xs, axis=axis, mode="clip")
        case p.Scatter(combine):
            result = xs[0].copy()
            for row, update in zip(*xs[1:], strict=True):
                if 0 <= row < len(result) and combine == "set":
                    result[row] = update
                elif 0 <= row < len(result):
                    result[row] = scalar_op(p.OPERATION_OF[combine], (result[row], update), dtype)
            return result
        case p.Sort():
            return np.argsort(xs[0], kind="stable")
        case p.Scan(monoid, axis):
            return getattr(np, p.OPERATION_OF[monoid]).accumulate(xs[0], axis, dtype)
        case p.Reduce(monoid, axes):
            return getattr(np, monoid)(xs[0], axes[0] if "arg" in monoid else axes, keepdims=True)
        case p.Result(index):
            return xs[0][index]
    raise gd.Unsupported(f"no rule for {op}")


@contextlib.contextmanager
def inside(position, body):
    try:
        yield
    except gd.GPUError as error:
        raise error.within(position, body) from None


def evaluate(graph, buffers, scalars):
    values = {}
    for position, (op, operands, shape, dtype), dead in graph.walk():
        xs = [values[operand] for operand in operands]
        match op:
            case p.Input(index):
                value = buffers[index]
            case p.Parameter(index):
                value = scalars[index]
            case p.Call(_, body):
                (value,) = evaluate(body, xs, scalars)
            case p.Loop(body):
                while xs[0]:
                    with inside(position, 0):
                        xs[: len(body.outputs)] = evaluate(body, xs, scalars)
                value = xs
            case p.Branch(bodies):
                with inside(position, taken := 0 if xs[0] else 1):
                    value = evaluate(bodies[taken], xs, scalars)
            case p.Run(program, guarded):
                value = run_program(program, xs[guarded:], shape, not guarded or xs[0])
            case _:
                try:
                    value = apply(op, xs, shape, dtype)
                except gd.GPUError as error:
                    raise error.at_step(position) from None
        if not isinstance(op, p.Control | p.Run):
            value = np.asarray(value)
            assert (value.shape, value.dtype) == (shape, dtype), graph.line(position)
        values[position] = value
        for operand in dead:
            del values[operand]
    return [np.array(values[position]) for position in graph.outputs]


def run_program(program, xs, shape, is_enabled):
    main = program.functions[0]
    arguments, tables = xs[: len(main.parameters)], xs[len(main.parameters) :]
    results = [np.zeros(shape, dtype) for dtype in main.results]
    for index in np.ndindex(shape) if is_enabled else ():
        element = [np.broadcast_to(x, shape)[index] for x in arguments]
        for result, value in zip(results, invoke(program, 0, element, tables, {}), strict=True):
            result[index] = value
    return results


def invoke(program, number, arguments, tables, local_arrays):
    _, parameters, _, body = program.functions[number]
    variables = dict(zip(parameters, arguments, strict=True))

    def read(*operands):
        return [x.value if isinstance(x, s.Literal) else variables[x] for x in operands]

    def memory(array):
        if isinstance(array, s.Table):
            return tables[array.number].reshape(-1)
        return local_arrays.setdefault(array.number, np.zeros(array.size, array.dtype))

    def execute(body):
        """Gives the `Exit` that leaves the body, the function's results, or else None."""
        for statement in body:
            jump = None
            match statement:
                case s.Let(target, name, operands):
                    variables[target] = scalar_op(name, read(*operands), target.dtype)
                case s.Length(target, table, axis):
                    variables[target] = np.int64(tables[table.number].shape[axis])
                case s.Load(target, array, position):
                    variables[target] = memory(array)[*read(position)]
                case s.Store(array, position, value):
                    (memory(array)[*read(position)],) = read(value)
                case s.If(condition, then, otherwise):
                    jump = execute(then if read(condition)[0] else otherwise)
                case s.Block(label, inner):
                    jump = None if (jump := execute(inner)) == s.Exit(label) else jump
                case s.Loop(inner):
                    while jump is None:
                        jump = execute(inner)
                case s.Exit():
                    jump = statement
                case s.Invoke(targets, function, operands, _):
                    results = invoke(program, function, read(*operands), tables, local_arrays)
                    variables.update(zip(targets, results, strict=True))
                case s.TailCall(function, operands):
                    jump = invoke(program, function, read(*operands), tables, local_arrays)
                case s.Return(operands):
                    jump = tuple(read(*operands))
                case s.Fail(reason, index):
                    bad = 0 if index is None else int(*read(index))
                    raise reason.error(bad, [table.shape for table in tables])
                case _:
                    assert isinstance(statement, s.Print), statement
            if jump is not None:
                return jump
        return None

    return execute(body)


class NumPyDevice(HostDevice):
    def compile(self, graph):
        def run(buffers, scalars):
            with np.errstate(all="ignore"):
                return evaluate(graph, buffers, scalars)

        return Executable(run)


class FromScratch(Interpreter):
    """Has a NumPy rule for each primitive and each scalar statement."""

    name = "from-scratch"

    def devices(self):
        return [DeviceInfo(0, self.name, "the host", unified_memory=True)]

    def open(self, device):
        return NumPyDevice()


def rebuild(graph):
    """An equal graph, made with the documented constructors."""

    def primitive(op):
        match op:
            case p.Call(name, body):
                return p.Call(name, rebuild(body))
            case p.Loop(body, trips):
                return p.Loop(rebuild(body), trips)
            case p.Branch(bodies):
                return p.Branch(tuple(map(rebuild, bodies)))
        return op

    return Graph(tuple(Step(primitive(op), *rest) for op, *rest in graph.steps), graph.outputs)


class WrappingDevice(Device):
    def __init__(self, inner, seen):
        self.inner, self.seen = inner, seen

    def upload(self, array):
        return self.inner.upload(array)

    def download(self, buffer):
        return self.inner.download(buffer)

    def compile(self, graph):
        for path, step, owner in graph.nested():
            assert graph.step_at(path) is step is owner.steps[path[-1]]
            self.seen.append(step)
        run, workspace_bytes, dtypes, timed, cached = self.inner.compile(rebuild(graph))
        return Executable(run, workspace_bytes, dtypes, timed, cached)

    def close(self):
        self.inner.close()


class Wrapping(Interpreter):
    """Notes each step in `seen`, and hands a copy of the graph to another interpreter."""

    name = "wrapping"

    def __init__(self, inner):
        super().__init__()
        self.inner, self.seen = inner, []

    def devices(self):
        return self.inner.devices()

    def open(self, device):
        return WrappingDevice(self.inner.open(device), self.seen)
