"""A journal with a column of each kind, for every engine to read back."""

import math
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from tidings.protocol.column_types import parse_schema

SCHEMA = parse_schema(
    "id tinyint, price decimal(12,2), wide decimal(38,18), real double, ok boolean, text string, "
    "raw binary, day date, at timestamp, local timestamp_ntz, span interval day to second, "
    "days map<date, array<binary>>, `it's` struct<`a b` binary, n decimal(38,18)>"
)
AT, WIDE = datetime(2030, 1, 2, 3, 4, 5, 6), Decimal("12345678901234567890.123456789012345678")
_NULLS = dict.fromkeys(SCHEMA.names)
ROWS = [
    {
        "id": 1,
        "price": Decimal("9.50"),
        "wide": WIDE,
        "real": -math.inf,
        "ok": True,
        "text": 'a "b",\n\\é',
        "raw": b"\0\xff",
        "day": date(2030, 1, 2),
        "at": AT.replace(tzinfo=UTC),
        "local": AT,
        "span": -timedelta(days=100_000, seconds=3661, microseconds=1),
        "days": {AT.date(): [b"x", None]},
        "it's": {"a b": b"y", "n": WIDE},
    },
    _NULLS | {"id": 2, "price": Decimal("100.25"), "text": "", "raw": b"", "days": {}},
    _NULLS | {"id": 3},
]


def journal(cluster, name, content_type):
    selector = cluster.create(
        name, schema=SCHEMA, labels={"content-type": content_type}, compression_codec="GZIP"
    )
    cluster.publish(selector, ROWS)
    cluster.flush(selector)
    return selector
