"""The derivatives of `checkpoint` and `custom_vjp`, and what all rules for bodies share."""

from collections.abc import Callable, Sequence

from gpudsl.base.dtypes import accumulator, is_inexact
from gpudsl.graph import composites, node
from gpudsl.graph.node import Node
from gpudsl.transforms.autodiff.cotangents import Sum
from gpudsl.transforms.autodiff.linearising import Active, Dual, or_zeros
from gpudsl.transforms.autodiff.slopes import total, widened
from gpudsl.transforms.autodiff.transposing import Opaque, Tangents
from gpudsl.transforms.dependence import mask_of, members, of_step
from gpudsl.transforms.facts import uniform
from gpudsl.transforms.ops.markers import Checkpoint, zeros_like
from gpudsl.transforms.replay import Body, closure


def varied_results(step: Active) -> list[int]:
    """The results of a step that are both useful, and depend on an operand with a tangent."""
    visit = step.visit
    found = of_step(visit.body.graph.steps[visit.position], differential=True).outputs
    active = mask_of(step.tangents)
    return [k for k in members(step.useful) if found[k] & active]


def with_pullback(
    results: Sequence[Node],
    varied: Sequence[int],
    tangents: Tangents,
    pull_back: Callable[[list[Node | None], dict[int, Sum]], None],
) -> list[Dual]:
    """`results`, of which those in `varied` get tangents that can only be transposed.

    `pull_back` takes a cotangent for each result, and by its number the sum of each operand that
    has one of `tangents`.
    """
    active = {k: t for k, t in enumerate(tangents) if t is not None}

    def transposed(cotangents: Tangents, sums: Sequence[Sum]) -> None:
        given = dict(zip(varied, cotangents, strict=True))
        pull_back(list(map(given.get, range(len(results)))), dict(zip(active, sums, strict=True)))

    types = [(results[k].shape, accumulator(results[k].dtype)) for k in varied]
    return _duals(results, varied, Opaque(transposed).of(list(active.values()), types))


def accumulating(
    pull_back: Callable[[Tangents, list[Node]], Sequence[Node]],
) -> Callable[[Tangents, dict[int, Sum]], None]:
    """For `with_pullback`, from a function that adds to the operands' totals so far."""

    def add_to(cotangents: Tangents, sums: dict[int, Sum]) -> None:
        totals = pull_back(cotangents, [or_zeros(each.pop(), each) for each in sums.values()])
        for each, cotangent in zip(sums.values(), totals, strict=True):
            each.add(cotangent)

    return add_to


def _duals(results: Sequence[Node], varied: Sequence[int], tangents: Sequence[Node]) -> list[Dual]:
    found = dict(zip(varied, tangents, strict=True))
    return [Dual(x, found.get(k)) for k, x in enumerate(results)]


def pushed_forward(step: Active, body: Body, varied: Sequence[int]) -> list[Node]:
    """The outputs of a body, and then the tangents of those in `varied`."""
    outputs = step.mode.linearise(body, list(map(Dual, step.primals, step.tangents)), step.useful)
    return [
        *(x.primal for x in outputs),
        *(or_zeros(outputs[k].tangent, outputs[k].primal) for k in varied),
    ]


def as_duals(values: Sequence[Node], varied: Sequence[int]) -> list[Dual]:
    """Pairs the results of `pushed_forward` again."""
    count = len(values) - len(varied)
    return _duals(values[:count], varied, values[count:])


def checkpoint_rule(step: Active) -> list[Dual]:
    """Reverse mode runs it again, behind barriers, so the compiler shares none of that work."""
    (body,), varied = step.visit.bodies, varied_results(step)
    if not step.mode.is_reverse:
        return as_duals(
            closure(lambda: pushed_forward(step, body, varied), ()).as_region(Checkpoint), varied
        )

    @accumulating
    def pull_back(cotangents: Tangents, totals: list[Node]) -> list[Node]:
        after = next(filter(None, cotangents))
        inputs = [
            composites.call("barrier", x, after)[0] if x.shape and uniform(x) is None else x
            for x in step.primals
        ]
        tape = step.mode.record(body, inputs, mask_of(step.tangents), mask_of(cotangents))
        return [*tape.pull_back(cotangents, dict(zip(tape.seeds, totals, strict=True))).values()]

    return with_pullback(step.results(), varied, step.tangents, pull_back)


def custom_rule(step: Active) -> list[Dual]:
    """The user's rule covers the arguments. What the function captured goes through its body."""
    (body,), count = step.visit.bodies, step.op.arguments
    results, varied = step.results(), varied_results(step)
    given, captured = step.tangents[:count], [*[None] * count, *step.tangents[count:]]

    def backward(*cotangents: Node | None) -> list[Node]:
        pairs = zip(cotangents, results, strict=True)
        rounded = [node.cast(g, y.dtype) if g else zeros_like(y) for g, y in pairs]
        return list(map(widened, step.op.backward(step.primals, results, rounded)))

    def pull_back(cotangents: Tangents, sums: dict[int, Sum]) -> None:
        found = backward(*cotangents)
        for k, each in sums.items():
            each.add(found[k])

    terms: list[list[Dual]] = []
    if any(captured):
        terms.append(
            step.mode.linearise(body, list(map(Dual, step.primals, captured)), step.useful)
        )
    if any(given) and step.mode.is_reverse:
        terms.append(with_pullback(results, varied, given, pull_back))
    elif any(given):  # Forward mode is the transpose of `backward`.
        zeros = [or_zeros(None, y) for y in results]
        linear, constants = closure(backward, zeros)
        floats = mask_of(is_inexact(y.dtype) for y in results)
        tape = step.mode.record(linear, [*zeros, *constants], floats, mask_of(given))
        found = tape.pull_back(given)
        terms.append([Dual(y, found.get(k)) for k, y in enumerate(results)])
    return [Dual(y, total([x[k].tangent for x in terms])) for k, y in enumerate(results)]
