"""Publishes messages: maps them to partitions, frames them in batches and stamps their UUIDs."""

import asyncio
import functools
import logging
import time
from collections import abc
from collections.abc import AsyncIterable, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Final, TypeVar

from ..message.tables import is_table
from ..protocol.errors import InvalidError, NotFoundError, UnavailableError
from ..protocol.frames import Appended
from ..protocol.framing import framing_for
from ..protocol.labels import Selector
from ..protocol.mappings import Key, Mapping, check_mapping
from ..protocol.records import RecordError
from ..protocol.specs import JournalSpec, declared_columns
from ..protocol.uuids import Bytes, Flag, Producer
from ..runtime.forks import abandon, renew_in_children
from ..runtime.loop import LoopThread
from .backwards import last_offset_of
from .core import AsyncClient
from .publisher_encoder import Encoded, Encoder
from .publisher_feed import Pace, Pump, Source, batches

if TYPE_CHECKING:
    from .declaring import Declarer

log = logging.getLogger(__name__)

T = TypeVar("T")

ACKNOWLEDGE_WAIT_S: Final = 120.0  # For the commit of the transaction before.
# The client bounds each journal's share. This bounds the sum, however many partitions there are.
IN_FLIGHT_BYTES_MAX: Final = 64 << 20


class _Appends:
    """The outcome of a series of appends."""

    def __init__(self) -> None:
        self._open: set[asyncio.Future[Appended]] = set()
        self._open_bytes = 0
        self._progress = asyncio.Event()
        self._ends: dict[str, int] = {}
        self._error: BaseException | None = None

    async def room(self) -> None:
        while self._open_bytes >= IN_FLIGHT_BYTES_MAX:
            self._progress.clear()
            await self._progress.wait()

    def start(self, client: AsyncClient, journal: str, content: bytes) -> None:
        append = client.start_append(journal, content, framed=True)
        self._open.add(append)
        self._open_bytes += len(content)
        append.add_done_callback(functools.partial(self._settle, journal, len(content)))

    def _settle(self, journal: str, size: int, append: asyncio.Future[Appended]) -> None:
        self._open.discard(append)
        self._open_bytes -= size
        self._progress.set()
        if append.cancelled():
            self.fail(UnavailableError(f"an append to {journal} was cut off, and may have landed."))
        elif error := append.exception():
            self.fail(error)
        else:
            self._ends[journal] = max(self._ends.get(journal, 0), append.result().end)

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    async def wait(self) -> dict[str, int]:
        if self._open:
            await asyncio.wait(self._open)  # The client gives each append a deadline.
        self.check()
        return dict(self._ends)


