"""Static estimates of the work in a graph: its scalar operations and its bytes."""

import math

from gpudsl.graph import primitives as p
from gpudsl.graph import scalar_ir as s
from gpudsl.graph.graph import Graph
from gpudsl.graph.scalar_ops import SCALAR_OPS

# In scalar operations, for `by_cost`: the overhead of an iteration, and an unknown trip count.
_TRIP_COST, _UNKNOWN_TRIPS = 1000, 1 << 40


def count_flops(graph: Graph, *, by_cost: bool = False) -> int:
    """The scalar operations of `graph`, casts aside.

    `by_cost` weights each operation by its cost, and takes a loop of unknown length as very long.
    """
    total = 0
    for op, operands, shape, _ in graph.steps:
        match op:
            case p.Map(name) if name != "cast":
                total += math.prod(shape) * (SCALAR_OPS[name].cost if by_cost else 1)
            case p.Scatter():
                total += math.prod(graph.steps[operands[2]].shape)
            case p.Sort():
                total += math.prod(shape) * (shape[-1] - 1).bit_length() * (16 if by_cost else 1)
            case p.Loop(body, trips):
                flops = count_flops(body, by_cost=by_cost) + (_TRIP_COST if by_cost else 0)
                total += flops * (trips if trips is not None else _UNKNOWN_TRIPS if by_cost else 1)
            case p.Branch(bodies):
                total += max(count_flops(body, by_cost=by_cost) for body in bodies)
            case p.Run(program):
                flops = sum(isinstance(x, s.Let) and x.name != "cast" for x in program.statements())
                total += math.prod(shape) * (
                    flops if not by_cost else _UNKNOWN_TRIPS if program.may_go_on else 8 * flops
                )
            case p.Reduce() | p.Scan():
                total += math.prod(graph.steps[operands[0]].shape)
            case p.Call(_, body):
                total += count_flops(body, by_cost=by_cost)
    return total


def boundary_bytes(graph: Graph) -> int:
    """The bytes of the inputs and outputs of `graph`."""
    inputs = {step.op: step.nbytes for step in graph.steps if isinstance(step.op, p.Input)}
    return sum(inputs.values()) + sum(graph.steps[k].nbytes for k in graph.outputs)
