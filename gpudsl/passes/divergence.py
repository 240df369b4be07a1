"""What it takes to run a flat scalar program for several elements at once, in step.

Every statement runs for all of them, under a mask of those that have reached it. The others are
*parked*: in the other arm of an `If`, or at the end of a block that they have left. A variable
need be kept for them only if they will read it, so most assignments need no mask. A variable that
needs none, and is made only from its like, is the same in all lanes, as a loop's counter is.
"""

from collections import Counter
from functools import lru_cache

from gpudsl.graph import scalar_ir as s
from gpudsl.graph.scalar_ops import SCALAR_OPS
from gpudsl.passes.kernel_inlining import Flat
from gpudsl.passes.liveness import Live, Liveness, targets_of, variables_read, ways_out

_TRIPS = 32  # The guess for any loop.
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
        inner = sum(1 + cost_of(each, trips) for each in s.bodies_of(statement))
        total += inner * (trips if isinstance(statement, s.Loop) else 1)
    return total


class Divergence:
    """The analysis of a flat program.

    Attributes:
        masked: The `id` of each statement that must leave its target alone in parked lanes.
        kept: The targets of those.
        itemsize: The width, 4 or 8, of most of its arithmetic.
        local_bytes: The room that one element's arrays take.
        is_plain: Whether it is short straight code, which costs little to repeat.
    """

    def __init__(self, flat: Flat) -> None:
        self.flat, self.live = flat, Liveness(flat.body, frozenset(flat.results))
        self.masked: set[int] = set()
        self.kept: set[s.Variable] = set()
        self._mark(flat.body, frozenset(), set())
        self.statements = every = list(s.walk(flat.body))
        arrays = {x.array for x in every if isinstance(x, s.Store | s.Load)}
        self.local_bytes = sum(x.size * x.dtype.itemsize for x in arrays if isinstance(x, s.Local))
        self.has_loop = any(isinstance(each, s.Loop) for each in every)
        self.prints = any(isinstance(each, s.Print) for each in every)
        self.is_plain = not any(isinstance(x, s.Loop | s.Store | s.Extern | s.Print) for x in every)
        self.cost, self.size = cost_of(flat.body), cost_of(flat.body, 1)
        varying = self.varying(frozenset(flat.parameters))
        lets = (
            x for x in every if isinstance(x, s.Let) and x.name != "cast" and x.target in varying
        )
        widths = Counter(max(4, each.operands[-1].dtype.itemsize) for each in lets)
        self.itemsize = 8 if widths[8] > widths[4] else 4

    def _mark(self, body: s.Body, waiting: Live, parked: set[int]) -> None:
        live = self.live
        for statement in body:
            match statement:
                case s.If(_, then, otherwise):
                    after = live.after[id(statement)]
                    to_come = live.before[id(otherwise[0])] if otherwise else after
                    self._mark(then, waiting | to_come, parked)
                    has_left = bool(then) and isinstance(then[-1], s.Exit)
                    self._mark(otherwise, waiting if has_left else waiting | after, parked)
                case s.Block(label, inner):
                    self._mark(inner, waiting, parked)
                    parked.discard(label)
                case s.Loop(inner):
                    parked |= ways_out(inner)
                    self._mark(inner, waiting, parked)
                case s.Exit(label):
                    parked.add(label)
            for target in targets_of(statement):
                if target in waiting or any(target in live.at_exit[each] for each in parked):
                    self.masked.add(id(statement))
                    self.kept.add(target)

    def varying(self, parameters: frozenset[s.Variable]) -> set[s.Variable]:
        """The variables that may differ between lanes, given the parameters that do."""
        found, count = self.kept | parameters, -1
        while count != len(found):
            count = len(found)
            for each in self.statements:
                is_own = isinstance(each, s.Extern) or isinstance(
                    getattr(each, "array", 0), s.Local
                )
                if is_own or not found.isdisjoint(variables_read(each)):
                    found.update(targets_of(each))
        return found

    def changed_by(self, body: s.Body, wanted: Live) -> list[s.Variable]:
        """The variables that `body` sets, and that are `wanted`, or read after one of its exits."""
        wanted = wanted.union(*(self.live.at_exit[label] for label in ways_out(body)))
        found = {
            target: None
            for statement in s.walk(body)
            for target in targets_of(statement)
            if target in wanted or id(statement) in self.masked
        }
        return list(found)


divergence_of = lru_cache(maxsize=256)(Divergence)