class Publisher:
    """Writes messages that read-committed readers see exactly once.

    Tasks on the client's loop may share it.
    """

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._begin()
        renew_in_children(self)

    def _after_fork(self) -> None:
        """Were two processes one producer, readers would drop messages of each as duplicates."""
        abandon(self._sent)
        self._begin()

    def _begin(self) -> None:
        # A message outside a transaction rolls back its producer's open one, so each has its own.
        self._outside, self._inside = Producer.new(), Producer.new()
        self._encoder = Encoder()
        self._declarer: Declarer | None = None  # Only a publisher of tables imports Arrow.
        self._specs: dict[str, JournalSpec] = {}
        self._sent = _Appends()
        self._in_transaction: dict[str, Callable[[Bytes], bytes]] = {}  # Acknowledgements' forms.
        self._before_transaction: Bytes  # An acknowledgement too early to commit any of it.
        self._unacknowledged: dict[str, tuple[bytes, asyncio.Event]] = {}

    async def publish(
        self,
        selector: Selector | str,
        messages: Iterable[object] | AsyncIterable[object],
        *,
        key: Key | None = None,
        mapping: Mapping = "modulo",
    ) -> dict[str, int]:
        """Publish to the journals that match, and return their end offsets once all is durable.

        Messages with one key go to one journal, in order; without a key they take turns.
        If a message is refused or the source raises, all before it is published and none after.
        """
        messages = _checked(messages)
        return await self._publish(selector, messages, key, mapping)

    def publish_blocking(
        self,
        loop: LoopThread,
        selector: Selector | str,
        messages: Iterable[object],
        *,
        key: Key | None = None,
        mapping: Mapping = "modulo",
    ) -> dict[str, int]:
        """`publish` from outside the client's loop. The calling thread iterates over `messages`."""
        messages = _checked(messages)
        if isinstance(messages, list | tuple | AsyncIterable):
            return loop.run(self._publish(selector, messages, key, mapping))
        pump = Pump(messages)
        loop.run(asyncio.sleep(0))  # Refuses to run on the loop, where pumping would never end.
        publishing = loop.spawn(self._publish(selector, pump, key, mapping))
        publishing.add_done_callback(lambda _: pump.stop())
        try:
            pump.run()
            return publishing.result()
        finally:
            publishing.cancel()

    async def _publish(
        self, selector: Selector | str, source: Source, key: Key | None, mapping: Mapping
    ) -> dict[str, int]:
        check_mapping(mapping, key)
        specs = await self._client.partitions(selector)
        appends = _Appends()
        try:
            await self._write_all(specs, source, key, mapping, appends, pending=False)
        except Exception:
            await appends.wait()
            raise
        return await appends.wait()

    async def send(
        self,
        to: str | Sequence[JournalSpec],
        messages: Iterable[object],
        *,
        key: Key | None = None,
        mapping: Mapping = "modulo",
        pending: bool = False,
    ) -> None:
        """Queue messages for a journal, or for partitions in name order. `flush` awaits them.

        Pending messages join the open transaction, and stay unseen until `acknowledge`.
        """
        messages = _checked(messages)
        check_mapping(mapping, key)
        if isinstance(to, str):
            if to not in self._specs:
                self._specs[to] = (await self._client.journal(to)).spec
            to = [self._specs[to]]
        await self._write_all(to, messages, key, mapping, self._sent, pending)

    async def send_encoded(self, writes: Iterable[Encoded], *, pending: bool = False) -> None:
        """`send` for messages that an `Encoder` has framed already, perhaps on another thread."""
        for write in writes:
            await self._write(write, self._sent, pending)

    async def flush(self) -> dict[str, int]:
        """Wait until all that was sent is durable, and return the end offsets.

        A failed append leaves a hole in what was sent, so from then on this, `send` and
        `ack_intents` raise its error. Go on with a new publisher.
        """
        return await self._sent.wait()

    def ack_intents(self) -> dict[str, bytes]:
        """End the open transaction, and return the record that commits it in each journal.

        To commit in all journals or none: `flush`, store these durably, then `acknowledge` them,
        and again after a crash.
        """
        return self._end_transaction(self._inside.stamp(1, Flag.ACK_TXN, time.time_ns()))

    async def roll_back(self) -> None:
        """End the open transaction so that no reader ever sees its messages."""
        if self._in_transaction:
            await self.acknowledge(self._end_transaction(self._before_transaction))

    def _end_transaction(self, uuid: Bytes) -> dict[str, bytes]:
        self._sent.check()
        intents = {journal: form(uuid) for journal, form in self._in_transaction.items()}
        self._in_transaction.clear()
        for journal, intent in intents.items():
            self._unacknowledged[journal] = intent, asyncio.Event()
        return intents

    async def acknowledge(self, intents: abc.Mapping[str, bytes]) -> dict[str, int]:
        """Write intents, this publisher's or a predecessor's, and return the end offsets."""
        await self.flush()
        appends = {}
        for journal, intent in intents.items():
            appends[journal] = _Appends()
            appends[journal].start(self._client, journal, intent)
            if journal in self._unacknowledged and self._unacknowledged[journal][0] == intent:
                self._unacknowledged.pop(journal)[1].set()
        ends: dict[str, int] = {}
        for journal, append in appends.items():
            try:
                ends |= await append.wait()
            except NotFoundError:
                log.warning("journal %s was deleted, so its acknowledgement is dropped", journal)
            except Exception as error:
                # Written again behind the next transaction, the intent would roll that back.
                self._sent.fail(error)
                raise
        return ends

    async def owed(self, intents: abc.Mapping[str, bytes]) -> dict[str, bytes]:
        """A predecessor's intents, less those in a journal that has since been made read-only."""
        owed = dict(intents)
        for name, intent in intents.items():
            with suppress(NotFoundError):
                spec = (await self._client.select(f"name={name}"))[0].spec
                if not spec.writable and await last_offset_of(self._client, name, intent) >= 0:
                    del owed[name]
        return owed

    async def _write_all(
        self,
        specs: Sequence[JournalSpec],
        source: Source,
        key: Key | None,
        mapping: Mapping,
        appends: _Appends,
        pending: bool,
    ) -> None:
        for spec in specs:
            framing_for(spec)  # Refused now, not when the first message happens to map to it.
        pace, written = Pace(), 0
        listed = isinstance(source, list | tuple) and not any(map(is_table, source[:1]))
        if listed and any(map(declared_columns, specs)):
            for write in await self._encode_whole(specs, source, key, mapping):
                await self._write(write, appends, pending)
            return
        async with aclosing(batches(source, pace)) as gathered:
            async for batch in gathered:
                if is_table(batch[0]):
                    pace.count = 1  # Each may be large.
                    for frame in batch:
                        specs, rows = await self._write_table(
                            specs, frame, key, mapping, appends, pending, written
                        )
                        written += rows
                    continue
                writes, count, refusal = self._encoder.encode_valid(specs, batch, key, mapping)
                for write in writes:
                    await self._write(write, appends, pending)
                written += count
                if refusal is not None:
                    raise InvalidError(
                        f"the message at index {written} was refused: {refusal}. "
                        f"The {written:,} before it were published, and none after it."
                    ) from refusal.__cause__
                pace.observe(count, sum(len(write.draft.content) for write in writes))
                await asyncio.sleep(0)  # Let the appends leave while the next batch is encoded.

    async def _encode_whole(
        self, specs: Sequence[JournalSpec], source: Source, key: Key | None, mapping: Mapping
    ) -> list[Encoded]:
        """So that a list with a value that contradicts its column can be mended and sent again."""
        pace, writes, done = Pace(), list[Encoded](), 0
        async for batch in batches(source, pace):
            encoded, count, refusal = self._encoder.encode_valid(specs, batch, key, mapping)
            if refusal is not None:
                raise InvalidError(
                    f"the message at index {done + count} was refused: {refusal}. "
                    "None was published."
                ) from refusal.__cause__
            writes += encoded
            done += count
            pace.observe(count, sum(len(write.draft.content) for write in encoded))
            await asyncio.sleep(0)
        return writes

    async def _write_table(
        self,
        specs: Sequence[JournalSpec],
        frame: object,
        key: Key | None,
        mapping: Mapping,
        appends: _Appends,
        pending: bool,
        before: int,
    ) -> tuple[Sequence[JournalSpec], int]:
        """Returns the specs as they now are, and the number of rows."""
        from ..message.arrow.data_frames import as_table
        from .declaring import Declarer
        from .publisher_tables import check_key, encode_slices

        table, written = await asyncio.to_thread(as_table, frame), 0
        if not table.num_rows:
            return specs, 0
        check_key(key, table.column_names)
        self._declarer = self._declarer or Declarer(self._client)
        try:
            target = await self._declarer.declare(specs, table)
            self._specs |= {spec.name: spec for spec in target.specs if spec.name in self._specs}
            parts = encode_slices(self._encoder, target, table, key, mapping)
            while part := await asyncio.to_thread(next, parts, None):
                for write in part[1]:
                    await self._write(write, appends, pending)
                written += part[0]
        except RecordError as error:
            done = before + written
            outcome = f"Only the first {done:,} rows were" if done else "Nothing was"
            raise InvalidError(
                f"the row at index {before + error.index} was refused: {error}. "
                f"{outcome} published."
            ) from error.__cause__
        return target.specs, written

    async def _write(self, write: Encoded, appends: _Appends, pending: bool) -> None:
        await appends.room()
        await self._client.room(write.journal)
        while pending and write.journal in self._unacknowledged:
            await self._wait_acknowledged(write.journal)
        appends.check()
        # No await from here on: a clock that is queued behind a later one reads as a duplicate.
        count, now = len(write.draft.slots), time.time_ns()
        if pending:
            if not self._in_transaction:
                self._before_transaction = self._inside.stamp(1, Flag.ACK_TXN, now)
            self._in_transaction[write.journal] = (
                write.draft.acknowledgement or write.framing.acknowledgement
            )
            uuids = self._inside.stamp(count, Flag.CONTINUE_TXN, now)
        else:
            uuids = self._outside.stamp(count, Flag.OUTSIDE_TXN, now)
        content = write.framing.stamp(write.draft, uuids)
        appends.start(self._client, write.journal, content)

    async def _wait_acknowledged(self, journal: str) -> None:
        """An acknowledgement that came after the next transaction's messages would drop them."""
        try:
            async with asyncio.timeout(ACKNOWLEDGE_WAIT_S):
                await self._unacknowledged[journal][1].wait()
        except TimeoutError:
            raise UnavailableError(
                f"the last transaction in {journal} is still not acknowledged after "
                f"{ACKNOWLEDGE_WAIT_S:.0f} s. Pass what ack_intents() returns to acknowledge()."
            ) from None


def _checked(messages: T) -> T | list[object]:
    """A data frame goes on as a series of one."""
    if is_table(messages):
        return [messages]
    iterable = isinstance(messages, Iterable | AsyncIterable)
    if not iterable or isinstance(messages, str | bytes | abc.Mapping):
        raise InvalidError(
            f"messages must be a list or another iterable of them, not a "
            f"{type(messages).__name__}. To publish one message, put it in a list."
        )
    return messages
