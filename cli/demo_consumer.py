"""The demo's consumer: ordinary user code, run by each shard."""

import itertools
from collections import Counter

import msgspec

from ..consumer.api import Consumer, State, Transaction, query


class Line(msgspec.Struct, gc=False):
    text: str


class WordCount(Consumer[Line]):
    def consume(self, txn: Transaction, lines: list[Line], /) -> None:
        state = txn.state
        for word, count in Counter(" ".join([line.text for line in lines]).split()).items():
            state[word] = state.get(word, 0) + count

    @query
    def page(self, state: State, start: str, size: int) -> dict[str, int]:
        """The counts of the first `size` words from `start` on."""
        return dict(itertools.islice(state.scan(start), size))
