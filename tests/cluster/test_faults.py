"""One cluster, beside the shared one, goes through each fault in turn while it takes appends.

Its lease is an hour, so whatever heals here was healed by the supervisor and not by waiting.
"""

import pytest
import ray

import tidings
from tests.cluster.helpers import family, kill, living, paused, pids, steady_appends, wait_for
from tidings.protocol.errors import InvalidError, NotFoundError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def abused(folder):
    with tidings.local(folder, lease_s=3600) as started:
        yield started


@pytest.fixture(autouse=True)
def healed(abused):
    yield
    wait_for(lambda: not abused.status().warnings)


def primary_of(cluster, journal):
    route = cluster.client.list(f"name={journal}")[0].route
    return route.members[route.primary].broker


def test_two_clusters_share_nothing(abused, cluster):
    for each in (abused, cluster):
        each.publish(each.create("sides/same-name"), [{"store": each.store}])
    for each in (abused, cluster):
        assert list(each.read("name=sides/same-name")) == [{"store": each.store}]


def test_a_killed_broker_takes_its_replicas_along_and_comes_back(abused, folder):
    with steady_appends(abused, "faults/broker"):
        name = primary_of(abused, "faults/broker")
        before = next(broker for broker in abused.info.brokers if broker.name == name)
        pool = [p for p in family(folder) if p.pid in {each.pid for each in before.pool}]
        assert pool
        kill(before.pid)
        wait_for(lambda: not living(pool))

        def successor():
            return [b for b in abused.info.brokers if b.name == name and b.pid != before.pid]

        (after,) = wait_for(successor)
    assert (after.zone, after.grpc) == (before.zone, before.grpc)
    assert pids(abused.processes(), "broker")[name] == after.pid


def test_a_killed_etcd_is_started_again(abused):
    with steady_appends(abused, "faults/etcd"):
        before = abused.processes()
        kill(pids(before, "etcd")["etcd"])
        wait_for(lambda: pids(abused.processes(), "etcd"))
        abused.create("faults/after-etcd")
    assert pids(abused.processes(), "broker") == pids(before, "broker")


def test_fail_over_and_status_need_no_head(abused):
    with steady_appends(abused, "faults/paused") as progress:
        before = abused.processes()
        name = primary_of(abused, "faults/paused")
        with paused(pids(before, "ray")["head"]):
            progress()
            # Ray cannot restart this one, so only the supervisor can have ended its lease.
            kill(pids(before, "broker")[name])
            progress()
            assert list(abused.read("name=faults/paused"))
            warnings = " ".join(abused.status().warnings)
    assert "ray head is paused" in warnings
    assert "Ray's head at 127.0.0.1" in warnings
    assert f"brokers are down: {name}" in warnings


def test_brokers_join_and_drain(abused, folder):
    with steady_appends(abused, "faults/scaling"):
        leaving = primary_of(abused, "faults/scaling")
        joined = abused.add_broker("d")
        pid = pids(abused.processes(), "broker")[leaving]
        abused.drain_broker(leaving)
    status = wait_for(lambda: (found := abused.status()) and not found.warnings and found)
    assert (status.brokers[-1].zone, status.brokers[-1].name) == ("d", joined)
    assert leaving not in [broker.name for broker in status.brokers]
    assert sorted(abused.address.split(",")) == sorted(broker.grpc for broker in status.brokers)
    assert pid not in [process.pid for process in living(family(folder))]
    assert not (folder / "brokers" / leaving).exists()


def test_a_change_that_cannot_work_is_refused(abused):
    before = pids(abused.processes(), "broker")
    with pytest.raises(InvalidError, match="zone"):
        abused.add_broker("../a")
    with pytest.raises(NotFoundError, match=min(before)):
        abused.drain_broker("nobody")
    abused.create("faults/everywhere", replication=len(before))
    with pytest.raises(InvalidError, match="faults/everywhere needs"):
        abused.drain_broker(min(before))
    abused.client.delete("faults/everywhere")
    assert pids(abused.processes(), "broker") == before


def test_a_dead_head_is_replaced_and_this_attached_script_lives_on(abused, folder):
    with steady_appends(abused, "faults/head"):
        assert abused.replicas("faults/head")
        before = abused.processes()
        actors = {*pids(before, "broker").values(), *pids(before, "replica").values()}
        old = [p for p in family(folder) if p.pid in actors]
        kill(pids(before, "ray")["head"])
        wait_for(lambda: not living(old))
        # With no head to wait on, that thread would spin.
        assert not ray._private.worker.global_worker.listener_thread.is_alive()
    wait_for(lambda: not abused.status().warnings)
    assert pids(abused.processes(), "broker").keys() == pids(before, "broker").keys()
    replica = wait_for(lambda: abused.replicas("faults/head"))[0]
    assert ray.get(replica.describe.remote()).pid in pids(abused.processes(), "replica").values()
