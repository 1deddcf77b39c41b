"""Finds what a file's receipts say of it, and commits its rows together with a new receipt."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ...client.blocking import Client
from ...client.commits import Commits
from ...protocol.commits import Commit
from ...protocol.labels import Selector, Term
from ...protocol.specs import JournalSpec
from ...storage.receipts import LOAD
from ..files.sources import Source, uncompressed_name
from .history import History, Version, longest_start, parse_history


class Receipt(NamedTuple):
    writer: str
    commit: Commit | None

    @property
    def history(self) -> History:
        return parse_history(self.commit.plan) if self.commit and self.commit.plan else History()

    @property
    def journals(self) -> tuple[str, ...]:
        """Those that have the file's rows."""
        return self.history.journals or tuple(self.commit.intents if self.commit else ())


class Past(NamedTuple):
    """What is known of a file."""

    own: Receipt  # Of its path, which its next commit replaces.
    start: Version | None  # The longest version whose bytes it begins with.
    witness: Receipt  # The one that says so.


class Receipts:
    """For loads into `specs`. An `id` stands for the path of a file."""

    def __init__(
        self, client: Client, specs: Sequence[JournalSpec], selector: str, id: str | None
    ) -> None:
        self._run, self._commits = client.run, Commits(client.core, specs)
        self._selector, self._id = str(Selector.parse(selector)), id
        self._names = [spec.name for spec in specs]
        self._selectors = list(dict.fromkeys([self._selector, *_usual_selectors(specs)]))

    def own(self, source: Source) -> Receipt:
        if self._id:
            return self._find("id", self._id)
        return self._at(source.real) if source.real else self._find("-", source.digest)

    def past(self, source: Source) -> Past:
        own = self.own(source)
        past = Past(own, _start(source, own.history.versions), own)
        if past.start and past.start.size == source.size:
            return past
        if (moved := self._moved(source, own)) and _size(moved) > _size(past):
            past = moved
        if source.real and _size(past) < source.size:
            return self._by_name(source, own) or past
        return past

    def finish(self, receipt: Receipt, must_be_kept: bool) -> None:
        if receipt.commit:
            if must_be_kept:
                self._run(self._commits.check_kept(receipt.commit, "give --again"))
            self._run(self._commits.repeat(receipt.commit))

    def stands(self, source: Source, past: Past) -> bool:
        """Whether no other run has committed the file to these journals since."""
        return self.own(source).commit == past.own.commit

    def commit(
        self,
        source: Source,
        past: Past,
        version: Version,
        grown: Version | None,
        intents: dict[str, bytes],
        ends: dict[str, int],
    ) -> bool:
        """False if another run's commit came first."""
        if not intents and past.witness.commit:  # So that a loss of its rows is still noticed.
            ends = past.witness.commit.ends
        version = replace(version, inode=source.inode, modified_ns=source.modified_ns)
        journals = [*intents, *past.witness.journals] or self._names
        plan = msgspec.json.encode(past.own.history.adding(version, grown, journals)).decode()
        commit = Commit("", _next(past.own), intents, ends, self._selector, version.rows, plan=plan)
        own = past.own
        # A load into other journals may take the same free name first. There is then another.
        while self._run(self._commits.commit(replace(commit, writer=own.writer))):
            taken, own = own.writer, self.own(source)
            if own.writer == taken or own.commit != past.own.commit:
                return False
        return True

    def note_place(self, source: Source) -> None:
        """Record the path of the file's inode, by which it is known after a move."""
        if source.inode and not self._id:
            place, path = self._place(source), _text(source.real)
            if not place.commit or place.commit.plan != path:
                self._run(self._commits.commit(Commit(place.writer, _next(place), plan=path)))

    def _place(self, source: Source) -> Receipt:
        writer = _writer("inode", str(source.inode))
        return Receipt(writer, self._run(self._commits.last(writer)))

    def _moved(self, source: Source, own: Receipt) -> Past | None:
        if self._id or not source.inode or not (place := self._place(source).commit):
            return None
        if _inode(place.plan) == source.inode:  # It is still there.
            return None
        there = self._at(place.plan)
        versions = [
            version
            for version in there.history.versions
            # A new file may be given the inode of a deleted one.
            if version.inode == source.inode
            and (version.size < source.size or version.modified_ns == source.modified_ns)
        ]
        return Past(own, _start(source, versions), there)

    def _by_name(self, source: Source, own: Receipt) -> Past | None:
        """The first receipts went by a file's name without its folder, its bytes and a selector."""
        for selector in self._selectors:
            older = self._find(Path(source.name).name, source.digest, selector)
            if older.commit and self._claim(older, source):
                return Past(own, Version(source.size, source.digest, older.commit.messages), older)
        return None

    def _claim(self, older: Receipt, source: Source) -> bool:
        """Each load that such a receipt counts was of one file: the first that asks."""
        path = _text(source.real)
        for batch in range(_next(older)):
            claim = Commit(_writer("claim", older.writer, str(batch)), plan=path)
            if (self._run(self._commits.commit(claim)) or claim).plan == path:
                return True
        return False

    def _at(self, path: str) -> Receipt:
        """Compressing a file does not make it another."""
        return self._find("path", os.fsencode(uncompressed_name(path)).hex())

    def _find(self, *identity: str) -> Receipt:
        """A load into other journals, perhaps another cluster's, keeps its own receipt."""
        writer = first = _writer(*identity)
        for number in itertools.count(1):
            receipt = Receipt(writer, last := self._run(self._commits.last(writer)))
            if last:
                last = replace(last, intents=dict.fromkeys(receipt.journals, b""))
            if last is None or self._run(self._commits.went_here(last)):
                break
            writer = f"{first}/{number}"
        return receipt


def _usual_selectors(specs: Sequence[JournalSpec]) -> list[str]:
    """Those that `create` returns."""
    topic = dict(specs[0].labels).get("topic")
    terms = [Term("name", specs[0].name)] if len(specs) == 1 else []
    return [str(Selector((term,))) for term in terms + ([Term("topic", topic)] if topic else [])]


def _writer(*identity: str) -> str:
    return LOAD + hashlib.sha256(msgspec.json.encode([*map(_text, identity)])).hexdigest()


def _text(name: str) -> str:
    return name.encode(errors="replace").decode()


def _next(receipt: Receipt) -> int:
    return receipt.commit.batch + 1 if receipt.commit else 0


def _size(past: Past) -> int:
    return past.start.size if past.start else -1


def _start(source: Source, versions: Sequence[Version]) -> Version | None:
    same = [version for version in versions if version.digest == source.digest]
    digests = source.digests(version.size for version in same or versions)
    return longest_start(versions, source.size, digests)


def _inode(path: str) -> int | None:
    try:
        return Path(path).stat().st_ino
    except OSError:
        return None
