"""The LLVM spelling of loads and stores. None touches memory outside its active lanes' span."""

from typing import NamedTuple

from gpudsl.compiler.hardware import CACHE_LINE, TINY
from gpudsl.interpreters.llvm.instructions import Function, numbers, suffix, vector_of

# A partial vector that no instruction can move goes through the stack, an element at a time.
SPILL_BYTES = 2048
_MOVE = """\
define internal void @move.{t}(
    ptr %to, i64 %to.stride, ptr %from, i64 %from.stride, i64 %count) noinline nounwind {{
entry:
  br label %next
next:
  %lane = phi i64 [0, %entry], [%after, %next]
  %i = mul i64 %lane, %from.stride
  %source = getelementptr {t}, ptr %from, i64 %i
  %x = load {t}, ptr %source
  %o = mul i64 %lane, %to.stride
  %target = getelementptr {t}, ptr %to, i64 %o
  store {t} %x, ptr %target
  %after = add i64 %lane, 1
  %more = icmp slt i64 %after, %count
  br i1 %more, label %next, label %done
done:
  ret void
}}"""


class Place(NamedTuple):
    """Some lanes of memory. `count` is at least 1, or None for all lanes."""

    pointer: str
    scalar: str
    itemsize: int
    lanes: int
    stride: str
    count: str | None  # type: ignore[assignment]
    can_mask: bool

    @property
    def kind(self) -> str:
        """The type of the whole vector."""
        return vector_of(self.scalar, self.lanes)


def load(f: Function, place: Place) -> str:
    """The vector at `place`."""
    pointer, scalar, itemsize, lanes, stride, count, can_mask = place

    def run(start: int) -> str:
        at = f.value(f"getelementptr {scalar}, ptr {pointer}, i64 {start}") if start else pointer
        return f.value(f"load {place.kind}, ptr {at}, align {itemsize}")

    if count is not None:
        if stride == "1" and can_mask:
            arguments = [*_masked(f, place), (place.kind, "zeroinitializer")]
            return f.value(f.call(place.kind, f"masked.load.{suffix(scalar, lanes)}.p0", arguments))
        f.lines.append(f"  store {place.kind} zeroinitializer, ptr %spill, align {itemsize}")
        _move(f, place, "%spill, i64 1", f"{pointer}, i64 {stride}")
        return f.value(f"load {place.kind}, ptr %spill, align {itemsize}")
    if stride == "1":
        return run(0)
    if stride == "-1":
        return f.shuffle(place.kind, run(1 - lanes), reversed(range(lanes)))
    if stride in map(str, range(2, TINY + 1)):
        # Whole vectors are cheaper than single elements. The last one ends at the last lane.
        step, result = int(stride), "poison"
        for part in range(step):
            start = min(part * lanes, (lanes - 1) * (step - 1))
            order = [
                lanes + n * step - start if 0 <= n * step - start < lanes else n
                for n in range(lanes)
            ]
            result = f.shuffle(place.kind, result, order, run(start))
        return result
    return _one_by_one(f, place, _each_lane(f, place))


def gather(f: Function, place: Place, offsets: str) -> str:
    """The elements at a vector of `offsets` from the pointer."""
    return _one_by_one(f, place, _at_offsets(f, place, offsets))


def scatter(f: Function, place: Place, offsets: str, x: str) -> None:
    """Puts the lanes of `x` at a vector of `offsets` from the pointer."""
    _store_one_by_one(f, place, _at_offsets(f, place, offsets), x)


def _at_offsets(f: Function, place: Place, offsets: str) -> list[str]:
    pointers = []
    for lane in range(place.lanes):
        offset = f.value(f"extractelement <{place.lanes} x i64> {offsets}, i32 {lane}")
        pointers.append(f.value(f"getelementptr {place.scalar}, ptr {place.pointer}, i64 {offset}"))
    return pointers


def _one_by_one(f: Function, place: Place, pointers: list[str]) -> str:
    result, scalar = "poison", place.scalar
    for lane, at in enumerate(pointers):
        element = f.value(f"load {scalar}, ptr {at}")
        result = f.value(f"insertelement {place.kind} {result}, {scalar} {element}, i32 {lane}")
    return result


def store(f: Function, place: Place, x: str) -> None:
    """Puts the vector `x` at `place`."""
    pointer, scalar, itemsize, lanes, stride, count, can_mask = place
    if count is not None and stride == "1" and can_mask:
        arguments = [(place.kind, x), *_masked(f, place)]
        f.lines.append("  " + f.call("void", f"masked.store.{suffix(scalar, lanes)}.p0", arguments))
    elif count is not None:
        f.lines.append(f"  store {place.kind} {x}, ptr %spill, align {itemsize}")
        _move(f, place, f"{pointer}, i64 {stride}", "%spill, i64 1")
    elif stride == "1":
        f.lines.append(f"  store {place.kind} {x}, ptr {pointer}, align {itemsize}")
    else:
        _store_one_by_one(f, place, _each_lane(f, place), x)


def stream(f: Function, place: Place, x: str) -> None:
    """Like `store`, for whole cache lines, which are then neither read first nor kept."""
    f.lines.append(
        f"  store {place.kind} {x}, ptr {place.pointer}, align {CACHE_LINE}, !nontemporal !1"
    )


def prefetch(f: Function, place: Place) -> None:
    """Starts to bring a line into the second-level cache, for reading."""
    arguments = [("ptr", place.pointer), ("i32", "0"), ("i32", "2"), ("i32", "1")]
    f.lines.append("  " + f.call("void", "prefetch.p0", arguments))


def _store_one_by_one(f: Function, place: Place, pointers: list[str], x: str) -> None:
    for lane, at in enumerate(pointers):
        element = f.value(f"extractelement {place.kind} {x}, i32 {lane}")
        f.lines.append(f"  store {place.scalar} {element}, ptr {at}")


def _each_lane(f: Function, place: Place) -> list[str]:
    pointers = [place.pointer]
    for _ in range(place.lanes - 1):
        pointers.append(
            f.value(f"getelementptr {place.scalar}, ptr {pointers[-1]}, i64 {place.stride}")
        )
    return pointers


def _masked(f: Function, place: Place) -> list[tuple[str, str]]:
    count = f.splat("i32", place.lanes, f.value(f"trunc i64 {place.count} to i32"))
    mask = f.value(f"icmp slt <{place.lanes} x i32> {numbers('i32', range(place.lanes))}, {count}")
    return [("ptr", place.pointer), ("i32", str(place.itemsize)), (f"<{place.lanes} x i1>", mask)]


def _move(f: Function, place: Place, target: str, source: str) -> None:
    assert place.lanes * place.itemsize <= SPILL_BYTES
    f.declarations[_MOVE.format(t=place.scalar)] = None
    f.lines.append(
        f"  call void @move.{place.scalar}(ptr {target}, ptr {source}, i64 {place.count})"
    )
