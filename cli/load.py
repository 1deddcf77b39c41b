"""`journals load`: each file is one transaction, which is committed once however often it is run.

A file's messages are written as pending. A receipt with their acknowledgements then goes into the
store, which is the commit, and the acknowledgements into the journals. A later run that finds the
receipt only writes those again.
"""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Final

import msgspec

from ..client.blocking import Client
from ..client.publisher import Publisher
from ..client.publisher_encoder import Encoded, Encoder
from ..protocol.columns import parse_columns
from ..protocol.errors import (
    DamagedError,
    InvalidError,
    NotAllowedError,
    NotFoundError,
    TidingsError,
)
from ..protocol.framing import RecordError, framing_for
from ..protocol.labels import Selector
from ..protocol.specs import CSV, JournalSpec
from ..storage.stores import open_store
from .journals_common import opened_input, tell
from .load_input import Dialect, read_messages

RECEIPTS: Final = "_tidings/loads/"
RECEIPT_VERSION: Final = 1
BATCH_BYTES: Final = 2 << 20
STEP_MESSAGES: Final = 16  # Between looks at how much has been read.


class Receipt(msgspec.Struct):
    version: int
    file: str = ""
    messages: int = 0
    intents: dict[str, bytes] = {}


class Loader:
    def __init__(
        self, client: Client, selector: str, key: str | None, dialect: Dialect, again: bool
    ) -> None:
        self._client, self._key, self._dialect, self._again = client, key, dialect, again
        self._selector = str(Selector.parse(selector))
        self._specs = [journal.spec for journal in client.select(selector)]
        self._columns = _shared_columns(self._specs)
        self._store = open_store(client.run(client.core.directory.describe()).store)
        self._encoder = Encoder()

    def load(self, paths: Sequence[str]) -> None:
        """All files are checked before any is written."""
        for path in paths:
            tell(f"checking {path}")
            with _reading(path, "nothing was loaded") as file:
                deque(self._batches(file), maxlen=0)
        for number, path in enumerate(paths):
            tell(f"loading {path}")
            with _reading(path, f"{number} file(s) before it are loaded: run this again") as file:
                print(f"{path}: {self._load(Path(path).name, file)}", flush=True)

    def _load(self, name: str, file: BufferedReader) -> str:
        name = name.encode(errors="replace").decode()
        identity = (name, hashlib.file_digest(file, "sha256").hexdigest(), self._selector)
        key = RECEIPTS + hashlib.sha256(msgspec.json.encode(identity)).hexdigest()
        run, publisher = self._client.run, Publisher(self._client.core)
        if receipt := self._receipt(key):
            run(publisher.acknowledge(run(publisher.owed(receipt.intents))))
            if not self._again:
                return f"already loaded, with {receipt.messages:,} messages"
        count = 0
        for size, writes in self._batches(file):
            run(publisher.send_encoded(writes, pending=True))
            count += size
        run(publisher.flush())
        if self._receipt(key) != receipt:
            run(publisher.roll_back())
            return "loaded meanwhile by another run"
        receipt = Receipt(RECEIPT_VERSION, name, count, publisher.ack_intents())
        self._store.put(key, msgspec.json.encode(receipt))
        run(publisher.acknowledge(receipt.intents))
        return f"loaded {count:,} messages"

    def _receipt(self, key: str) -> Receipt | None:
        try:
            with self._store.get(key) as file:
                receipt = msgspec.json.decode(file.read(), type=Receipt)
        except NotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise DamagedError(f"its receipt {key} is malformed ({error}): restore it") from None
        if receipt.version != RECEIPT_VERSION:
            raise DamagedError(f"its receipt has format version {receipt.version}: upgrade Tidings")
        return receipt

    def _batches(self, file: BinaryIO) -> Iterator[tuple[int, list[Encoded]]]:
        numbered = read_messages(file, self._columns, self._dialect)
        while True:
            batch: list[tuple[int, dict[str, Any]]] = []
            limit = file.tell() + BATCH_BYTES
            while file.tell() < limit and (step := list(islice(numbered, STEP_MESSAGES))):
                batch += step
            if not batch:
                return
            messages = [_parsed(each) if self._columns else each for _, each in batch]
            for number, message in batch if self._key else ():
                if self._key not in message:
                    raise InvalidError(f"line {number} has no field {self._key!r}: check --key")
            key = self._key_of if self._key else None
            try:
                yield len(batch), self._encoder.encode(self._specs, messages, key)
            except RecordError as error:
                raise InvalidError(f"line {batch[error.index][0]}: {error}") from None

    def _key_of(self, message: dict[str, Any]) -> object:
        return _value(message[self._key or ""])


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
    # A number keeps its digits, as a CSV field and as a key.
    text = bytes(value)
    return text.decode() if text[:1] in b"-0123456789" else msgspec.json.decode(text)


def _parsed(message: dict[str, Any]) -> dict[str, Any]:
    return {name: _value(value) for name, value in message.items()}


def _shared_columns(specs: Sequence[JournalSpec]) -> tuple[str, ...]:
    for spec in specs:
        framing_for(spec)
        if not spec.writable:
            raise NotAllowedError(f"journal {spec.name} is read-only: narrow the selector")
        if (spec.content_type, spec.schema) != (specs[0].content_type, specs[0].schema):
            raise InvalidError(
                f"journals {specs[0].name} and {spec.name} differ in content-type or schema: "
                "narrow the selector"
            )
    if specs[0].content_type != CSV:
        return ()
    if not specs[0].schema:
        raise InvalidError(f"journal {specs[0].name} names no columns: give its spec a `schema`")
    return parse_columns(specs[0].schema)
