"""Static estimates of the work in a graph: its scalar operations and its bytes."""

import math
from functools import cache
from typing import get_args
from weakref import WeakKeyDictionary

from gpudsl.graph import primitives as p
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.graph import Graph, Step
from gpudsl.graph.scalar_ops import COSTS

# In scalar operations, for `by_cost`: the overhead of an iteration, and an unknown trip count.
_TRIP_COST, _UNKNOWN_TRIPS = 1000, 1 << 40
_RANDOM_ACCESS_COST, _EXTERN_COST = 16, 1000  # An access may miss the caches.
_BYTES_PER_OPERATION = 4
_FREE = frozenset({p.Input, p.Constant, p.Parameter, p.Iota, *get_args(p.View)})

# Without and with `by_cost`. A model has many calls of each body.
_counts = WeakKeyDictionary[Graph, int](), WeakKeyDictionary[Graph, int]()


def count_flops(graph: Graph, *, by_cost: bool = False) -> int:
    """The scalar operations of `graph`, casts aside.

    `by_cost` weights each operation by its cost, and takes a loop of unknown length as very long.
    """
    known = _counts[by_cost]
    if (count := known.get(graph)) is None:
        steps = (step for step in graph.steps if type(step.op) not in _FREE)
        count = known[graph] = sum(step_flops(graph, step, by_cost=by_cost) for step in steps)
    return count


def step_flops(graph: Graph, step: Step, *, by_cost: bool = False) -> int:
    """What one step of `graph` adds to `count_flops`."""
    op, operands, shape, _ = step
    match op:
        case p.Map(name) if name != "cast":
            return math.prod(shape) * (COSTS[name] if by_cost else 1)
        case p.Scatter():
            updates = math.prod(graph.steps[operands[2]].shape)
            return updates * _RANDOM_ACCESS_COST + math.prod(shape) if by_cost else updates
        case p.Gather() if by_cost:
            return math.prod(shape) * _RANDOM_ACCESS_COST
        case p.Map() | p.Assemble() | p.CheckIndex() if by_cost:
            return math.prod(shape)
        case p.Sort():
            return math.prod(shape) * (shape[-1] - 1).bit_length() * (16 if by_cost else 1)
        case p.Loop(body, trips):
            flops = count_flops(body, by_cost=by_cost) + (_TRIP_COST if by_cost else 0)
            if by_cost:  # The carry may be copied.
                flops += sum(body.steps[x].nbytes for x in body.outputs) // _BYTES_PER_OPERATION
            return flops * (trips if trips is not None else _UNKNOWN_TRIPS if by_cost else 1)
        case p.Branch(bodies):
            return max(count_flops(body, by_cost=by_cost) for body in bodies)
        case p.Run(program):
            flops = sum(isinstance(x, s.Let) and x.name != "cast" for x in program.statements())
            return math.prod(shape) * (_program_cost(program) if by_cost else flops)
        case p.Reduce() | p.Scan():
            return math.prod(graph.steps[operands[0]].shape)
        case p.Call(_, body):
            return count_flops(body, by_cost=by_cost)
    return 0


def _program_cost(program: s.Program) -> int:
    """The cost of one element. A function counts once for each call, on every branch."""

    @cache
    def of_function(number: int) -> int:
        return sum(map(of_statement, s.walk(program.functions[number].body)))

    def of_statement(statement: s.Statement) -> int:
        if isinstance(statement, s.Invoke | s.TailCall):
            return of_function(statement.function)
        if isinstance(statement, s.Extern | s.Print):
            return _EXTERN_COST
        return 8 if isinstance(statement, s.Let | s.Load) else 0

    if program.may_go_on:
        return _UNKNOWN_TRIPS
    return max(map(of_function, range(len(program.functions))))


def boundary_bytes(graph: Graph) -> int:
    """The bytes of the inputs and outputs of `graph`."""
    inputs = {step.op: step.nbytes for step in graph.steps if isinstance(step.op, p.Input)}
    return sum(inputs.values()) + sum(graph.steps[k].nbytes for k in graph.outputs)
