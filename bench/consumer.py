"""A word count and its input, for the parts that need an application."""

import itertools
import random
from collections import Counter

import msgspec

import tidings

WORDS = 50_000
WORDS_PER_LINE = 8


class Line(msgspec.Struct):
    text: str


class WordCount(tidings.Consumer[Line]):
    def consume(self, txn, lines):
        for word, n in Counter(w for line in lines for w in line.text.split()).items():
            txn.state[word] = txn.state.get(word, 0) + n

    @tidings.query
    def counts(self, state):
        return state


def make_lines(count: int) -> list[Line]:
    """Words are as unevenly common as in real text."""
    pick = random.Random(0)
    words = [pick.randbytes(pick.randint(2, 5)).hex() for _ in range(WORDS)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, WORDS + 1)))
    drawn = iter(pick.choices(words, cum_weights=weights, k=count * WORDS_PER_LINE))
    return [Line(" ".join(line)) for line in zip(*[drawn] * WORDS_PER_LINE, strict=True)]
