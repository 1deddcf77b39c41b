"""Reads a Parquet file by batches."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

import pyarrow as pa
import pyarrow.parquet as pq

from ...protocol.column_types import storable_schema
from ...protocol.errors import InvalidError

BATCH_BYTES: Final = 2 << 20
BATCH_ROWS_MAX: Final = 16_384


class ParquetTable:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.notes: list[str] = []
        with self._opened() as file:
            self.rows: int = file.metadata.num_rows
            leaves = iter(map(file.schema.column, range(len(file.schema))))
            self._read = pa.schema([_plain(field, leaves) for field in file.schema_arrow])
        self.schema = storable_schema(self._read)

    def batches(self) -> Iterator[pa.Table]:
        """In the file's own units, so that the writer can refuse a time that is too fine."""
        with self._opened() as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                rows = group.num_rows * BATCH_BYTES // max(group.total_byte_size, 1)
                for batch in file.iter_batches(min(max(rows, 1), BATCH_ROWS_MAX), [index]):
                    batch.validate(full=True)  # Parquet's reader does not check text.
                    columns = list(map(_as_type, batch.columns, self._read.types))
                    yield pa.Table.from_arrays(columns, self._read.names)

    def place(self, row: int) -> str:
        return f"row {row + 1:,}"

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            # In nanoseconds, a time past the year 2262 would wrap around.
            with pq.ParquetFile(
                self._path, coerce_int96_timestamp_unit="us", page_checksum_verification=True
            ) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InvalidError(
                f"it is not whole Parquet ({error}): get it again, once it is written"
            ) from None


def _plain(field: Any, leaves: Iterator[Any]) -> Any:
    """Without extension types, and with Spark's INT96 as the instant that it stands for."""
    type = field.type
    if isinstance(type, pa.BaseExtensionType):
        stored = _plain(field.with_type(type.storage_type), leaves)
        if type.extension_name == "arrow.uuid":
            return field.with_type(pa.string())
        # Any other, such as a period of pandas, would become a number with no meaning.
        return stored if type.extension_name == "arrow.json" else field
    if pa.types.is_struct(type):
        return field.with_type(pa.struct([_plain(child, leaves) for child in type]))
    if pa.types.is_map(type):
        key, item = _plain(type.key_field, leaves), _plain(type.item_field, leaves)
        return field.with_type(pa.map_(key, item))
    if type.num_fields:
        item = _plain(type.value_field, leaves)
        return field if item == type.value_field else field.with_type(pa.list_(item))
    leaf = next(leaves)
    if leaf.converted_type == "INTERVAL":  # Arrow would give its bytes.
        raise InvalidError(
            f"column {field.name!r} holds intervals of months and days, which have no type here: "
            "write it as text"
        )
    if leaf.physical_type == "INT96":
        return field.with_type(pa.timestamp("us", "UTC"))
    if name := (field.metadata or {}).get(b"ARROW:extension:name"):
        raise InvalidError(
            f"column {field.name!r} holds {name.decode()}, which has no type here: write it as text"
        )
    return field


def _as_type(array: Any, type: Any) -> Any:
    if array.type == type:
        return array
    if "arrow.uuid" not in str(array.type):
        return array.cast(type)
    return pa.array(list(map(_spell_uuids, array.to_pylist())), type)


def _spell_uuids(value: object) -> object:
    if isinstance(value, dict):
        return {name: _spell_uuids(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_spell_uuids, value))
    return str(value) if isinstance(value, uuid.UUID) else value
