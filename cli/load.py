"""`journals load`: each file is one transaction, which is committed once however often it is run.

A file's messages are written as pending, and the cluster commits them under a name that is made of
the file's and its bytes. It keeps a receipt, and turns away any second commit of that name.
"""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, Final, NamedTuple

import msgspec

from ..client.blocking import Client
from ..client.commits import Commits
from ..client.publisher import Publisher
from ..client.publisher_encoder import Encoded, Encoder
from ..protocol.columns import parse_columns
from ..protocol.commits import Commit
from ..protocol.errors import InvalidError, NotAllowedError, TidingsError, UnavailableError
from ..protocol.framing import RecordError, framing_for
from ..protocol.labels import Selector
from ..protocol.loose_values import ABSENT, AvroValues, ProtobufValues
from ..protocol.names import quote
from ..protocol.specs import AVRO, CSV, JSON_LINES, PROTOBUF, JournalSpec
from ..storage.receipts import LOAD
from .journals_common import opened_input
from .load_input import Dialect, read_messages
from .output import discard_output
from .progress import progress

MEANWHILE: Final = "loaded meanwhile by another run"
BATCH_BYTES: Final = 2 << 20
STEP_MESSAGES: Final = 16  # Between looks at how much has been read.


class _Target(NamedTuple):
    """What the journals make of a file's fields."""

    columns: tuple[str, ...] = ()
    optional: frozenset[str] = frozenset()
    value: Callable[[str, Any], object] | None = None  # None takes them as they are.


class Loader:
    def __init__(
        self, client: Client, selector: str, key: str | None, dialect: Dialect, again: bool
    ) -> None:
        self._client, self._key, self._dialect, self._again = client, key, dialect, again
        self._selector = str(Selector.parse(selector))
        self._specs = [journal.spec for journal in client.select(selector)]
        self._target = _shared_target(self._specs)
        self._commits = Commits(client.core, self._specs)
        self._encoder = Encoder()

    def load(self, paths: Sequence[str]) -> None:
        """All files are checked before any is written."""
        for path in paths:
            with (
                _reading(path, "nothing was loaded") as file,
                _following(file, f"checking {Path(path).name}") as follow,
            ):
                for _ in self._batches(file):
                    follow()
        remedy = "run this again without them" if self._again else "run this again"
        for number, path in enumerate(paths):
            with _reading(path, f"{number} file(s) before it are loaded: {remedy}") as file:
                outcome = self._load(Path(path).name, file)
            try:
                print(f"{path}: {outcome}", flush=True)
            except BrokenPipeError:  # Nobody reads the report, but the files are still wanted.
                discard_output()

    def _load(self, name: str, file: BufferedReader) -> str:
        name = name.encode(errors="replace").decode()
        identity = (name, hashlib.file_digest(file, "sha256").hexdigest(), self._selector)
        writer, last = self._last(hashlib.sha256(msgspec.json.encode(identity)).hexdigest())
        run, commits, publisher = self._client.run, self._commits, Publisher(self._client.core)
        if last:
            if not self._again:
                run(commits.check_kept(last, "give --again"))
            run(commits.repeat(last))
            if not self._again:
                return f"already loaded, with {last.messages:,} messages"
        count = 0
        with _following(file, f"loading {name}") as follow:
            for size, writes in self._batches(file):
                run(publisher.send_encoded(writes, pending=True))
                count += size
                follow()
        ends = run(publisher.flush())
        if run(commits.last(writer)) != last:  # So that readers need not keep it open.
            run(publisher.roll_back())
            return MEANWHILE
        batch = last.batch + 1 if last else 0
        commit = Commit(writer, batch, publisher.ack_intents(), ends, self._selector, count)
        try:
            return MEANWHILE if run(commits.commit(commit)) else f"loaded {count:,} messages"
        except UnavailableError as error:
            if self._again:
                raise type(error)(f"{error}, but without --again, as it may be loaded") from error
            raise

    def _last(self, identity: str) -> tuple[str, Commit | None]:
        """A load into other journals, perhaps another cluster's, keeps its own receipt."""
        run, writer = self._client.run, LOAD + identity
        for number in itertools.count(1):
            last = run(self._commits.last(writer))
            if last is None or run(self._commits.went_here(last)):
                break
            writer = f"{LOAD}{identity}/{number}"
        return writer, last

    def _batches(self, file: BinaryIO) -> Iterator[tuple[int, list[Encoded]]]:
        numbered = read_messages(file, self._target.columns, self._dialect, self._target.optional)
        while True:
            batch: list[tuple[int, dict[str, Any]]] = []
            limit = file.tell() + BATCH_BYTES
            while file.tell() < limit and (step := list(itertools.islice(numbered, STEP_MESSAGES))):
                batch += step
            if not batch:
                return
            messages = [self._typed(*each) for each in batch]
            for number, message in batch if self._key else ():
                if self._key not in message:
                    raise InvalidError(f"line {number} has no field {self._key!r}: check --key")
            key = self._key_of if self._key else None
            try:
                yield len(batch), self._encoder.encode(self._specs, messages, key)
            except RecordError as error:
                raise InvalidError(f"line {batch[error.index][0]}: {error}") from None

    def _typed(self, number: int, fields: dict[str, Any]) -> dict[str, Any]:
        if (convert := self._target.value) is None:
            return fields
        message = {}
        for name, given in fields.items():
            try:
                if (value := convert(name, given)) is not ABSENT:
                    message[name] = value
            except (ValueError, ArithmeticError, RecursionError, msgspec.MsgspecError) as error:
                raise InvalidError(f"line {number}: field {quote(name)}: {error}") from None
        return message

    def _key_of(self, message: dict[str, Any]) -> object:
        return _decoded("", message[self._key or ""])


