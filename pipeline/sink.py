"""`write.format("tidings")` and `writeStream`: exactly once, as one transaction for each task.

Each attempt at a task is a new producer whose messages stay pending. Spark names one attempt of
each task to the driver, which acknowledges just those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final

from pyspark import TaskContext
from pyspark.sql.datasource import (
    DataSourceArrowWriter,
    DataSourceStreamArrowWriter,
    WriterCommitMessage,
)

from ..client.publisher import Publisher
from ..client.publisher_encoder import Encoder
from ..protocol.errors import InvalidError
from ..protocol.framing import framing_for
from ..protocol.mappings import check_mapping
from ..protocol.names import check_word
from ..protocol.records import RecordError
from ..protocol.specs import CSV, PROTOBUF
from .commits import Commit, commit_once
from .options import WriteOptions
from .sources import client_for

JOB_ID_BYTES_MAX: Final = 200


@dataclass
class Written(WriterCommitMessage):
    intents: dict[str, bytes]
    query: str | None  # A stream's id, which lasts as long as its checkpoint.


class _Sink:
    def __init__(self, options: WriteOptions, columns: Sequence[str], overwrite: bool) -> None:
        if overwrite:
            raise InvalidError('a journal can only be added to: use the mode "append" or "update".')
        check_mapping(options.mapping, options.key)
        if options.job_id:
            check_word(options.job_id, "option jobId", 1, JOB_ID_BYTES_MAX)
        if options.key is not None and options.key not in columns:
            raise InvalidError(f"the key {options.key!r} is none of the columns {list(columns)}.")
        if twice := [name for name in columns if columns.count(name) > 1]:
            raise InvalidError(f"two columns are named {twice[0]!r}: rename one.")
        self._options = options
        self._specs = [each.spec for each in client_for(options.address).select(options.selector)]
        for spec in self._specs:
            framing_for(spec)
            if spec.content_type in (CSV, PROTOBUF) and not spec.schema:
                raise InvalidError(f"journal {spec.name} cannot take rows: give it a `schema`.")

    def write(self, iterator: Iterator[Any]) -> WriterCommitMessage:
        options, client = self._options, client_for(self._options.address)
        publisher, encoder = Publisher(client.core), Encoder()
        for batch in iterator:
            rows = batch.to_pylist(maps_as_pydicts="strict")
            try:
                writes = encoder.encode(self._specs, rows, options.key, options.mapping)
            except RecordError as error:
                row = repr(rows[error.index])[:200]
                raise InvalidError(f"the row {row} was refused: {error}.") from None
            client.run(publisher.send_encoded(writes, pending=True))
        client.run(publisher.flush())
        task = TaskContext.get()
        query = task.getLocalProperty("sql.streaming.queryId") if task else None
        return Written(publisher.ack_intents(), query)

    def _commit(self, messages: Sequence[Any], writer: str | None, batch: int) -> None:
        # One append to each journal, so that its readers see all of the batch or none.
        intents: dict[str, bytes] = {}
        for message in messages:
            for journal, intent in message.intents.items():
                intents[journal] = intents.get(journal, b"") + intent
        client = client_for(self._options.address)
        if writer:
            commit = Commit(batch, self._options.selector, intents)
            client.run(commit_once(client.core, writer, commit, self._specs))
        else:
            client.run(Publisher(client.core).acknowledge(intents))


class BatchSink(_Sink, DataSourceArrowWriter):
    def commit(self, messages: list[WriterCommitMessage | None]) -> None:
        self._commit(messages, self._options.job_id and f"job/{self._options.job_id}", 0)


class StreamSink(_Sink, DataSourceStreamArrowWriter):
    def commit(self, messages: list[Any], batchId: int) -> None:
        if messages:
            assert messages[0].query, "Spark tells each task of a stream its query's id"
            self._commit(messages, f"query/{messages[0].query}", batchId)
