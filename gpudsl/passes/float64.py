"""Float64 legalisation: takes float64 out of a graph for a device that lacks it, or says why not.

    %1: float64[] = subtract 1.0 %s
    %2: float32[] = cast %1           ->    %2: float32[] = Parameter    (computed by the host)
    %3: float32[n] = multiply %x %2         %3: float32[n] = multiply %x %2

Three kinds of float64 step are removed with no change to any result:

- Arithmetic purely among scalar arguments and constants, as above. The host does it in float64 as
  it packs the arguments of a run.
- Views and `where`s that only select among those scalars, and are then cast. The scalars are cast.
- A narrower tensor's comparison with such a scalar. It becomes a test against integer bounds.

All other float64 work is demoted to float32 if float64 steps connect it to a packed input, since
the user has then asked for that precision. If not, it is `Unsupported`. A loop or a branch connects
all of its float64 operands and results, and the host's scalars reach its bodies as parameters.
A composite is demoted or refused as a whole. Any other call with float64 in it is inlined first.
Complex128 work is split into float64 parts before all this.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple

import numpy as np

from gpudsl.base.casting import Array, cast
from gpudsl.base.dtypes import BOOL, C128, F32, F64, I32, U8, DType, is_float
from gpudsl.base.errors import Unsupported
from gpudsl.base.float64_causes import CAUSES
from gpudsl.graph import node
from gpudsl.graph.composites import COMPOSITES
from gpudsl.graph.graph import Graph, Path, Step, with_bodies
from gpudsl.graph.node import Node, apply
from gpudsl.graph.primitives import Call, Constant, Control, Input, Map, Parameter, Run
from gpudsl.graph.rewrite import Replacement, Rewriter, Rule, rewrite
from gpudsl.passes import host_scalars
from gpudsl.passes.calls import inline_call
from gpudsl.passes.complex_numbers import PLANAR, reinstantiated, with_parts
from gpudsl.passes.float64_analysis import Float64Analysis, has_float64, stored
from gpudsl.passes.float64_sources import Float64Sources, Source

_CAST = Map("cast")


class Legalised(NamedTuple):
    """A graph with no float64, and how the host computes its parameters.

    Attributes:
        graph: It has the same inputs and outputs. An output that was float64 is float32.
        host_steps: The scalar steps that the host evaluates for each run, by their number.
        parameters: For each `Parameter` of `graph`, one of those steps and a function of its value.
            None if there was no float64, so that the graph and its parameters are the user's.
    """

    graph: Graph
    host_steps: dict[int, Step]
    parameters: list[tuple[int, Callable[[Array], Array]]] | None

    def scalars(self, given: Sequence[np.generic]) -> list[np.generic]:
        """The parameters of the new graph, from those of the old one."""
        if self.parameters is None:
            return list(given)
        values: dict[int, Array] = {}
        for number, step in self.host_steps.items():
            values[number] = _evaluate(step, values, given)
        return [convert(values[number]).flat[0] for number, convert in self.parameters]


def refuse_float64(backend: str, dtype: DType = F64, *, is_option: bool = False) -> Unsupported:
    """The failure for float64 data that was not packed. `is_option` if `float64=False` is why."""
    advice = "convert it to float32, upload it with pack=PackMode.PREFER_F32"
    advice = "convert it to complex64" if dtype == C128 else advice
    return _unsupported(backend, is_option, f"this data is {dtype}: {advice}")


def origins_at(graph: Graph, path: Path) -> Set[Path]:
    """The user's steps that the one at `path` of a rewritten graph stands for, if there is one."""
    found: Set[Path] = set()
    prefix: Path = ()
    while path and path[0] in range(len(graph.steps)):
        found = graph.origins[path[0]] if graph.origins else {(*prefix, path[0])}
        op = graph.steps[path[0]].op
        if not (isinstance(op, Control) and path[1:] and path[1] in range(len(op.bodies))):
            break
        graph, prefix, path = op.bodies[path[1]], (*min(found), path[1]), path[2:]
    return found


