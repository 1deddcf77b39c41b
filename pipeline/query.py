"""Runs one SQL statement over journals, and turns Spark's rows and errors into plain ones."""

import contextlib
import datetime
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as spark_types

from ..protocol import errors
from ..protocol.errors import InvalidError, TidingsError

MESSAGE_CHARS_MAX: Final = 2000

# An error that we raise in one of Spark's workers comes back as the text of its traceback.
_OUR_ERROR: Final = re.compile(r"^tidings\.[\w.]+\.(\w+Error): (.*)$", re.MULTILINE)
_ERROR_CLASS: Final = re.compile(r"\[[A-Z][A-Z0-9_.]+\] ")
_DETAIL: Final = re.compile(r"\n\s+at |\n+JVM stacktrace:|;\n")  # Java's stack, or a query plan.
_NOT_UTF8: Final = re.compile("[\\ud800-\\udfff]")  # How Python keeps such bytes.
_MAY_SCAN_AGAIN: Final = frozenset({"with", "table", "values", "lateral", "identifier"})


class Result(NamedTuple):
    columns: list[str]
    rows: Iterator[list[object]]  # Fetched a partition at a time, as they are asked for.


def run_query(
    spark: SparkSession,
    tables: Mapping[str, str],
    query: str,
    options: Mapping[str, str] | None = None,
) -> Result:
    """`tables` gives a selector for each name. A selector is passed as an option, never as SQL."""
    if _NOT_UTF8.search(query):
        raise InvalidError("the statement is not valid UTF-8. Convert it, say with iconv.")
    with plain_errors():
        for name, selector in tables.items():
            given = {"pushFilters": str(scans_once(query, name)), **(options or {})}
            reader = spark.read.format("tidings").options(**given).option("selector", selector)
            reader.load().createOrReplaceTempView("`" + name.replace("`", "``") + "`")
        frame = spark.sql(query)
        return Result(frame.columns, _rows(frame))


def scans_once(query: str, table: str) -> bool:
    """Whether the text plainly shows it. Only then can the table be given Spark's filters."""
    words = re.findall(r"\w+\b(?!`?\.\w)", query.lower())
    once = all(words.count(word) == 1 for word in ("select", "from", table.lower()))
    return once and words[0] == "select" and not _MAY_SCAN_AGAIN.intersection(words)


def _rows(frame: DataFrame) -> Iterator[list[object]]:
    with plain_errors():
        types = [field.dataType for field in frame.schema]
        for row in frame.toLocalIterator(prefetchPartitions=True):
            yield [_plain(value, type) for value, type in zip(row, types, strict=True)]


def _plain(value: Any, type: spark_types.DataType) -> object:
    """The value as one that has a JSON form."""
    if value is None:
        return None
    match type:
        case spark_types.StructType():
            return {f.name: _plain(item, f.dataType) for f, item in zip(type, value, strict=True)}
        case spark_types.ArrayType():
            return [_plain(item, type.elementType) for item in value]
        case spark_types.MapType():
            return {str(key): _plain(item, type.valueType) for key, item in value.items()}
        case spark_types.TimestampType():
            return value.astimezone(datetime.UTC)  # PySpark gives local time, with no zone.
        case spark_types.VariantType():
            return value.toPython()
        case spark_types.FloatType() | spark_types.DoubleType() if not math.isfinite(value):
            return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (PySparkException, Py4JError) as error:
        raise explain(str(error)) from error


def explain(report: str) -> TidingsError:
    """The error behind one of Spark's reports, without stack traces and query plans."""
    if ours := _OUR_ERROR.findall(report):
        name, message = ours[-1]
        kind: type[TidingsError] = getattr(errors, name, TidingsError)
        return kind(message.removesuffix(" SQLSTATE: 38000"))
    if error_class := _ERROR_CLASS.search(report):
        report = report[error_class.start() :]
    message = _DETAIL.split(report, maxsplit=1)[0].strip()
    return InvalidError(f"the query failed: {message[:MESSAGE_CHARS_MAX]}")
