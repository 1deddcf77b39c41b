"""Whether members have room for items and, if not for all, which keep their places. No I/O."""

import bisect
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..protocol.labels import Selector
from .flow import bits
from .placement import State
from .records import Demand, Item, Member


class Kind(NamedTuple):
    """Items that are alike to the members."""

    members: int  # The bits of those that suit it.
    replicas: int  # No more than there are of those.


class Room:
    def __init__(self, members: Iterable[Member]) -> None:
        self._members = [member for member in members if member.limit]
        self._suited: dict[Selector | None, int] = {}

    def holds_any(self, count: int) -> bool:
        """Whether so many items fit whatever they demand, since none is twice on a member."""
        return all(count <= member.limit for member in self._members)

    def kind(self, demand: Demand) -> Kind:
        if (suited := self._suited.get(demand.where)) is None:
            suited = sum(1 << n for n, m in enumerate(self._members) if m.suits(demand.where))
            self._suited[demand.where] = suited
        return Kind(suited, min(demand.replicas, suited.bit_count()))

    def limit(self, members: int) -> int:
        return sum(self._members[member].limit for member in bits(members))

    def shortfall(self, counts: Mapping[Kind, int]) -> int:
        """How many replicas no placement has room for: a maximum flow from kinds to members."""
        free = [member.limit for member in self._members]
        held: list[Counter[Kind]] = [Counter() for _ in free]
        short = 0
        for kind, count in counts.items():
            wanted = count * kind.replicas
            while wanted and (path := _path_to_room(kind, counts, held, free)):
                amount = min(wanted, free[path[0][2]], *(_slack(m, counts, held) for m in path))
                for moved, source, target in path:
                    held[target][moved] += amount
                    if source is not None:
                        held[source][moved] -= amount
                free[path[0][2]] -= amount
                wanted -= amount
            short += wanted
        return short


def ration(state: State) -> State:
    """With lower demands for the items that there is no room for: the unused, then the newest.

    It does not depend on where replicas are, so the same items are served after any restart.
    An exiting member still counts, or a drain could end by dropping items.
    """
    room = Room(state.members.values())
    if room.holds_any(len(state.items)):
        return state
    if not room.shortfall(Counter(room.kind(item.demand) for item in state.items.values())):
        return state

    def rank(item: Item[Any]) -> tuple[bool, int, str]:
        # Others may have been admitted to the room that a resting item gave up.
        since = max(item.create_revision, state.woken.get(item.id, 0))
        return item.id not in state.used, since, item.id

    ranked = sorted(state.items.values(), key=rank)
    served: Counter[Kind] = Counter()
    whole = _admit(room, served, [room.kind(item.demand) for item in ranked])
    rest = [item for item, is_whole in zip(ranked, whole, strict=True) if not is_whole]
    # One replica still serves reads.
    single = _admit(room, served, [room.kind(replace(item.demand, replicas=1)) for item in rest])
    items = dict(state.items)
    for item, has_one in zip(rest, single, strict=True):
        items[item.id] = replace(item, demand=replace(item.demand, replicas=int(has_one)))
    return replace(state, items=items)


def _admit(room: Room, served: Counter[Kind], kinds: Sequence[Kind]) -> list[bool]:
    """Add to `served` each item in turn that still fits, and say which did."""
    admitted = [False] * len(kinds)
    waiting = list(range(len(kinds)))

    def overflows(count: int) -> bool:
        return room.shortfall(served + Counter(kinds[at] for at in waiting[:count])) > 0

    while waiting:
        fitting = bisect.bisect(range(1, len(waiting) + 1), False, key=overflows)
        for at in waiting[:fitting]:
            admitted[at] = True
            served[kinds[at]] += 1
        waiting = [at for at in waiting[fitting:] if kinds[at] != kinds[waiting[fitting]]]
    return admitted


_Move = tuple[Kind, int | None, int]  # Replicas of a kind, from a member or from none, to a member.


def _slack(move: _Move, counts: Mapping[Kind, int], held: Sequence[Counter[Kind]]) -> int:
    kind, source, target = move
    fits = counts[kind] - held[target][kind]
    return fits if source is None else min(fits, held[source][kind])


def _path_to_room(
    start: Kind, counts: Mapping[Kind, int], held: Sequence[Counter[Kind]], free: Sequence[int]
) -> list[_Move]:
    """The shortest chain of moves that places a replica of `start`, from its far end."""
    reached: dict[int, _Move] = {}
    queue: deque[tuple[Kind, int | None]] = deque([(start, None)])
    seen = {start}
    while queue:
        kind, source = queue.popleft()
        for member in bits(kind.members):
            if member in reached or held[member][kind] == counts[kind]:
                continue
            reached[member] = kind, source, member
            if free[member]:
                path = [reached[member]]
                while (before := path[-1][1]) is not None:
                    path.append(reached[before])
                return path
            movable = [other for other, n in held[member].items() if n and other not in seen]
            seen.update(movable)
            queue.extend((other, member) for other in movable)
    return []
