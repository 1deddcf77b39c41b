"""A batch of records as what `consume` takes, and what becomes of those that will not decode."""

from collections.abc import Callable, Collection
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from ..client.committed import Batch
from ..protocol.errors import InvalidError
from ..protocol.framing import RecordError, framing_for
from ..protocol.records import Offsets
from ..protocol.specs import AVRO, JSON_LINES, JournalSpec
from .shape import Shape


class BadRecord(NamedTuple):
    journal: str
    offset: int
    error: str
    record: bytes


class Decoded(NamedTuple):
    messages: Any  # A list, or an Arrow batch.
    bad: list[BadRecord]


def decode(source: JournalSpec, batch: Batch, shape: Shape, skipped: Collection[int]) -> Decoded:
    """The records at the offsets in `skipped` are left out."""
    parse = _parser(source, shape)
    offsets: list[int] = batch.offsets.tolist() if skipped else []
    if not set(skipped).intersection(offsets):
        try:
            return Decoded(parse(batch.content, batch.bounds[:-1]), [])
        except RecordError:
            pass
    bounds = batch.bounds.tolist()
    good, bad = [], []
    for offset, begin, end in zip(batch.offsets.tolist(), bounds[:-1], bounds[1:], strict=True):
        if offset not in skipped:
            record = batch.content[begin:end]
            try:
                parse(record, batch.bounds[:1])
                good.append(record)
            except RecordError as error:
                bad.append(BadRecord(source.name, offset, str(error), record))
    starts = np.cumsum([0, *map(len, good)])[:-1]
    return Decoded(parse(b"".join(good), starts) if good else [], bad)


def check_source(source: JournalSpec, shape: Shape) -> None:
    _parser(source, shape)


def _parser(source: JournalSpec, shape: Shape) -> Callable[[bytes, Offsets], Any]:
    """It takes records, and where in them each starts."""
    framing = framing_for(source)
    if (schema := shape.consumer.arrow_schema) is None:
        return lambda content, _: framing.decode(content, shape.message_type)
    if source.content_type not in (JSON_LINES, AVRO):
        raise InvalidError(
            f"journal {source.name} holds {source.content_type}, and Arrow batches come only from "
            "JSON lines and Avro: remove arrow_schema, and take typed messages"
        )
    import pyarrow as pa
    from pyarrow import json

    options = json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")

    def parse(content: bytes, starts: Offsets) -> Any:
        try:
            if source.content_type == AVRO:
                return pa.RecordBatch.from_pylist(framing.decode(content), schema)
            # Arrow's parser can crash on a line that is not an object, and passes over some.
            if (np.frombuffer(content, np.uint8)[starts] != ord("{")).any():
                raise RecordError("the record does not begin with {, as Arrow needs")
            whole = json.ReadOptions(use_threads=False, block_size=len(content) + 1)
            file = cast(BinaryIO, pa.BufferReader(content))  # BytesIO would be copied.
            table = json.read_json(file, whole, options)
            table.validate(full=True)
        except (pa.ArrowException, OverflowError) as error:
            raise RecordError(str(error)) from error
        if table.num_rows != len(starts):
            raise RecordError("the record is not one JSON object")
        return table.combine_chunks().to_batches()[0]

    return parse
