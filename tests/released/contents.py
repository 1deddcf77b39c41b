"""What a recording holds. The release that writes it and the code that opens it both run this,
so it uses only what the manual shows."""

import sqlite3
from pathlib import Path
from uuid import UUID

from google.protobuf.api_pb2 import Mixin

import tidings

# Specs and Spark's checkpoints hold full paths, so a recording opens only where it was made.
ROOT = Path("/tmp/tidings-recording")
ETCD_PORTS = ("--etcd-port=23791", "--etcd-peer-port=23801")  # A node's cannot change either.
CODECS = ("ZSTANDARD", "GZIP", "NONE", "SNAPPY", "LZ4")
USERS = ("u0", "u1", "u2")
BATCH = 30
AVRO = {"type": "record", "name": "Note", "fields": [{"name": "name", "type": "string"}]}

# The fields of each framing's spec, and its message for some text.
FRAMINGS = {
    "json": ({}, lambda text: {"name": text}),
    "csv": (
        {"labels": {"content-type": "text/csv"}, "schema": "name"},
        lambda text: {"name": text},
    ),
    "protobuf": ({"schema": Mixin}, lambda text: Mixin(name=text)),
    "avro": ({"schema": AVRO}, lambda text: {"name": text}),
    "own": ({"labels": {"content-type": "text/x-recorded"}}, str),
}


def notes(framing, batches):
    return [FRAMINGS[framing][1](f'nöte, "{n}"') for n in range(batches * BATCH)]


def sales(batch):
    numbers = range(batch * BATCH, (batch + 1) * BATCH)
    return [{"user": USERS[n % len(USERS)], "n": n} for n in numbers]


class Words:
    def __init__(self, spec):
        pass

    def encode(self, message):
        return message.encode()

    def decode(self, payload):
        return payload.decode()

    def frame(self, payload, uuid):
        return b"%s %s\n" % (uuid.hex.encode(), payload)

    def unframe(self, content, begin):
        if end := content.find(b"\n", begin) + 1:
            text, _, payload = content[begin : end - 1].partition(b" ")
            return payload, UUID(text.decode()), end
        return None


class Totals(tidings.Consumer[dict]):
    """Sums each user's sales, and passes them on."""

    def __init__(self, kind):
        self.output = f"name=out/{kind}"
        if kind == "sqlite":
            self.store = tidings.SQLite()
        elif kind == "remote":
            self.store = tidings.RemoteSQL(
                lambda: sqlite3.connect(ROOT / "remote.sqlite", 60, check_same_thread=False)
            )

    def consume(self, txn, sales):
        for sale in sales:
            txn.state[sale["user"]] = txn.state.get(sale["user"], 0) + sale["n"]
        txn.publish(self.output, sales)

    @tidings.query
    def totals(self, state):
        return dict(state)


class Relay(tidings.Consumer[dict]):
    store = tidings.Stateless()

    def consume(self, txn, sales):
        txn.publish("name=out/stateless", sales)


def run_spark(spark):
    """A stream with its checkpoint, a write with a job's id, and a clean table."""
    from tidings.pipeline.tables import update_table

    stream = spark.readStream.format("tidings").option("selector", "name=sales").load()
    writer = stream.select("user", "n").writeStream.format("tidings")
    writer.options(selector="name=out/stream", checkpointLocation=str(ROOT / "checkpoint"))
    writer.trigger(availableNow=True).start().awaitTermination()
    job = spark.range(3, numPartitions=1).write.format("tidings").mode("append")
    job.options(selector="name=out/job", jobId="once").save()
    update_table(spark, "name=sales", str(ROOT / "table"))