def without_float64(graph: Graph, backend: str, *, is_option: bool = False) -> Legalised:
    """The user's `graph` for a device with no float64, or if `is_option`, with `float64=False`.

    Raises:
        Unsupported: Blaming the step that brought float64 in.
    """
    if not any(map(has_float64, graph.steps)):
        return Legalised(graph, {}, None)
    graph = with_parts(graph, {C128})
    graph, host = rewrite(graph, [Rule(Call, _inline_unless_composite)]), _Host([], {}, [])
    refuse = partial(_refusal, graph, backend=backend, is_option=is_option)
    legal = rewrite(graph, _Scope(graph, (), refuse, host, None).rules())
    needed = {number for number, _ in host.parameters}
    for number in reversed(range(len(host.steps))):
        needed.update(host.steps[number].operands if number in needed else ())
    return Legalised(legal, {k: host.steps[k] for k in sorted(needed)}, host.parameters)


class _Host(NamedTuple):
    """The host's work for a graph and its bodies. `constants` has the steps that are folded now."""

    steps: list[Step]
    constants: dict[int, Array]
    parameters: list[tuple[int, Callable[[Array], Array]]]


def _inline_unless_composite(rewriter: Rewriter, step: Step) -> Replacement:
    assert isinstance(step.op, Call)
    if step.op.name.removeprefix(PLANAR) in COMPOSITES or not has_float64(step):
        return rewriter.keep(step)
    return inline_call(rewriter, step)


def _refusal(graph: Graph, path: Path, backend: str, is_option: bool) -> Unsupported:
    """The failure for the float64 work that starts at `path`, which blames what brought that in."""
    found = Float64Sources(graph)
    promotion = found.promotions.get(path)
    own = found.sources.get(path, Source("carry", path))  # A loop has none of its own.
    cause, origin = promotion.source if promotion else own
    if cause == "carry" and origin != path:
        cause = found.sources[origin].cause
    if cause in ("scalar", "earlier"):  # These are harmless, until something is made of them.
        origin = path
    step, (what, advice) = graph.step_at(origin), CAUSES[cause]
    if isinstance(step.op, Input):
        error = refuse_float64(backend, step.dtype, is_option=is_option)
    else:
        if isinstance(step.op, Run):
            what = f"running the kernel {step.op.program.functions[0].name} in float64"
        elif step.op == Map("bitcast"):
            what, advice = "a bit cast", "take the bits of a float32"
        elif step.op == _CAST and cause != "default":
            narrow = graph.step_at((*origin[:-1], step.operands[0])).dtype
            met, what = what, f"casting or promoting {narrow}"
            if cause == "scalar":  # `x.astype(float64) * 2` has the graph of `x * np.float64(2)`.
                what, advice = f"{what} to meet {met}", f"{advice}, and drop any cast to float64"
        problem = f"this line brings it in by {what}: {advice}"
        error = _unsupported(backend, is_option, problem)
    return error.at_step(*min(origins_at(graph, origin)))


def _unsupported(backend: str, is_option: bool, problem: str) -> Unsupported:
    if is_option:
        elsewhere = "or use an interpreter that allows float64"
        return Unsupported(f"{backend} has no float64 (float64=False), and {problem}, {elsewhere}")
    elsewhere = f"or name an interpreter with float64 after it, as in on=[{backend!r}, 'llvm']"
    return Unsupported(f"{backend} has no float64, and {problem}, {elsewhere}")


def _evaluate(step: Step, values: dict[int, Array], given: Sequence[np.generic]) -> Array:
    match step.op:
        case Parameter(index):
            return np.asarray(given[index])
        case Constant() as constant:
            return np.asarray(constant.value(step.dtype))
        case op:
            assert isinstance(op, Map)
            return host_scalars.apply(op.name, [values[k] for k in step.operands], step.dtype)


def _demote(rewriter: Rewriter, step: Step) -> int:
    """Adds a step whose operands and dtype are already those of the device."""
    op, operands, shape, dtype = step
    if op == _CAST and rewriter.steps[operands[0]].dtype == dtype:
        return operands[0]
    if isinstance(op, Run) and F64 in op.program.dtypes:
        op = Run(op.program.retyped(stored, lambda x: cast(x, stored(x.dtype))))
    elif isinstance(op, Call) and has_float64(step):  # Its constants may depend on the dtype.
        op = reinstantiated(op, [rewriter.steps[x].type for x in operands])
    return rewriter.add(op, operands, shape, dtype)


def _is_between(x: Node, low: Node, high: Node) -> list[Node]:
    """Whether `x` lies within bounds from `host_scalars.integer_bound`."""
    if is_float(x.dtype):  # As floats, the bounds might be subnormal, and be flushed.
        bits = node.bitcast(node.cast(x, F32), I32)
        magnitude = apply("bitwise_and", bits, 2**31 - 1)
        x = apply("where", apply("less", bits, 0), apply("negative", magnitude), magnitude)
    x = node.cast(x, low.dtype)
    return [apply("bitwise_and", apply("less_equal", low, x), apply("less_equal", x, high))]


