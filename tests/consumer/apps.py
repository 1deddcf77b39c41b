"""Consumers for the tests, and input for them."""

import os
import random
from collections import Counter
from pathlib import Path

import msgspec

import tidings


class Line(msgspec.Struct):
    text: str
    unless: str = ""  # Consuming the line raises until this file exists.


class Tally(msgspec.Struct):
    word: str
    count: int


class WordCount(tidings.Consumer[Line]):
    def consume(self, txn, lines):
        counts = Counter(word for line in lines for word in line.text.split())
        for word, count in counts.items():
            txn.state[word] = txn.state.get(word, 0) + count
        self.counted(txn, counts)
        for line in lines:
            if line.unless and not Path(line.unless).exists():
                raise LookupError(f"no file for {line.text}")

    def counted(self, txn, counts):
        pass

    @tidings.query
    def count(self, state, word):
        return state.get(word, 0)

    @tidings.query
    def counts(self, state):
        return state

    @tidings.query
    def tally(self, state, word):
        return Tally(word, state[word])

    @tidings.query
    def pid(self, state):
        return os.getpid()

    @tidings.query
    def die(self, state):
        os._exit(1)


class Relay(WordCount):
    """Also publishes what it counts, to the journals labelled with its application's name."""

    def counted(self, txn, counts):
        tallies = (Tally(word, count) for word, count in counts.items())
        txn.publish(f"from={txn.shard.partition('/')[0]}", tallies, key="word")


def make_lines(count, seed=0, words=500):
    pick = random.Random(seed)
    return [Line(" ".join(f"w{pick.randrange(words)}" for _ in range(5))) for _ in range(count)]


def count_words(lines):
    return dict(Counter(word for line in lines for word in line.text.split()))


def add_up(tallies):
    total = Counter()
    for tally in tallies:
        total[tally.word] += tally.count
    return dict(total)
