"""Which replica of each item leads: a second flow, of one unit for each item, over its replicas."""

from collections.abc import Mapping
from typing import Final

from .flow import NOWHERE, Network
from .problem import Problem

# A hand-over interrupts a healthy item, so a small imbalance is left alone.
IMBALANCE_TOLERATED: Final = 0.1


def choose_primaries(problem: Problem, candidates: Mapping[int, int]) -> dict[int, int]:
    """A primary for each item in `candidates`, from among those members. No other item changes."""
    network = _Primaries(problem, candidates, planned=None)
    network.open(network.shares(len(problem.ids), problem.staying), problem.staying)
    for item, members in candidates.items():
        if not network.place(item, NOWHERE, members):
            network.move(item, NOWHERE, network.emptiest(item, members))
    return network.chosen


def balance_primaries(problem: Problem, planned: list[int]) -> dict[int, int]:
    """Hand-overs that even out the primaries, between ready replicas of items that are at rest."""
    network = _Primaries(problem, {}, planned)
    network.level(sum(map(len, network.units)), problem.staying, IMBALANCE_TOLERATED)
    return network.chosen


class _Primaries(Network):
    def __init__(
        self, problem: Problem, candidates: Mapping[int, int], planned: list[int] | None
    ) -> None:
        self.chosen: dict[int, int] = {}
        self._planned = planned  # None if sitting primaries are to stay.
        self._problem = problem
        self._candidates = dict(candidates)
        units: list[dict[int, None]] = [{} for _ in problem.members]
        for item, group in enumerate(problem.groups):
            for assignment in group:
                if assignment.primary and item not in candidates:
                    if (member := problem.number.get(assignment.member)) is not None:
                        units[member][item] = None
                    break
        super().__init__(problem.limits, units)

    def options(self, item: int, source: int) -> int:
        members = self._candidates.get(item)
        if members is None:
            members = self._candidates[item] = self._successors(item)
        return members if source == NOWHERE else members & ~(1 << source)

    def moved(self, item: int, source: int, target: int) -> None:
        self.chosen[item] = target

    def _successors(self, item: int) -> int:
        problem = self._problem
        group = problem.groups[item]
        if self._planned is None or self._planned[item] != problem.present[item]:
            return 0
        if not any(a.primary and a.ready for a in group):
            return 0
        return problem.mask(a.member for a in group if a.ready) & problem.welcome[item]
