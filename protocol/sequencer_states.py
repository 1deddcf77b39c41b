"""The producers that a reader remembers, and the position that lets it resume exactly."""

import heapq
from collections.abc import Callable, Iterable
from typing import Final

import msgspec

from .sequencer_rules import NOTHING_PENDING, ProducerState
from .uuids import CLOCKS_PER_S

# A producer this far behind the journal's newest is forgotten, and its duplicates go unnoticed.
STALE_S: Final = 24 * 3600
PRUNE_INTERVAL_S: Final = 3600  # Of message clock, as is STALE_S.
# Forgetting an open transaction loses it if its acknowledgement does come, say from a consumer
# that was stopped over a weekend. So age alone is no reason, but memory is.
STALE_TRANSACTIONS_MAX: Final = 1024


class Position(msgspec.Struct, frozen=True):
    """A read that starts here gets exactly the messages that follow the batch it came with."""

    read_through: int = 0
    producers: tuple[ProducerState, ...] = ()


class ProducerStates:
    """A table whose snapshots cost nothing until they are used, however many producers it has."""

    def __init__(self, states: Iterable[ProducerState]) -> None:
        self._states = {state.producer: state for state in states}
        self._newest = max((state.acked for state in self._states.values()), default=0)
        self._pruned_at = 0
        self._restart_history()

    def _restart_history(self) -> None:
        # Only ever appended to, so a snapshot is a length. A producer's last entry counts.
        self._history = list(self._states.values())

    def get(self, producer: bytes) -> ProducerState | None:
        return self._states.get(producer)

    def put(self, state: ProducerState) -> None:
        self._states[state.producer] = state
        self._history.append(state)
        if state.acked > self._newest:
            self._newest = state.acked

    def snapshot(self, read_through: int) -> Callable[[], Position]:
        if len(self._history) > 2 * len(self._states):
            self._restart_history()
        history, length = self._history, len(self._history)

        def position() -> Position:
            states = {state.producer: state for state in history[:length]}
            return Position(read_through, tuple(states.values()))

        return position

    def prune(self) -> list[bytes]:
        """Forget stale producers, and say which. It looks once in an interval of message clock."""
        if self._newest - self._pruned_at < PRUNE_INTERVAL_S * CLOCKS_PER_S:
            return []
        self._pruned_at = self._newest
        horizon = self._newest - STALE_S * CLOCKS_PER_S
        stale = {state for state in self._states.values() if state.high < horizon}
        unsettled = (state for state in stale if state.begin != NOTHING_PENDING)
        stale -= set(heapq.nlargest(STALE_TRANSACTIONS_MAX, unsettled, key=lambda s: s.high))
        for state in stale:
            del self._states[state.producer]
        self._restart_history()
        return [state.producer for state in stale]