@contextmanager
def _following(file: BinaryIO, label: str) -> Iterator[Callable[[], None]]:
    """A progress bar, and a function that moves it to the file's position."""
    shown = 0
    with progress(label, file.seek(0, os.SEEK_END)) as advance:

        def follow() -> None:
            nonlocal shown
            advance(file.tell() - shown)
            shown = file.tell()

        yield follow


@contextmanager
def _reading(path: str, outcome: str) -> Iterator[BufferedReader]:
    try:
        with opened_input(path) as file:
            if not file.seekable():
                raise InvalidError("it has to be read twice, so save it as a file first")
            yield file
    except TidingsError as error:
        raise type(error)(f"{path}: {error} ({outcome})") from error


def _value(value: Any) -> Any:
    if not isinstance(value, msgspec.Raw):
        return value
    # A number keeps its digits, as a CSV field.
    text = bytes(value)
    return text.decode() if text[:1] in b"-0123456789" else msgspec.json.decode(text)


def _decoded(_: str, value: Any) -> object:
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def _shared_target(specs: Sequence[JournalSpec]) -> _Target:
    for spec in specs:
        framing_for(spec)
        if not spec.writable:
            raise NotAllowedError(f"journal {spec.name} is read-only: narrow the selector")
        if (spec.content_type, spec.schema) != (specs[0].content_type, specs[0].schema):
            raise InvalidError(
                f"journals {specs[0].name} and {spec.name} differ in content-type or schema: "
                "narrow the selector"
            )
    content_type, schema = specs[0].content_type, specs[0].schema
    if content_type not in (CSV, PROTOBUF, AVRO):
        return _Target(value=None if content_type == JSON_LINES else _decoded)
    if not schema:
        raise InvalidError(f"journal {specs[0].name} names no columns: give its spec a `schema`")
    if content_type == CSV:
        return _Target(parse_columns(schema), value=lambda _, value: _value(value))
    values = AvroValues(schema) if content_type == AVRO else ProtobufValues(schema)
    return _Target(values.columns, values.optional, values.value)