class _Scope:
    """Legalises the graph, or the body at `prefix` whose inputs in `given` are steps of the host.

    `refuse` gives the failure for the path of a step that cannot be legalised.
    """

    def __init__(
        self,
        graph: Graph,
        prefix: Path,
        refuse: Callable[[Path], Unsupported],
        host: _Host,
        given: Mapping[int, int] | None,
    ) -> None:
        self.analysis, self.host = Float64Analysis(graph, given), host
        self.prefix, self.refuse = prefix, refuse
        self.illegal = self.analysis.first_illegal()
        self.on_host: dict[int, int] = {}  # For each step that the host takes, its number there.
        self.versions: dict[tuple[int, DType], int] = {}  # Of each old step, in each dtype.

    def rules(self) -> list[Rule]:
        return [Rule(object, self.legalise)]

    def legalise(self, rewriter: Rewriter, step: Step) -> Replacement:
        """Makes a step in each dtype that its users need."""
        analysis, position = self.analysis, rewriter.position
        if position == self.illegal:
            raise self.refuse((*self.prefix, position))
        if position in analysis.host:
            self.on_host[position] = self.give_to_host(analysis.graph.steps[position])
        for dtype in analysis.needed[position]:
            if position in analysis.host:
                version = self.scalar(rewriter, position, dtype, partial(cast, dtype=dtype))
            else:
                operands = tuple(self.versions[x] for x in analysis.operands(position, dtype))
                version = self.on_device(rewriter, Step(step.op, operands, step.shape, dtype))
            self.versions[position, dtype] = version
        # Users look in `versions`, so only an output takes this.
        return self.versions.get((position, stored(step.dtype)), ())

    def give_to_host(self, step: Step) -> int:
        if isinstance(step.op, Input):
            return self.analysis.given[step.op.index]
        steps, constants, _ = self.host
        step = step._replace(operands=tuple(self.on_host[x] for x in step.operands))
        if not isinstance(step.op, Parameter) and constants.keys() >= {*step.operands}:
            constants[len(steps)] = _evaluate(step, constants, ())
        steps.append(step)
        return len(steps) - 1

    def scalar(
        self, rewriter: Rewriter, position: int, dtype: DType, convert: Callable[[Array], Array]
    ) -> int:
        """A constant or a parameter that is a function of the host's value for an old step."""
        (_, constants, parameters), number = self.host, self.on_host[position]
        if number in constants:
            return rewriter.add(Constant(convert(constants[number]).tobytes()), (), (), dtype)
        parameters.append((number, convert))
        return rewriter.add(Parameter(len(parameters) - 1), (), (), dtype)

    def on_device(self, rewriter: Rewriter, step: Step) -> int:
        position, op = rewriter.position, step.op
        if position in self.analysis.comparisons:
            return self.compare(rewriter, step)
        if not isinstance(op, Control):
            return _demote(rewriter, step)
        given = {k: self.on_host[x] for k, x in self.analysis.passed_by_host(position).items()}
        scopes = [
            _Scope(body, (*self.prefix, position, number), self.refuse, self.host, given)
            for number, body in enumerate(op.bodies)
        ]
        bodies = [rewriter.body(number, scope.rules()) for number, scope in enumerate(scopes)]
        return rewriter.keep(step._replace(op=with_bodies(op, bodies)))

    def compare(self, rewriter: Rewriter, step: Step) -> int:
        """A comparison of a narrow tensor, its one operand, with a float64 of the host."""
        op, (x,), shape, _ = step
        assert isinstance(op, Map)
        _, scalar = self.analysis.comparisons[rewriter.position]
        is_left = scalar == rewriter.source.steps[rewriter.position].operands[0]
        name, dtype = "equal" if op.name == "not_equal" else op.name, rewriter.steps[x].dtype
        dtype = F32 if is_float(dtype) else U8 if dtype == BOOL else dtype
        ends = (partial(host_scalars.integer_bound, name, is_left, dtype, end) for end in (0, 1))
        bounds = [self.scalar(rewriter, scalar, I32 if dtype == F32 else dtype, f) for f in ends]
        (holds,) = rewriter.expand(_is_between, x, *bounds)
        return (
            holds if name == op.name else rewriter.add(Map("bitwise_invert"), [holds], shape, BOOL)
        )
