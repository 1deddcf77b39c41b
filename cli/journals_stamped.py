"""What `journals append` does about records that have UUIDs already. No I/O."""

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from ..protocol.errors import InvalidError
from ..protocol.framing import framing_for
from ..protocol.records import Framing, Offsets, bounds_of
from ..protocol.sequencer_rules import (
    NOTHING_PENDING,
    duplicates_through,
    find_runs,
)
from ..protocol.sequencer_states import ProducerStates
from ..protocol.specs import JournalSpec
from ..protocol.uuids import Flag

_MIX: Final = np.uint64(0x9E3779B97F4A7C15)
_REMEDY: Final = "To copy messages, read them with `journals read --committed`"


class Stamped:
    """Follows the input as a committed read would."""

    def __init__(self, specs: Sequence[JournalSpec]) -> None:
        self._partitions, self._random = len(specs), np.random.default_rng()
        self._framing: Framing | None
        try:
            self._framing = framing_for(specs[0])
        except InvalidError:
            self._framing = None
        self._states, self._offset, self._has_duplicates = ProducerStates(), 0, False

    def place(self, records: Sequence[bytes]) -> Offsets:
        """A partition for each: by chance, or else by its UUID.

        A duplicate must meet its original, and an acknowledgement its transaction.
        """
        partitions = self._random.integers(self._partitions, size=len(records))
        if self._framing is None:
            return partitions
        bounds = bounds_of(records) + self._offset
        found = self._framing.split(b"".join(records), self._offset)
        self._offset = found.end
        for run, index, _ in find_runs(found):
            if run.first:
                before = self._states.follow(run, found.offsets.item(index))
                if run.flag != Flag.ACK_TXN and run.first <= duplicates_through(before, run):
                    self._has_duplicates = True
        self._states.take_changes()

        producers, clocks, flags = found.stamps
        together = (flags == Flag.CONTINUE_TXN.value) | (flags == Flag.ACK_TXN.value)
        mixed = (np.where(together, 0, clocks) ^ producers) * _MIX
        mixed = (mixed ^ mixed >> 32) * _MIX >> 32
        stamped = clocks != 0
        indexes = np.searchsorted(bounds, found.offsets[stamped], "right") - 1
        partitions[indexes] = mixed[stamped] % self._partitions
        return partitions

    def place_whole(self, start: bytes) -> int:
        """The partition for all of an input that begins so: that of its first UUID, if any."""
        if self._framing:
            found = self._framing.split(start[: self._framing.boundary(b"", start)], 0)
            if len(stamped := np.flatnonzero(found.stamps.clocks)):
                begin, end = found.bounds[stamped[0] : stamped[0] + 2]
                return int(self.place([found.content[begin:end]])[0])
        return int(self._random.integers(self._partitions))

    def report(self, warn: Callable[[str], None]) -> None:
        if self._has_duplicates:
            warn(f"by their UUIDs some records are duplicates, which readers drop. {_REMEDY}")
        if any(state.begin != NOTHING_PENDING for state in self._states):
            warn(f"some records are pending, and unseen until they are acknowledged. {_REMEDY}")
