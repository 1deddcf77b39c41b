"""Real Spark over real brokers. All tests share one session."""

import datetime
import os
from decimal import Decimal
from pathlib import Path
from urllib.parse import unquote, urlsplit

import psutil
import pytest
from pyspark.errors import PySparkException

import tidings
from tests.histories import ACK, CONTINUE, OUTSIDE, Message, journal_of, reference
from tidings.pipeline.query import run_query
from tidings.pipeline.session import _launch_java, start_spark
from tidings.protocol.errors import (
    DamagedError,
    GapError,
    InvalidError,
    NotFoundError,
    ProgramError,
)


@pytest.fixture(scope="module")
def cluster(brokers):
    """Real brokers, without the Ray that reading has no use for."""
    with tidings.connect(brokers.address) as connected:
        yield connected


@pytest.fixture(scope="module")
def spark(cluster):
    with start_spark(cluster.address) as session:
        yield session


def reader(spark, selector, **options):
    return spark.read.format("tidings").options(selector=selector, **options)


def query(spark, selector, statement):
    return list(run_query(spark, {"t": selector}, statement).rows)


def journal(cluster, name, *fragments, tail=b""):
    """A journal whose store holds `fragments`. Returns its selector."""
    selector = cluster.create(name, flush_interval="1h")
    for content in fragments:
        cluster.client.append(name, content)
        cluster.client.flush(name)
    if tail:
        cluster.client.append(name, tail)
    return selector


def test_published_messages_are_a_table_that_stays_as_it_was_loaded(spark, cluster):
    selector = cluster.create("spark/clicks", partitions=3)
    clicks = [{"user": f"user-{n % 7}", "n": n} for n in range(30_000)]
    cluster.publish(selector, clicks[:20_000], key="user")
    cluster.flush(selector)
    cluster.publish(selector, [*clicks[20_000:], {"user": "late", "page": {"id": 1}}], key="user")

    frame = reader(spark, selector).load()
    cluster.publish(selector, [{"user": "later", "other": 1}])
    types = {"user": "string", "n": "bigint", "page": "struct<id:bigint>"}
    assert dict(frame.dtypes) == types
    totals = frame.selectExpr("count(*)", "count(distinct n)", "sum(n)", "max(page.id)").first()
    assert tuple(totals) == (30_001, 30_000, sum(range(30_000)), 1)


def test_a_transaction_counts_once_its_acknowledgement_is_in_what_is_read(spark, cluster):
    history = [
        *(Message(1, CONTINUE, clock) for clock in (1, 2, 2, 3)),
        Message(2, OUTSIDE, 1),
        Message(3, CONTINUE, 1),
        Message(2, OUTSIDE, 1),
        Message(1, ACK, 4),
    ]
    content = journal_of(history)
    selector = journal(cluster, "spark/spans", content[:70], content[70:-9], tail=content[-9:])

    def numbers(**options):
        frame = reader(spark, selector, **options).schema("n int").load()
        return sorted(row.n for row in frame.collect())

    assert numbers() == sorted(reference(history)) == [0, 1, 3, 4]
    assert numbers(tail=False) == [4]


def test_a_given_schema_and_positions(spark, cluster):
    first = b'\xef\xbb\xbf{"day":"2030-01-02","price":1.5,"tags":{"a":1},"other":0}\r\n\r\n'
    selector = journal(cluster, "spark/typed", first + b"{}")
    schema = "_offset bigint, day date, price decimal(5,2), tags string"
    assert [tuple(row) for row in reader(spark, selector).schema(schema).load().collect()] == [
        (0, datetime.date(2030, 1, 2), Decimal("1.50"), '{"a":1}'),
        (len(first), None, None, None),
    ]
    row = reader(spark, selector, positions=True).load().first()
    assert (row["_journal"], row["_offset"], row.day) == ("spark/typed", 0, "2030-01-02")


def test_records_without_fields_still_count(spark, cluster):
    assert query(spark, journal(cluster, "spark/empty"), "select count(*) from t") == [[0]]
    selector = journal(cluster, "spark/blank", b"{}\n{}\n")
    assert query(spark, selector, "select count(*) from t") == [[2]]


@pytest.mark.parametrize(
    ("name", "content", "offset"), [("cut", b'{"a":1}\n{"a":\n', 8), ("text", b"words\n", 0)]
)
def test_a_malformed_record_fails_with_journal_and_offset(spark, cluster, name, content, offset):
    selector = journal(cluster, f"spark/{name}", content)
    with pytest.raises(InvalidError, match=rf"^journal spark/{name} at offset {offset}: [^\n]*$"):
        query(spark, selector, "select * from t")


def test_a_fragment_that_is_damaged_or_gone_is_named(spark, cluster):
    selector = journal(cluster, "spark/damaged", b'{"a":1}\n')
    (fragment,) = cluster.client.extent("spark/damaged").stored
    path = Path(unquote(urlsplit(fragment.store).path), fragment.key)
    path.write_bytes(b"not what was stored")
    with pytest.raises(DamagedError, match=f"{fragment.name} .* is damaged"):
        query(spark, selector, "select * from t")
    path.unlink()
    cluster.client.append("spark/damaged", b'{"a":2}\n')
    with pytest.raises(GapError, match=r"bytes 0 to 8 have no fragment.*--skip-gaps"):
        query(spark, selector, "select * from t")
    left = spark.read.format("tidings").options(selector=selector, skipGaps=True).load()
    assert [row.a for row in left.collect()] == [2]


def test_wrong_options_are_named(spark):
    with pytest.raises(NotFoundError, match="topic=nothing"):
        query(spark, "topic=nothing", "select 1")
    with pytest.raises(PySparkException, match="say which journals to read"):
        spark.read.format("tidings").load()
    with pytest.raises(PySparkException, match="option 'tial' is unknown"):
        reader(spark, "topic=nothing", tial=False).load()


def test_names_stay_names(spark, cluster):
    selector = journal(cluster, "spark/x--y", b'{"a`; drop table t; --":1}\n')
    result = run_query(spark, {"a` b": selector}, "select * from `a`` b`")
    assert (result.columns, list(result.rows)) == (["a`; drop table t; --"], [[1]])


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("selec 1", "Syntax error at or near 'selec'"),
        ("select b from range(1)", "`b` cannot be resolved"),
        ("select 1 / id from range(1)", "Division by zero"),
    ],
)
def test_an_sql_error_is_a_short_message(spark, statement, cause):
    with pytest.raises(InvalidError, match=cause) as caught:
        list(run_query(spark, {}, statement).rows)
    assert len(str(caught.value)) < 400
    assert "org.apache" not in str(caught.value)


def test_values_come_out_with_a_json_form(spark):
    statement = "select array(named_struct('at', timestamp'2030-01-02 03:04:05')), double('nan')"
    at = datetime.datetime(2030, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)
    assert list(run_query(spark, {}, statement).rows) == [[[{"at": at}], "NaN"]]


def test_spark_listens_on_loopback_only_and_has_no_ui(spark):
    java = psutil.Process(spark.sparkContext._gateway.proc.pid)
    hosts = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in (java, *java.children(recursive=True))
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert hosts == {"127.0.0.1"}
    assert spark.sparkContext.uiWebUrl is None


def test_java_is_started_without_fork_handlers_and_its_failure_is_quoted():
    """gRPC's handlers, which a user may have turned on, can crash the child of a fork."""
    forks = []
    os.register_at_fork(before=lambda: forks.append("fork"))
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "nonsense",
    }
    with pytest.raises(ProgramError, match=r"(?s)Spark did not start on .*-Xmxnonsense"):
        _launch_java(settings)
    assert forks == []
