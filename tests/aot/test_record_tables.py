"""A table gives back the records that it was written from, and its readers refuse any other."""

import json
import random
import zlib
from typing import NamedTuple

import pytest

import gpudsl as gd
from gpudsl.aot import functions
from gpudsl.base import record_tables, records
from tests.aot.test_functions import TEXT, mutated, places

FUNCTION = functions.read(TEXT)


class Mixed(NamedTuple):
    items: list[int | bool | str | None]
    sizes: dict[int, tuple[bytes, ...]]
    later: int = 7


def table(atoms, *levels):
    return zlib.compress(json.dumps({"atoms": atoms, "levels": levels}).encode())


@pytest.mark.parametrize("record", [FUNCTION, Mixed([1, True, "1", 0, False, None], {2: (b"",)})])
def test_both_readers_give_what_was_written(record):
    data = record_tables.written(record)
    again = record_tables.read(type(record), data)
    assert (again, records.dumped(again)) == (record, records.dumped(record))
    assert record_tables.written(again) == data
    assert records.typed(type(record), record_tables.as_plain(data, 10**6)) == record


def test_a_field_with_a_default_may_be_absent():
    data = table(
        [], [["list", 0, 1, []], ["dict", 0, 1, []]], [["Mixed", ["items", "sizes"], 1, [0, 1]]]
    )
    assert record_tables.read(Mixed, data) == Mixed([], {})


def test_only_the_records_of_its_type_are_made():
    with pytest.raises(gd.InvalidArgument, match="a Mixed holds no "):
        record_tables.read(Mixed, record_tables.written(FUNCTION))


def test_a_small_table_of_a_huge_value_is_refused():
    doubling = ([["tuple", 2, 1, [level, 0]]] for level in range(100))
    with pytest.raises(gd.InvalidArgument, match="stands for over 1,000,000 bytes"):
        record_tables.as_plain(table([0], *doubling), 10**6)


def test_a_changed_table_is_read_or_refused():
    data, refused = json.loads(zlib.decompress(record_tables.written(FUNCTION))), 0
    every = list(places(data))
    for seed in range(100):
        changed = zlib.compress(json.dumps(mutated(data, every, random.Random(seed))).encode())
        try:
            functions.checked(record_tables.as_plain(changed, 10**6))
        except gd.InvalidArgument:
            refused += 1
    assert 50 < refused < 100
    for cut in (b"", b"{}", record_tables.written(FUNCTION)[:-9]):
        with pytest.raises(gd.InvalidArgument):
            record_tables.as_plain(cut, 10**6)
