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
    the processor has masked loads and stores for elements of this size.
    """

    pointer: str
    scalar: str
    itemsize: int
    lanes: int
    stride: str
    count: str | None  # type: ignore[assignment]
    can_mask: bool

    @property
    def type(self) -> str:
        """The type of the whole vector."""
        return vector_of(self.scalar, self.lanes)


def load(f: Function, span: Span) -> str:
    """The vector in `span`."""
    pointer, scalar, itemsize, lanes, stride, count, can_mask = span

    def load_from(start: int) -> str:
        address = (
            f.value(f"getelementptr {scalar}, ptr {pointer}, i64 {start}") if start else pointer
        )
        return f.value(f"load {span.type}, ptr {address}, align {itemsize}")

    if count is not None:
        if stride == "1" and can_mask:
            arguments = [*_mask_arguments(f, span), (span.type, "zeroinitializer")]
            return f.value(f.call(span.type, f"masked.load.{suffix(scalar, lanes)}.p0", arguments))
        f.lines.append(f"  store {span.type} zeroinitializer, ptr %spill, align {itemsize}")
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
    return _load_lanes(f, span, _strided_pointers(f, span))


def gather(f: Function, span: Span, offsets: str) -> str:
    """The elements at a vector of `offsets` from the pointer."""
    return _load_lanes(f, span, _indexed_pointers(f, span, offsets))


def scatter(f: Function, span: Span, offsets: str, x: str) -> None:
    """Stores the lanes of `x` at a vector of `offsets` from the pointer."""
    _store_lanes(f, span, _indexed_pointers(f, span, offsets), x)


def _indexed_pointers(f: Function, span: Span, offsets: str) -> list[str]:
    pointers = []
    for lane in range(span.lanes):
        offset = f.value(f"extractelement <{span.lanes} x i64> {offsets}, i32 {lane}")
        pointers.append(f.value(f"getelementptr {span.scalar}, ptr {span.pointer}, i64 {offset}"))
    return pointers


def _load_lanes(f: Function, span: Span, pointers: list[str]) -> str:
    result, scalar = "poison", span.scalar
    for lane, address in enumerate(pointers):
        element = f.value(f"load {scalar}, ptr {address}")
        result = f.value(f"insertelement {span.type} {result}, {scalar} {element}, i32 {lane}")
    return result


def store(f: Function, span: Span, x: str) -> None:
    """Stores the vector `x` in `span`."""
    pointer, scalar, itemsize, lanes, stride, count, can_mask = span
    if count is not None and stride == "1" and can_mask:
        arguments = [(span.type, x), *_mask_arguments(f, span)]
        f.lines.append("  " + f.call("void", f"masked.store.{suffix(scalar, lanes)}.p0", arguments))
    elif count is not None:
        f.lines.append(f"  store {span.type} {x}, ptr %spill, align {itemsize}")
        _move(f, span, f"{pointer}, i64 {stride}", "%spill, i64 1")
    elif stride == "1":
        f.lines.append(f"  store {span.type} {x}, ptr {pointer}, align {itemsize}")
    else:
        _store_lanes(f, span, _strided_pointers(f, span), x)


def store_nontemporal(f: Function, span: Span, x: str) -> None:
    """Like `store`, for whole cache lines, which bypass the caches."""
    f.lines.append(
        f"  store {span.type} {x}, ptr {span.pointer}, align {CACHE_LINE}, !nontemporal !1"
    )


def prefetch(f: Function, span: Span) -> None:
    """Prefetches a cache line into L2, for reading."""
    arguments = [("ptr", span.pointer), ("i32", "0"), ("i32", "2"), ("i32", "1")]
    f.lines.append("  " + f.call("void", "prefetch.p0", arguments))


def _store_lanes(f: Function, span: Span, pointers: list[str], x: str) -> None:
    for lane, address in enumerate(pointers):
        element = f.value(f"extractelement {span.type} {x}, i32 {lane}")
        f.lines.append(f"  store {span.scalar} {element}, ptr {address}")


def _strided_pointers(f: Function, span: Span) -> list[str]:
    pointers = [span.pointer]
    for _ in range(span.lanes - 1):
        pointers.append(
            f.value(f"getelementptr {span.scalar}, ptr {pointers[-1]}, i64 {span.stride}")
        )
    return pointers


def _mask_arguments(f: Function, span: Span) -> list[tuple[str, str]]:
    count = f.splat("i32", span.lanes, f.value(f"trunc i64 {span.count} to i32"))
    mask = f.value(f"icmp slt <{span.lanes} x i32> {numbers('i32', range(span.lanes))}, {count}")
    return [("ptr", span.pointer), ("i32", str(span.itemsize)), (f"<{span.lanes} x i1>", mask)]


def _move(f: Function, span: Span, target: str, source: str) -> None:
    assert span.lanes * span.itemsize <= SPILL_BYTES
    f.declarations[_MOVE.format(t=span.scalar)] = None
    f.lines.append(f"  call void @move.{span.scalar}(ptr {target}, ptr {source}, i64 {span.count})")
