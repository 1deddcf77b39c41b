"""Push-relabel over a flow network that is never built.

The network runs source → item → item-in-zone → member → sink, and has an arc for nearly every pair
of item and member. But a residual path only ever enters an item's nodes from one member to leave
them for another: it moves one unit. So members are the only nodes here. There is an arc from one
to another while some unit on the first may move to the second, and a set of members is an integer
with a bit for each, so that all of a unit's arcs are tested at once.

A member's height is a lower bound on the moves that it takes to make room there. Excess is pushed
downhill, a member with no downhill arc is relabelled, and a gap in the heights cuts off all above
it. Pushes look ahead: none is made until the whole way down is known. Excess that cannot reach the
sink therefore disturbs nothing, which matters because each move copies real data.
"""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Final

NOWHERE: Final = -1  # Where a new unit comes from.
_CUT_OFF: Final = -1  # The height of a member with no path to the sink.


def bits(members: int) -> Iterator[int]:
    while members:
        lowest = members & -members
        yield lowest.bit_length() - 1
        members ^= lowest


class Network(ABC):
    """Units on members. A subclass says where each may go."""

    def __init__(self, limits: Sequence[int], units: list[dict[int, None]]) -> None:
        self.limits = limits
        self.units = units  # The items on each member, in order of arrival.
        self.pushes = 0  # Units of excess that have reached the sink.
        self.pushes_max: int | None = None
        self._capacities: Sequence[int] = ()
        self._heights: list[int] = []
        self._levels = [0, 0]  # The members at each height. Height 0 has room.
        self._untried: dict[int, list[int]] = {}  # Units that may still have a downhill arc.
        self._by_fullness: dict[float, int] = {}
        self._fullnesses: list[float] = []
        for member in range(len(limits)):
            self._toggle_fullness(member)

    @abstractmethod
    def options(self, item: int, source: int) -> int:
        """The members that the item's unit on `source` may move to."""

    def preferred(self, item: int, source: int, members: int) -> int:
        """The best of `members`, before their load is considered."""
        return members

    def eagerness(self, item: int, member: int) -> int:
        """Of the units that could leave a member, the most eager goes, then the last to arrive."""
        return 0

    @abstractmethod
    def moved(self, item: int, source: int, target: int) -> None: ...

    def shares(self, total: int, members: int) -> list[int]:
        """Each member's part of `total`, in proportion to its limit and rounded up."""
        whole = sum(self.limits[member] for member in bits(members)) or 1
        return [min(limit, -(-limit * total // whole)) for limit in self.limits]

    def open(self, capacities: Sequence[int], members: int) -> None:
        """Start afresh with these arcs to the sink. Only `members` may receive."""
        self._capacities = capacities
        self._heights = [_CUT_OFF] * len(capacities)
        self._levels = [0, 0]
        self._untried = {}
        for member in bits(members):
            self._set_height(member, int(len(self.units[member]) >= capacities[member]))

    def place(self, item: int, source: int, targets: int) -> bool:
        """Move the item's unit to one of `targets`, making room there if that can be done."""
        while self._levels[0] and self.pushes != self.pushes_max:
            target = self._lowest(item, source, targets, len(self._levels))
            if target == NOWHERE:
                break
            if self._heights[target] == 0:
                self.move(item, source, target)
                self.pushes += 1
                return True
            if (path := self._descend(target)) and self._push([(item, source, target), *path]):
                return True
            if path:
                break
        return False

    def level(self, total: int, members: int, tolerance: float = 0.0) -> None:
        """Bring members down to their shares of `total`, unless all are within `tolerance` of them.

        Those that are cut off from all room then share their own load among themselves.
        """
        while members:
            shares = self.shares(total, members)
            loads = {member: len(self.units[member]) for member in bits(members)}
            starved = any(load < (shares[m] - 1) * (1 - tolerance) for m, load in loads.items())
            bound = 1 if starved else 1 + tolerance
            over = [member for member, load in loads.items() if load > shares[member] * bound]
            if not over:
                return
            self.open(shares, members)
            for member in over:
                while len(self.units[member]) > shares[member] and self._discharge(member):
                    pass
            stuck = sum(1 << m for m in bits(members) if self._heights[m] == _CUT_OFF)
            if stuck == members:
                return
            members, total = stuck, sum(len(self.units[m]) for m in bits(stuck))

    def emptiest(self, item: int, members: int) -> int:
        for fullness in self._fullnesses:
            if tied := members & self._by_fullness[fullness]:
                # Scatter ties. Were members always paired alike, one's load would fall on another.
                turn = (item * 0x9E3779B1 + self.pushes * 0x85EBCA6B) >> 12
                skip = turn % tied.bit_length()
                tied >>= skip
                return skip + (tied & -tied).bit_length() - 1
        raise AssertionError("no member to choose from")

    def move(self, item: int, source: int, target: int) -> None:
        if source != NOWHERE:
            self._toggle_fullness(source)
            del self.units[source][item]
            self._toggle_fullness(source)
        self._toggle_fullness(target)
        self.units[target][item] = None
        self._toggle_fullness(target)
        self.moved(item, source, target)
        if target in self._untried:
            self._untried[target].append(item)
        if self._heights[target] == 0 and len(self.units[target]) >= self._capacities[target]:
            self._set_height(target, 1)

    def _discharge(self, member: int) -> bool:
        if not self._levels[0] or self.pushes == self.pushes_max:
            return False
        while self._heights[member] != _CUT_OFF:
            if path := self._descend(member):
                return self._push(path)
        return False

    def _descend(self, start: int) -> list[tuple[int, int, int]]:
        """Moves that lead downhill from `start` to room, or none if `start` had to be raised."""
        path: list[tuple[int, int, int]] = []
        member, height = start, self._heights[start]
        while self._heights[start] == height:
            if self._heights[member] == 0:
                return path
            if step := self._downhill(member):
                path.append(step)
                member = step[2]
            else:
                self._relabel(member)
                if path:
                    member = path.pop()[1]
        return []

    def _push(self, path: list[tuple[int, int, int]]) -> bool:
        # Two moves of one item can rule each other out, if heights have gone stale.
        for done, (item, source, target) in enumerate(path):
            if not self.options(item, source) >> target & 1:
                for item, source, target in reversed(path[:done]):
                    self.move(item, target, source)
                return False
            self.move(item, source, target)
        self.pushes += 1
        return True

    def _downhill(self, member: int) -> tuple[int, int, int] | None:
        units, height = self.units[member], self._heights[member]
        if member not in self._untried:
            self._untried[member] = sorted(units, key=lambda item: self.eagerness(item, member))
        untried = self._untried[member]
        lower = 0
        for level in self._levels[:height]:
            lower |= level
        while untried:
            item = untried[-1]
            if item in units and (targets := self.options(item, member) & lower):
                return item, member, self._lowest(item, member, targets, height)
            untried.pop()
        return None

    def _lowest(self, item: int, source: int, targets: int, below: int) -> int:
        for height in range(below):
            if found := targets & self._levels[height]:
                return self.emptiest(item, self.preferred(item, source, found))
        return NOWHERE

    def _relabel(self, member: int) -> None:
        reach = 0
        for item in self.units[member]:
            reach |= self.options(item, member)
        del self._untried[member]
        old = self._heights[member]
        lowest = next((h for h, level in enumerate(self._levels) if level & reach), None)
        self._set_height(member, _CUT_OFF if lowest is None else max(old, lowest + 1))
        if not self._levels[old]:
            for level in self._levels[old + 1 :]:
                for above in bits(level):
                    self._heights[above] = _CUT_OFF
            del self._levels[old + 1 :]

    def _set_height(self, member: int, height: int) -> None:
        if (old := self._heights[member]) != _CUT_OFF:
            self._levels[old] ^= 1 << member
        self._heights[member] = height
        if height == len(self._levels):
            self._levels.append(0)
        if height != _CUT_OFF:
            self._levels[height] |= 1 << member

    def _toggle_fullness(self, member: int) -> None:
        """Index the member by how full one more unit would make it, or take it out again."""
        fullness = (len(self.units[member]) + 1) / (self.limits[member] or 0.5)
        before = self._by_fullness.pop(fullness, 0)
        if after := before ^ 1 << member:
            self._by_fullness[fullness] = after
        if not before:
            bisect.insort(self._fullnesses, fullness)
        elif not after:
            self._fullnesses.remove(fullness)
