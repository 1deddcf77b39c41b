"""Programs that fork. Each runs in a process of its own, and checks its own results."""

import asyncio
import multiprocessing
import os
import sys
import threading
import time
import traceback

import psutil
import pytest

import tidings
from tidings.client.publisher import Publisher
from tidings.protocol.errors import NotAllowedError, NotFoundError, QueryError, TidingsError
from tidings.protocol.frames import APPEND_BYTES_MAX

inherited = {}


def in_child(work):
    """The child leaves through the interpreter's whole exit, as a web server's worker does."""
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        try:
            work()
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
            os._exit(1)
        sys.exit(7)
    status = psutil.Process(pid).wait(100)
    assert status == 7, status


def numbers(cluster, selector):
    return sorted(each["n"] for each in cluster.read(selector))


def publish_inherited(first):
    for n in range(first, first + 50):
        inherited["cluster"].publish("name=fork/pool", [{"n": n}])
        inherited["cluster"].client.append("fork/bytes", b"x")


def publish_passed(cluster, n):
    cluster.publish("name=fork/pool", [{"n": n}])


def pool_beside_a_busy_parent(address):
    with tidings.connect(address) as cluster:
        inherited["cluster"], selector = cluster, cluster.create("fork/pool")
        cluster.create("fork/bytes")
        publish_inherited(0)
        parent = threading.Thread(target=publish_inherited, args=(50,))
        parent.start()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(publish_inherited, [100, 150], 1)
            pool.starmap(publish_passed, [(cluster, 200), (cluster, 201)])
        parent.join()
        assert numbers(cluster, selector) == list(range(202))
        assert cluster.client.head("fork/bytes") == 200


def child_of_a_closed_parent(address):
    with tidings.connect(address) as cluster:
        selector, _ = cluster.create("fork/closed"), cluster.create("fork/large")

    async def publish():
        async with tidings.AsyncClient.connect(address) as client:
            await Publisher(client).publish(selector, [{"n": 2}])

    def work():
        with tidings.connect(address) as own:
            own.publish(selector, [{"n": 1}])
            in_child(lambda: asyncio.run(publish()))
            (helper,) = psutil.Process().children()
            helper.kill()
            assert own.client.append("fork/large", bytes(APPEND_BYTES_MAX + 1)).begin == 0
            with pytest.raises(NotFoundError):
                own.client.head("fork/none")
        with pytest.raises(TidingsError, match="connection refused"):
            tidings.connect("127.0.0.1:1")

    in_child(work)
    with tidings.connect(address) as cluster:
        assert numbers(cluster, selector) == [1, 2]


def child_amid_a_transaction_and_a_read(address):
    cluster = tidings.connect(address)
    client, selector = cluster.client, cluster.create("fork/open")
    publisher = Publisher(client.core)

    def send(n):
        client.run(publisher.send("fork/open", [{"n": n}], pending=True))
        client.run(publisher.flush())

    def work():
        send(2)
        client.run(publisher.acknowledge(publisher.ack_intents()))
        with pytest.raises(TidingsError, match="begin it again"):
            next(following)
        cluster.close()

    send(1)
    following = client.read("fork/open", block=True)
    assert b'"n":1' in next(following).content
    in_child(work)
    assert numbers(cluster, selector) == [2]
    client.run(publisher.acknowledge(publisher.ack_intents()))
    assert numbers(cluster, selector) == [1, 2]
    assert b'"n":2' in next(following).content


class Sum(tidings.Consumer[dict]):
    def consume(self, txn, messages):
        txn.state["n"] = txn.state.get("n", 0) + sum(each["n"] for each in messages)

    @tidings.query
    def total(self, state, divisor=1):
        return state["n"] // divisor


def queries_from_a_child_of_a_local_cluster(_):
    with tidings.local(brokers=2) as cluster:
        selector = cluster.create("fork/sums")
        app = cluster.submit(Sum, name="forked", sources=selector)

        def total(n):
            return app.query("", "total", read_through=cluster.publish(selector, [{"n": n}]))

        def work():
            assert total(2) == 3
            assert asyncio.run(app.aio.query_all("total", divisor=3)) == {shard: 1}
            with pytest.raises(QueryError, match="ZeroDivisionError"):
                app.query("", "total", 0)
            with pytest.raises(NotAllowedError, match="spawn"):
                cluster.shard(shard)
            assert [each.id for each in cluster.app("forked").status()] == [shard]

        assert total(1) == 1
        (shard,) = app.shards()
        in_child(work)  # Its exit closes the cluster, on the way out of this block.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(os.getpid)
            pool.apply_async(time.sleep, [60])  # So that it is ended by a signal.
        assert total(3) == 6


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
