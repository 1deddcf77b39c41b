"""The data frames of pandas and Polars as Arrow tables, with what each means by its values."""

import contextlib
import datetime
import decimal
import numbers
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Final

import numpy as np
import pyarrow as pa

from ...protocol.errors import InvalidError
from ...protocol.names import quote
from ...protocol.specs import JournalSpec, declared_columns
from ..tables import is_instance, is_table

# Arrow takes a precision from the values at hand, and the next message may well have a larger one.
DECIMAL_DIGITS_MIN: Final = 18

_LISTS: Final = (list, tuple, set, frozenset, np.ndarray)


def as_table(frame: Any, specs: Iterable[JournalSpec] = ()) -> pa.Table:
    """pandas' dicts are structs, unless one of `specs` declares their column a map."""
    if not is_table(frame):
        raise InvalidError(
            f"a {type(frame).__name__} stands among tables: publish tables and messages apart."
        )
    if is_instance(frame, "pandas", "DataFrame"):
        declared = (column for columns in set(map(declared_columns, specs)) for column in columns)
        frame = _from_pandas(frame, {name.lower() for name, type in declared if type.name == "map"})
    elif is_instance(frame, "polars", "DataFrame"):
        frame = pa.table({series.name: _from_polars(series) for series in frame.iter_columns()})
    table = frame if isinstance(frame, pa.Table) else pa.Table.from_batches([frame])
    for index, field in enumerate(table.schema):
        if isinstance(field.type, pa.UuidType):  # As a message's is written.
            texts = [each and str(each) for each in table[index].to_pylist()]
            table = table.set_column(index, field.name, pa.array(texts, pa.string()))
    return table


def _from_polars(series: Any) -> Any:
    with contextlib.suppress(pa.ArrowInvalid):
        if not series.dtype.is_object():  # Arrow would be given the objects' addresses.
            return series.to_arrow()
    raise _refusal(series.name, f"has type {series.dtype}, which Arrow lacks: cast it")


def _from_pandas(frame: Any, maps: Collection[str]) -> pa.Table:
    if frame.columns.nlevels > 1:
        raise InvalidError("the frame's columns have several levels: give each column one name.")
    columns = [(str(name), values) for name, values in frame.items()]
    index, index_of = [], sys.modules["pandas"].Index
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if name is not None:
            # `set_index(drop=False)` leaves the same values in both places.
            if not any(str(name) == own and values.equals(index_of(x)) for own, x in columns):
                index.append((str(name), values))
        elif len(values) and values.dtype.kind not in "iu":  # More than the rows' numbers.
            raise InvalidError(
                "the frame's index has no name, so it would be lost. Keep it with "
                'frame.rename_axis("name"), or leave it out with frame.reset_index(drop=True).'
            )
    columns = index + columns
    if not columns and len(frame):
        raise InvalidError("the frame has rows but no columns.")
    arrays = [_from_series(name, values, name.lower() in maps) for name, values in columns]
    return pa.Table.from_arrays(arrays, [name for name, _ in columns])


def _from_series(name: str, values: Any, is_map: bool) -> Any:
    try:
        if is_map and values.dtype == object:
            return _from_dicts(values)
        # In a column that Arrow or a mask backs, pandas tells NaN from null. Elsewhere it is one.
        array = pa.array(values, from_pandas=True)
        if values.dtype == object and not pa.types.is_string(array.type):
            _check_alike(values.dropna().tolist())
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise _refusal(
            name,
            f"has no one type ({str(error)[:200]}). Convert it with astype, or publish "
            'frame.to_dict("records")',
        ) from None
    if values.dtype == object and pa.types.is_decimal128(array.type):
        whole = max(DECIMAL_DIGITS_MIN, array.type.precision, array.type.scale)
        return array.cast(pa.decimal128(whole, array.type.scale))
    # pandas gives a column that it found empty the type float64, which says nothing.
    if values.dtype == np.float64 and array.null_count == len(array):
        return pa.nulls(len(array))
    return array


def _from_dicts(values: Any) -> Any:
    """Arrow gives pandas a map as a list of pairs, which is taken too."""
    missing = np.asarray(values.isna())
    maps = [{} if gap else dict(value) for gap, value in zip(missing, values, strict=True)]
    keys, items = [key for each in maps for key in each], [x for m in maps for x in m.values()]
    _check_alike(keys)
    _check_alike(items)
    offsets = pa.array(np.cumsum([0, *map(len, maps)]), pa.int32())
    typed = pa.array(keys) if keys else pa.array([], pa.string())
    parts: Any = offsets, typed, pa.array(items)
    return pa.MapArray.from_arrays(*parts, mask=pa.array(missing))


def _check_alike(values: Iterable[Any]) -> None:
    """Arrow would cut a time down to the date beside it, and take text beside bytes for bytes."""
    kinds: set[str] = set()
    items: list[Any] = []
    fields: dict[Any, list[Any]] = {}
    for value in values:
        if isinstance(value, Mapping):
            for key, field in value.items():
                fields.setdefault(key, []).append(field)
        elif isinstance(value, _LISTS):
            items.extend(value)
        elif not (value is None or is_instance(value, "pandas.api.typing", "NAType")):
            kinds.add(_kind(value))
    if len(kinds := kinds - {""}) > 1:
        raise ValueError(f"it holds {' and '.join(sorted(kinds))}")
    for inner in filter(None, (items, *fields.values())):
        _check_alike(inner)


def _kind(value: object) -> str:
    if value != value:  # NaN or NaT.
        return ""
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
        raise ValueError("it holds nanoseconds among objects")
    if isinstance(value, datetime.datetime):
        return "times with a zone" if value.tzinfo else "times without a zone"
    if isinstance(value, datetime.time) and value.tzinfo:
        raise ValueError("it holds a time of day with a zone")
    if isinstance(value, bool | np.bool_):
        return "booleans"
    if isinstance(value, numbers.Real | decimal.Decimal):
        return "numbers"
    if isinstance(value, datetime.timedelta):
        return "durations"
    return "text" if isinstance(value, str) else type(value).__name__


def _refusal(name: str, fault: str) -> InvalidError:
    return InvalidError(f"column {quote(name)} {fault}.")
