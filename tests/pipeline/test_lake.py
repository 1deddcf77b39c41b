"""Statements for other engines. DuckDB's are run here, and Spark's beside its other tests."""

import datetime

import duckdb
import pytest
import sqlglot

from tests.conftest import run_tidings
from tests.histories import ACK, CONTINUE, Message, line
from tests.pipeline.journals import dated, journal
from tidings.cli.pipeline import Engine
from tidings.pipeline.lake import ENGINES, lake_statements
from tidings.pipeline.options import ReadOptions
from tidings.protocol.errors import InvalidError
from tidings.protocol.specs import Codec

AWKWARD = "a`\"'\\; drop table t; --"


@pytest.fixture
def store(tmp_path):
    url = (tmp_path / "it's [here]").as_uri() + "/"
    sent = line(Message(1, CONTINUE, 1), 1)
    dated(url, "web/a", [sent, sent + line(Message(1, ACK, 2), 0)])
    dated(url, "web/b", [b'{"n":2,"a`\\"\'\\\\; drop table t; --":{"x":[1.5]}}\n'], Codec.GZIP)
    return url


def test_duckdb_sees_every_record_and_opens_only_the_day_it_asks_for(store, tmp_path):
    done = run_tidings(
        "pipeline", "ddl", "t", "-l", "prefix=web/", "--engine=duckdb", "--address", store
    )
    db = duckdb.connect()
    db.execute(done.stdout)
    assert db.sql("select n from t order by n").fetchall() == [(1,), (1,), (2,), (None,)]
    assert {"x": [1.5]} in db.sql("select * from t").to_arrow_table()[AWKWARD].to_pylist()
    for path in tmp_path.glob("*/web/a/date=2030-01-02/*"):
        path.write_bytes(b"not zstd")
    day = datetime.date(2030, 1, 1)
    assert db.execute("select sum(n) from t where date = ?", [day]).fetchall() == [(3,)]
    with pytest.raises(duckdb.Error):
        db.sql("select sum(n) from t").fetchall()


def test_duckdb_reads_csv(cluster, name):
    selector = cluster.create(name, schema="n, text", labels={"content-type": "text/csv"})
    cluster.publish(selector, [{"n": 1, "text": 'a "b",\nc'}])
    cluster.flush(selector)
    db = duckdb.connect()
    db.execute(*lake_statements(ReadOptions(selector, cluster.address), "t", "duckdb"))
    assert db.sql("select n, text from t").fetchall() == [(1, 'a "b",\nc')]


@pytest.mark.parametrize("engine", Engine)
def test_names_stay_names_in_each_dialect(store, engine):
    assert set(ENGINES) == set(Engine)
    statements = lake_statements(ReadOptions("name=web/b", store), AWKWARD, engine)
    create = next(each for each in statements if each.startswith("CREATE") and "STAGE" not in each)
    tokens = sqlglot.tokenize(create, engine)
    assert [token.text for token in tokens].count(AWKWARD) >= 2
    assert sqlglot.TokenType.SEMICOLON not in {token.token_type for token in tokens}


@pytest.mark.parametrize(
    ("codec", "engine"), [("LZ4", "spark"), ("SNAPPY", "duckdb"), ("ZSTANDARD", "bigquery")]
)
def test_a_codec_that_the_engine_lacks_is_named(cluster, name, codec, engine):
    selector = journal(cluster, name, b"{}\n", compression_codec=codec)
    with pytest.raises(InvalidError, match=f"{engine} cannot read.*its codec is {codec}"):
        lake_statements(ReadOptions(selector, cluster.address), "t", engine)
