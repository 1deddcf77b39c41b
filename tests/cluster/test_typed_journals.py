import math
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from tidings.protocol.errors import InvalidError

PRICES = "id bigint, price decimal(12,2), day date, at timestamp, x double"
ROW = {
    "id": 1,
    "price": Decimal("9.50"),
    "day": date(2030, 1, 2),
    "at": datetime(2030, 1, 2, 3, tzinfo=UTC),
    "x": math.inf,
}


@pytest.fixture
def name():
    return f"typed/{uuid.uuid4().hex}"


@pytest.mark.parametrize("kind", ["application/x-ndjson", "text/csv"])
def test_a_typed_journal_gives_back_its_values(cluster, tidings_cli, name, kind):
    prices = cluster.create(name, partitions=2, schema=PRICES, labels={"content-type": kind})
    with pytest.raises(InvalidError, match=r"index 100 .* 'price' .* None was published"):
        cluster.publish(prices, [ROW] * 100 + [ROW | {"price": Decimal("9.505")}], key="id")
    cluster.publish(prices, [ROW], key="id")
    assert repr(list(cluster.read(prices))) == repr([ROW])
    assert tidings_cli("journals", "read", "-l", prices, "--json", here=True).stdout == (
        '{"id":1,"price":9.50,"day":"2030-01-02","at":"2030-01-02T03:00:00Z","x":"Infinity"}\n'
    )


def test_a_column_is_declared_only_if_the_stored_records_fit(cluster, tidings_cli, name, tmp_path):
    journal = cluster.create(name)
    cluster.publish(journal, [{"price": Decimal("9.50"), "code": 7}, {"code": "A7"}])
    with pytest.raises(InvalidError, match=r"record at offset [1-9].*'code' is declared int"):
        cluster.create(name, schema="code int")
    (path := tmp_path / "spec.yaml").write_text(f"name: {name}\nrevision: -1\nschema: code int\n")
    refused = tidings_cli("journals", "apply", "--specs", str(path), here=True)
    assert refused.returncode
    assert "would misread" in refused.stderr

    cluster.create(name, schema="price decimal(12,2)")
    assert next(cluster.read(journal)) == {"price": Decimal("9.50"), "code": 7}
    cluster.create(name, schema="code int", force=True)
    with pytest.raises(InvalidError, match=r"at offset [1-9].*'code' is declared int"):
        list(cluster.read(journal))
