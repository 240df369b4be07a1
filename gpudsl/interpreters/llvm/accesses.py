"""Prints loads and stores as LLVM IR. None reaches past its first and last active lanes."""

from typing import NamedTuple

from gpudsl.compiler.hardware import CACHE_LINE, TINY
from gpudsl.interpreters.llvm.instructions import Function, numbers, suffix, vector_of

# With no masked load or store, a partial vector is copied through the stack, lane by lane.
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


class Span(NamedTuple):
    """`lanes` elements of memory, `stride` elements apart. The strings are LLVM operands.

    `count` is the number of active lanes, at least 1, or None for all. `can_mask` says whether
    the processor has masked loads and stores for elements of this size. A gather or a scatter
    has a vector of `offsets` from the pointer, in place of the stride.
    """

    pointer: str
    scalar: str
    itemsize: int
    lanes: int
    stride: str
    count: str | None  # type: ignore[assignment]
    can_mask: bool
    offsets: str | None

    @property
    def type(self) -> str:
        """The type of the whole vector."""
        return vector_of(self.scalar, self.lanes)


def load(f: Function, span: Span) -> str:
    """The vector in `span`."""
    pointer, scalar, itemsize, lanes, stride, count, can_mask, offsets = span

    def load_from(start: int) -> str:
        address = _offset(f, span, pointer, start) if start else pointer
        return f.value(f"load {span.type}, ptr {address}, align {itemsize}")

    if offsets is not None:
        return _load_lanes(f, span)
    if count is not None:
        if stride == "1" and can_mask:
            arguments = [*_mask_arguments(f, span), (span.type, "zeroinitializer")]
            return f.value(f.call(span.type, f"masked.load.{suffix(scalar, lanes)}.p0", arguments))
        f.emit(f"store {span.type} zeroinitializer, ptr %spill, align {itemsize}")
        _move(f, span, "%spill, i64 1", f"{pointer}, i64 {stride}")
        return f.value(f"load {span.type}, ptr %spill, align {itemsize}")
    if stride == "1":
        return load_from(0)
    if stride == "-1":
        return f.shuffle(span.type, load_from(1 - lanes), reversed(range(lanes)))
    if stride in map(str, range(2, TINY + 1)):
        # Whole vectors are cheaper than single elements. The last one ends at the last lane.
        step, result = int(stride), "poison"
        for part in range(step):
            start = min(part * lanes, (lanes - 1) * (step - 1))
            order = [
                lanes + n * step - start if 0 <= n * step - start < lanes else n
                for n in range(lanes)
            ]
            result = f.shuffle(span.type, result, order, load_from(start))
        return result
    return _load_lanes(f, span)


def _load_lanes(f: Function, span: Span) -> str:
    result, scalar = "poison", span.scalar
    for lane, address in enumerate(_lane_pointers(f, span)):
        element = f.value(f"load {scalar}, ptr {address}")
        result = f.value(f"insertelement {span.type} {result}, {scalar} {element}, i32 {lane}")
    return result


def store(f: Function, span: Span, x: str) -> None:
    """Stores the vector `x` in `span`."""
    pointer, scalar, itemsize, lanes, stride, count, can_mask, offsets = span
    if offsets is not None:
        _store_lanes(f, span, x)
    elif count is not None and stride == "1" and can_mask:
        arguments = [(span.type, x), *_mask_arguments(f, span)]
        f.emit(f.call("void", f"masked.store.{suffix(scalar, lanes)}.p0", arguments))
    elif count is not None:
        f.emit(f"store {span.type} {x}, ptr %spill, align {itemsize}")
        _move(f, span, f"{pointer}, i64 {stride}", "%spill, i64 1")
    elif stride == "1":
        f.emit(f"store {span.type} {x}, ptr {pointer}, align {itemsize}")
    else:
        _store_lanes(f, span, x)


def store_nontemporal(f: Function, span: Span, x: str) -> None:
    """Like `store`, for whole cache lines, which bypass the caches."""
    f.emit(f"store {span.type} {x}, ptr {span.pointer}, align {CACHE_LINE}, !nontemporal !1")


def prefetch(f: Function, span: Span, level: int) -> None:
    """Prefetches a line into that level of the caches, for reading."""
    arguments = [("ptr", span.pointer), ("i32", "0"), ("i32", str(4 - level)), ("i32", "1")]
    f.emit(f.call("void", "prefetch.p0", arguments))


def _store_lanes(f: Function, span: Span, x: str) -> None:
    for lane, address in enumerate(_lane_pointers(f, span)):
        element = f.value(f"extractelement {span.type} {x}, i32 {lane}")
        f.emit(f"store {span.scalar} {element}, ptr {address}")


def _offset(f: Function, span: Span, pointer: str, elements: str | int) -> str:
    return f.value(f"getelementptr {span.scalar}, ptr {pointer}, i64 {elements}")


def _lane_pointers(f: Function, span: Span) -> list[str]:
    if span.offsets is not None:
        extract = f"extractelement <{span.lanes} x i64> {span.offsets}, i32"
        offsets = (f.value(f"{extract} {lane}") for lane in range(span.lanes))
        return [_offset(f, span, span.pointer, offset) for offset in offsets]
    pointers = [span.pointer]
    for _ in range(span.lanes - 1):
        pointers.append(_offset(f, span, pointers[-1], span.stride))
    return pointers


def _mask_arguments(f: Function, span: Span) -> list[tuple[str, str]]:
    count = f.splat("i32", span.lanes, f.value(f"trunc i64 {span.count} to i32"))
    mask = f.value(f"icmp slt <{span.lanes} x i32> {numbers('i32', range(span.lanes))}, {count}")
    return [("ptr", span.pointer), ("i32", str(span.itemsize)), (f"<{span.lanes} x i1>", mask)]


def _move(f: Function, span: Span, target: str, source: str) -> None:
    assert span.lanes * span.itemsize <= SPILL_BYTES
    f.declare(_MOVE.format(t=span.scalar))
    f.emit(f"call void @move.{span.scalar}(ptr {target}, ptr {source}, i64 {span.count})")
