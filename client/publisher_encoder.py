"""Maps a batch of messages to partitions and frames each share. It needs no event loop."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

import numpy as np

from ..protocol.errors import NotFoundError
from ..protocol.frames import APPEND_BYTES_MAX
from ..protocol.framing import framing_for
from ..protocol.key_fields import stored_keys
from ..protocol.mappings import Key, Mapping, check_mapping, partitions_of
from ..protocol.records import RECORD_BYTES_MAX, Draft, Framing, RecordError
from ..protocol.specs import JournalSpec

DRAFT_BYTES_MAX: Final = 8 << 20  # A larger share is halved, down to a single message.

assert max(DRAFT_BYTES_MAX, RECORD_BYTES_MAX) <= APPEND_BYTES_MAX


class Encoded(NamedTuple):
    """One append's worth of messages, which still lack their UUIDs."""

    journal: str
    framing: Framing
    draft: Draft


class Encoder:
    def __init__(self) -> None:
        self._random = np.random.default_rng()
        # Keyless messages take turns. Short-lived publishers must not all start with the first.
        self._turn = int(self._random.integers(1 << 30))

    def encode(
        self,
        specs: Sequence[JournalSpec],
        messages: Sequence[object],
        key: Key | None = None,
        mapping: Mapping = "modulo",
    ) -> list[Encoded]:
        """Frame messages for partitions in name order. Raises RecordError for a bad one."""
        check_mapping(mapping, key)
        if not specs:
            raise NotFoundError("there is no journal to publish to. Create one first.")
        count = len(messages)
        if key is not None:
            keys = stored_keys(specs[0], messages, key)
            partitions = partitions_of(keys, [s.name for s in specs], mapping)
        elif len(specs) == 1:
            return list(_frame(specs[0], messages, range(count)))
        elif mapping == "random":
            partitions = self._random.integers(len(specs), size=count)
        else:
            partitions = np.arange(self._turn, self._turn + count) % len(specs)
            self._turn += count

        order = np.argsort(partitions.astype(np.min_scalar_type(len(specs))), kind="stable")
        ordered, indexes = np.fromiter(messages, object, count)[order].tolist(), order.tolist()
        bounds = [0, *np.cumsum(np.bincount(partitions, minlength=len(specs))).tolist()]
        encoded: list[Encoded] = []
        for spec, (begin, end) in zip(specs, itertools.pairwise(bounds), strict=True):
            encoded += _frame(spec, ordered[begin:end], indexes[begin:end])
        return encoded

    def encode_valid(
        self,
        specs: Sequence[JournalSpec],
        messages: Sequence[object],
        key: Key | None,
        mapping: Mapping,
    ) -> tuple[list[Encoded], int, RecordError | None]:
        """Frame all messages before the first bad one. Also gives their number, and its fault."""
        refusal = None
        while messages:
            try:
                return self.encode(specs, messages, key, mapping), len(messages), refusal
            except RecordError as error:
                messages, refusal = messages[: error.index], error
        return [], 0, refusal


def _frame(
    spec: JournalSpec, messages: Sequence[object], indexes: Sequence[int]
) -> Iterator[Encoded]:
    if not messages:
        return
    framing = framing_for(spec)
    try:
        draft = framing.encode(messages)
    except RecordError as error:
        error.index = indexes[error.index]
        raise
    if len(draft.content) <= DRAFT_BYTES_MAX or len(messages) == 1:
        yield Encoded(spec.name, framing, draft)
        return
    del draft
    half = len(messages) // 2
    yield from _frame(spec, messages[:half], indexes[:half])
    yield from _frame(spec, messages[half:], indexes[half:])
