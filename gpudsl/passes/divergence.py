"""Divergence analysis: what it takes to run a scalar program on the lanes of a vector, in lockstep.

Every statement runs for all lanes, under a mask of those that have reached it. The others are
inactive: they wait in the other arm of an `If`, or at the end of a block that they have exited. An
assignment must be masked only if an inactive lane will read the old value, so most are not. A
variable that is never masked and depends only on such variables is uniform, as a loop counter is.
"""

from collections import Counter
from functools import lru_cache

from gpudsl.graph import scalar_ir as s
from gpudsl.graph.scalar_ops import SCALAR_OPS
from gpudsl.passes.kernel_inlining import FlatProgram
from gpudsl.passes.liveness import Live, Liveness, exit_labels, targets_of, variables_read

_TRIPS = 32  # The assumed trip count of any loop.
_ACCESS_COST, _CALL_COST = 6, 100


def cost_of(body: s.Body, trips: int = _TRIPS) -> int:
    """Rough time, in additions, if each loop makes that many `trips`."""
    total = 0
    for statement in body:
        match statement:
            case s.Let(target, name, operands):
                is_copy = name == "cast" and operands[0].dtype == target.dtype
                total += 0 if is_copy else SCALAR_OPS[name].cost
            case s.Load() | s.Store():
                total += _ACCESS_COST
            case s.Extern() | s.Print():
                total += _CALL_COST
        inner = sum(1 + cost_of(nested, trips) for nested in s.bodies_of(statement))
        total += inner * (trips if isinstance(statement, s.Loop) else 1)
    return total


def _without_nan_paths(body: s.Body) -> s.Body:
    """`body` without each `if x != x:` that lies in no loop."""
    result: list[s.Statement] = []
    for statement in body:
        match result[-1:], statement:
            case [s.Let(is_nan, "not_equal", (a, b))], s.If(flag, _, ()) if (a, flag) == (
                b,
                is_nan,
            ):
                pass
            case _, s.If(flag, then, otherwise):
                result.append(s.If(flag, _without_nan_paths(then), _without_nan_paths(otherwise)))
            case _, s.Block(label, inner):
                result.append(s.Block(label, _without_nan_paths(inner)))
            case _:
                result.append(statement)
    return tuple(result)


class Divergence:
    """The divergence analysis of a flat program, with its costs.

    Attributes:
        masked: The `id` of each statement that must not change its target in inactive lanes.
        cost: Rough time, in additions.
        size: The same, with each loop counted once.
        itemsize: The width, 4 or 8, of most of its arithmetic.
        local_bytes: The size of one lane's local arrays.
        is_plain: Whether it has no loop, local array or side effect, and so is cheap to repeat.
        usually_loops: Whether it has a loop outside the arms that only a NaN takes. Those arms
            count for nothing in `cost`, `itemsize` and `is_usually_plain` either.
    """

    def __init__(self, flat: FlatProgram) -> None:
        self.live = Liveness(flat.body, frozenset(flat.results))
        self.masked: set[int] = set()
        self._masked_targets: set[s.Variable] = set()
        self._mark(flat.body, frozenset(), set())
        self._statements = statements = list(s.walk(flat.body))
        arrays = {x.array for x in statements if isinstance(x, s.Store | s.Load)}
        self.local_bytes = sum(x.size * x.dtype.itemsize for x in arrays if isinstance(x, s.Local))
        has_loop = any(isinstance(x, s.Loop) for x in statements)
        self.prints = any(isinstance(x, s.Print) for x in statements)
        has_effects = any(isinstance(x, s.Store | s.Extern | s.Print) for x in statements)
        self.is_plain = not (has_loop or has_effects)
        usual = _without_nan_paths(flat.body)
        self.usually_loops = any(isinstance(x, s.Loop) for x in s.walk(usual))
        self.is_usually_plain = not (self.usually_loops or has_effects)
        self.cost, self.size = cost_of(usual), cost_of(flat.body, 1)
        varying = self.varying(frozenset(flat.parameters))
        lets = (x for x in s.walk(usual) if isinstance(x, s.Let) and x.name != "cast")
        widths = Counter(max(4, x.operands[-1].dtype.itemsize) for x in lets if x.target in varying)
        self.itemsize = 8 if widths[8] > widths[4] else 4

    def _mark(self, body: s.Body, waiting: Live, exited: set[int]) -> None:
        """`waiting` is live for lanes in another arm; other lanes wait at the labels `exited`."""
        live = self.live
        for statement in body:
            match statement:
                case s.If(_, then, otherwise):
                    after = live.after[id(statement)]
                    live_in_else = live.before[id(otherwise[0])] if otherwise else after
                    self._mark(then, waiting | live_in_else, exited)
                    ends_in_exit = bool(then) and isinstance(then[-1], s.Exit)
                    self._mark(otherwise, waiting if ends_in_exit else waiting | after, exited)
                case s.Block(label, inner):
                    self._mark(inner, waiting, exited)
                    exited.discard(label)
                case s.Loop(inner):
                    exited |= exit_labels(inner)
                    self._mark(inner, waiting, exited)
                case s.Exit(label):
                    exited.add(label)
            for target in targets_of(statement):
                if target in waiting or any(target in live.at_exit[x] for x in exited):
                    self.masked.add(id(statement))
                    self._masked_targets.add(target)

    def varying(self, parameters: frozenset[s.Variable]) -> set[s.Variable]:
        """The variables that may differ between lanes, given the parameters that do."""
        varying, count = self._masked_targets | parameters, -1
        while count != len(varying):
            count = len(varying)
            for statement in self._statements:
                is_local = isinstance(statement, s.Load) and isinstance(statement.array, s.Local)
                is_per_lane = is_local or isinstance(statement, s.Extern)
                if is_per_lane or not varying.isdisjoint(variables_read(statement)):
                    varying.update(targets_of(statement))
        return varying

    def changed_by(self, body: s.Body, live: Live) -> list[s.Variable]:
        """The variables that `body` sets which are in `live`, masked, or live at an exit of it."""
        live = live.union(*(self.live.at_exit[label] for label in exit_labels(body)))
        changed = {
            target: None
            for statement in s.walk(body)
            for target in targets_of(statement)
            if target in live or id(statement) in self.masked
        }
        return list(changed)


divergence_of = lru_cache(maxsize=256)(Divergence)
