import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tidings.protocol.fragments import (
    OFFSET_MAX,
    Fragment,
    Inventory,
    Marker,
    marker_key,
    parse_key,
    parse_marker_key,
)
from tidings.protocol.specs import Codec

NAME = "0000000000000000-0000000000000006-f572d396fae9206628714fb2ce00f72e94f2258f"


def ranges(limit):
    return st.lists(st.integers(0, limit), min_size=2, max_size=2, unique=True).map(sorted)


def fragment(begin, end, store=""):
    return Fragment("a/b", begin, end, bytes(20), Codec.NONE, store)


@settings(deadline=None)
@given(
    ranges(OFFSET_MAX),
    st.binary(min_size=20, max_size=20),
    st.sampled_from(Codec),
    st.sampled_from(["", "date=2030-01-02", "date=2030/01/hour=02"]),
)
def test_a_key_parses_back(span, sha1, codec, postfix):
    original = Fragment("a/b", *span, sha1, codec, "file:///store/", postfix, 99)
    assert parse_key("a/b", original.key, "file:///store/", 99) == original


@pytest.mark.parametrize(
    "key",
    [
        f"a/b/c/{NAME}.gz",
        f"a/b/c/day=1/{NAME}.gz",
        f"a/bc/{NAME}.gz",
        f"a/b//{NAME}.gz",
        f"a/b/day=1/../{NAME}.gz",
        f"a/b/{NAME}.bz2",
        f"a/b/{NAME}.gz.crc",
        f"a/b/{NAME}.gz\n",
        f"a/b/.{NAME}.gz",
        f"a/b/{NAME.upper()}.gz",
        f"a/b/{'0' * 16}-{'0' * 16}-{'0' * 40}.raw",
        f"a/b/{'0' * 16}-{'f' * 16}-{'0' * 40}.raw",
        "a/b/",
    ],
)
def test_other_keys_are_not_the_journals(key):
    assert parse_key("a/b", key, "", 0) is None


def test_a_marker_is_its_name():
    marker, key = (
        Marker("gap", 6, 255),
        f"_tidings/markers/a%2Fb/v1-{6:016x}-{255:016x}.gap",
    )
    assert marker_key("a/b", marker) == key
    assert parse_marker_key("a/b", key) == marker
    assert parse_marker_key("a/b", "_tidings/markers/a%2Fb/.DS_Store") is None


@settings(deadline=None)
@given(st.lists(ranges(24), max_size=10), st.integers(0, 10), st.integers(0, 25))
def test_an_inventory_agrees_with_a_set_of_offsets(spans, listed, offset):
    inventory = Inventory(fragment(*span) for span in spans[:listed])
    for span in spans[listed:]:
        inventory.add(fragment(*span))
    held = {at for begin, end in spans for at in range(begin, end)}
    outermost = sorted(
        {
            (b, e)
            for b, e in spans
            if not any(b >= B and e <= E and [b, e] != [B, E] for B, E in spans)
        }
    )

    assert [(f.begin, f.end) for f in inventory.fragments] == outermost
    assert inventory.end == max(held, default=-1) + 1
    assert inventory.next_begin(offset) == min(
        (b for b, _ in outermost if b > offset), default=None
    )
    for end in range(offset, 26):
        assert inventory.covers(offset, end) == held.issuperset(range(offset, end))
    run, at = inventory.run(offset, 99), offset
    for found in run:
        assert found.begin <= at < found.end
        at = found.end
    assert at not in held
    assert inventory.run(offset, 2) == run[:2]


def test_of_two_copies_the_first_stays():
    inventory = Inventory([fragment(0, 5, "first"), fragment(0, 5, "second")])
    assert [found.store for found in inventory.fragments] == ["first"]


def test_markers_move_the_end_and_explain_holes_and_only_a_pruned_one_covers():
    start, pruned, gap = Marker("start", 0, 0), Marker("pruned", 0, 5), Marker("gap", 9, 100)
    inventory = Inventory([fragment(5, 9)], [gap, start])
    inventory.add(pruned)
    inventory.add(gap)

    assert list(inventory.markers) == [start, pruned, gap]
    assert inventory.end == 100
    assert [inventory.marker_at(at) for at in (0, 4, 5, 9, 100)] == [
        pruned,
        pruned,
        None,
        gap,
        None,
    ]
    assert inventory.covers(0, 9)
    assert not inventory.covers(0, 10)
