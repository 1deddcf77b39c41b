"""Consumers for the tests of upgrades, joins and stages."""

import os

import tidings
from tests.consumer.apps import Line, Tally, WordCount


class First(WordCount):
    @tidings.query
    def label(self, state):
        return "first"

    @tidings.query
    def only_first(self, state):
        return "first"


class Second(WordCount):
    def __init__(self, label="", fail_on="", crash=False):
        self._label, self._fail_on = label, fail_on
        if crash:
            os._exit(1)

    def on_open(self, txn):
        if txn.shard == self._fail_on:
            raise RuntimeError("not here")

    @tidings.query
    def label(self, state):
        return self._label

    @tidings.query
    def only_second(self, state):
        return self._label


class Joining(tidings.Consumer[Line]):
    def __init__(self, mark=None, code: str = ""):
        self._mark = [mark, code] if code else mark

    def consume(self, txn, lines):
        for line in lines:
            txn.state.setdefault(line.text, []).append([txn.source.split("/")[1], self._mark])

    @tidings.query
    def seen(self, state, text):
        return sorted(state[text])


class Summing(tidings.Consumer[Tally]):
    def consume(self, txn, tallies):
        for tally in tallies:
            txn.state[tally.word] = txn.state.get(tally.word, 0) + tally.count

    @tidings.query
    def total(self, state, word):
        return state.get(word, 0)
