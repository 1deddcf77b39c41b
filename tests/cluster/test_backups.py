"""A folder's etcd and its backup, with no Ray: what is kept, and how it is lost and regained."""

import asyncio
import contextlib
import gzip
import json
import shutil
from pathlib import Path

import pytest

from tests.ports import free_port
from tidings.allocator.backed_up import backed_up, read_progress
from tidings.allocator.etcd import Delete, Etcd, Put
from tidings.broker.catalog import LEDGERS
from tidings.broker.ledger import RESET_DISTANCE, Ledger, decode_ledger, encode_ledger
from tidings.cluster import processes, restoring
from tidings.cluster.backup_choice import choose_backup, plan_restore
from tidings.cluster.backup_keys import SPECS, moved_url, specs_in
from tidings.cluster.folder import FROM_COPIES, HOST, NODE_KEY, Folder
from tidings.cluster.layout import Request, plan_layout
from tidings.cluster.local_etcd import LocalEtcd, backup_writer, seal
from tidings.cluster.programs import program
from tidings.protocol import errors
from tidings.protocol.fragments import Marker
from tidings.protocol.specs import FragmentSpec, JournalSpec, encode_spec
from tidings.runtime import certificates
from tidings.runtime.settings import ETCD_ROOT
from tidings.storage import backups
from tidings.storage.backups import Backup, read_backup, write_backup
from tidings.storage.bucket import list_markers, write_marker
from tidings.storage.claims import Claims
from tidings.storage.file_store import FileStore
from tidings.storage.owners import Claimant, owner_of, take_over
from tidings.storage.spec_copies import write_copy
from tidings.storage.stores import open_store

KEY = ETCD_ROOT + "anything"


@pytest.fixture
def store(tmp_path):
    return (tmp_path / "store").as_uri() + "/"


class Site:
    """A folder, and what its supervisor does with etcd."""

    def __init__(self, path, store, restore=False):
        self.folder = folder = Folder(path)
        self.layout = layout = plan_layout(folder, None, Request(store))
        if restore:
            layout.fill_from = plan_restore(folder, layout, restore)
        layout.id, layout.etcd_port, layout.etcd_peer_port = path.name, free_port(), free_port()
        for each in (folder.logs, folder.brokers):
            each.mkdir(parents=True)
        certificates.issue(folder.etcd_certificates, [HOST])

    @contextlib.asynccontextmanager
    async def running(self, follow=True):
        async with Etcd([self.layout.etcd], self.folder.etcd_tls) as self.etcd:
            self.local = LocalEtcd(program("etcd"), self.folder, self.layout, self.etcd)
            following = None
            try:
                await self.local.open()
                following = follow and asyncio.create_task(self.local.backups.follow())
                yield self
            finally:
                if following:
                    following.cancel()
                await processes.kill(self.local.server.process)

    async def change(self, *ops):
        await backed_up(self.etcd, (await self.etcd.txn([], ops)).revision)

    async def value(self, key=KEY):
        return (entry := await self.etcd.get(key)) and entry.value

    @property
    def backup(self):
        return read_backup(self.layout.store, self.layout.id)


def journal(store, name, owner=""):
    """The spec of one that has been written to."""
    spec = JournalSpec(name, fragment=FragmentSpec(stores=(store,)))
    write_marker(store, name, Marker("start", 0, 0))
    if owner:
        take_over([spec], Claimant(owner))
    return spec


async def test_the_store_has_a_change_once_it_returns_and_is_asked_for_nothing_else(
    tmp_path, store, monkeypatch
):
    async with Site(tmp_path / "a", store).running() as site:
        many = [Put(f"{KEY}/{number}", b"x" * 100) for number in range(100)]
        await site.change(*many)
        calls, put, broken = [], FileStore.put, False

        def spy(self, key, content):
            if broken:
                raise errors.StoreError("the disk is full")
            calls.append(Path(key).name)
            put(self, key, content)

        monkeypatch.setattr(FileStore, "put", spy)
        leased = Put(KEY + "-leased", b"", await site.etcd.grant(60))
        await site.etcd.txn([], [leased, Put(LEDGERS + "j", b"end"), Put(NODE_KEY, b"")])
        await site.change(Put(KEY, b"1"), Delete(many[0].key))
        assert calls == [backups.CHANGES]
        kept = {each.key: each.value for each in many[1:]} | {KEY: b"1"}
        assert (site.backup.keys, site.backup.final) == (kept, False)

        broken = True
        await site.change(Put(KEY, b"2"))
        assert "the disk is full" in (await read_progress(site.etcd)).trouble
        broken = False
        while (await read_progress(site.etcd)).trouble:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        assert site.backup.keys[KEY] == b"2"

        # A caller that gives up on the backup leaves a warning, which a live writer clears.
        monkeypatch.setattr("tidings.allocator.backed_up.WAIT_S", 0.05)
        await backed_up(site.etcd, 1 << 40)
        while (await read_progress(site.etcd)).trouble:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        assert calls[-1] == backups.WHOLE

        assert await seal(site.local.backups) == []
        assert site.backup.keys == kept | {KEY: b"2", LEDGERS + "j": b"end"}
        assert site.backup.final


def late_whole(store, cluster):
    write_backup(store, Backup(cluster=cluster, stamp="a former writer's"))


def late_changes(store, cluster):
    changes = backups.Changes(stamp="a former writer's", time=0, serial=0, keys={})
    backups.write_changes(store, cluster, changes)


def wiped(store, cluster):
    open_store(store).delete(backups.folder_of(cluster) + backups.WHOLE)


def damaged(store, cluster):
    open_store(store).put(backups.folder_of(cluster) + backups.WHOLE, b"garbage")


@pytest.mark.parametrize("displace", [late_whole, late_changes, wiped, damaged])
async def test_a_displaced_backup_is_made_good_by_the_next_change(tmp_path, store, displace):
    async with Site(tmp_path / "a", store).running() as site:
        await site.change(Put(KEY, b"0"))
        await site.change(Put(KEY, b"1"))
        displace(store, "a")
        await site.change(Put(KEY + "-next", b"2"))
        assert site.backup.keys == {KEY: b"1", KEY + "-next": b"2"}


@pytest.mark.parametrize("displace", [late_whole, late_changes, wiped, damaged])
async def test_an_audit_rewrites_a_displaced_backup_and_no_other(tmp_path, store, displace):
    async def audit(site):
        async with site.local.backups.writing:
            return await site.local.backups.audit()

    async with Site(tmp_path / "a", store).running() as site:
        await site.change(Put(KEY, b"0"))
        await site.change(Put(KEY, b"1"))
        assert await audit(site)
        displace(store, "a")
        noted = await read_progress(site.etcd)
        assert not await audit(site)
        while await read_progress(site.etcd) == noted:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        assert site.backup.keys == {KEY: b"1"}


async def test_the_writer_clears_the_trouble_that_a_former_one_reports(tmp_path, store):
    async with Site(tmp_path / "a", store).running() as site:
        await site.change(Put(KEY, b"1"))
        noted, refused = await read_progress(site.etcd), asyncio.Event()

        async def refuse_once():
            if refused.is_set():
                return False
            refused.set()
            raise errors.StoreError("it is cut off from the store")

        former = backup_writer(site.etcd, site.folder, site.layout)
        following = asyncio.create_task(former.follow(refuse_once))
        async with asyncio.timeout(30):
            while (now := await read_progress(site.etcd)).serial == noted.serial:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        following.cancel()
        assert (now.trouble, now.writer) == ("", noted.writer)


async def test_a_change_waits_for_its_backup_through_a_broken_watch(tmp_path, store, monkeypatch):
    async with Site(tmp_path / "a", store).running(follow=False) as site:

        async def broken(*_):
            monkeypatch.undo()
            raise errors.UnavailableError("etcd is electing a leader")
            yield

        monkeypatch.setattr(site.etcd, "watch", broken)
        changing = asyncio.create_task(site.change(Put(KEY, b"1")))
        assert not (await asyncio.wait([changing], timeout=0.3))[0]
        await site.local.backups.write_whole()
        await changing
        assert site.backup.keys == {KEY: b"1"}


async def test_a_lost_etcd_restores_itself_and_never_overwrites_its_backup(tmp_path, store):
    site, halts = Site(tmp_path / "a", store), []
    data = site.folder.etcd

    async def halt():
        halts.append(site.backup.keys)

    async with site.running(follow=False):
        await site.etcd.txn([], [Put(KEY, b"1"), Put(LEDGERS + "j", b"end")])
        await seal(site.local.backups)
    shutil.copytree(data, tmp_path / "old")
    shutil.rmtree(data)
    async with site.running():
        assert (await site.value(), await site.value(LEDGERS + "j")) == (b"1", b"end")
        assert (site.backup.final, site.backup.keys) == (False, {KEY: b"1"})
        await site.change(Put(KEY, b"2"))
        await site.etcd.txn([], [Delete("", prefix=True)])
        await site.local.ended()
        with pytest.raises(errors.UnavailableError, match="left as it is"):
            await site.local.backups.write_whole()
        await site.local.reopen(halt)
        assert halts == [{KEY: b"2"}]
        assert (await site.value(), await site.value(LEDGERS + "j")) == (b"2", None)

    (data / "member/snap/db").write_bytes(b"garbage" * 10_000)
    async with site.running():
        assert await site.value() == b"2"
        assert "could not start" in site.local.notes[0]
    assert (max(site.folder.path.glob("etcd.before-*")) / "member/snap/db").stat().st_size == 70_000

    shutil.rmtree(data)
    (tmp_path / "old").rename(data)
    async with site.running():
        assert await site.value() == b"2"
        assert "older than the backup" in site.local.notes[0]


async def test_an_etcd_that_fails_for_another_cause_keeps_its_data(tmp_path, store):
    async with Site(tmp_path / "a", store).running() as site:
        await site.change(Put(KEY, b"1"))
    async with await asyncio.start_server(lambda _, to: to.close(), HOST, site.layout.etcd_port):
        with pytest.raises(errors.UnavailableError, match="already in use"):
            await site.running().__aenter__()
    assert site.folder.has_etcd_data()
    assert not list(site.folder.path.glob("etcd.before-*"))


async def test_with_no_backup_a_lost_etcd_is_refused_and_its_journals_can_be_had(tmp_path, store):
    site = Site(tmp_path / "a", store)
    site.layout.fill_from = ""  # As in a folder from before there were backups.
    (site.folder.brokers / "broker-1").mkdir()
    for name, owner in (("ours", ""), ("theirs", "b")):
        write_copy(journal(store, name, owner))
    with pytest.raises(errors.NotFoundError, match=r"no backup.*`tidings up --restore`"):
        await site.running().__aenter__()
    site.layout.fill_from = plan_restore(site.folder, site.layout, True)
    async with site.running():
        assert [spec.name for spec in specs_in(site.backup.keys)] == ["ours"]
        assert decode_ledger("", await site.value(LEDGERS + "ours")).head == 0
        assert "Submit the applications again" in site.local.notes[0]
    assert (owner_of(store, "ours"), owner_of(store, "theirs")) == ("a", "b")
    with pytest.raises(errors.ConflictError, match="holds a cluster already"):
        plan_restore(site.folder, site.layout, True)


@pytest.mark.parametrize("step", ["_find_ends", "retire"])
async def test_an_interrupted_restore_goes_on_there_or_elsewhere_with_no_gap(
    tmp_path, store, monkeypatch, step
):
    ledger = encode_ledger(Ledger(number=1))
    keys = {SPECS + name: encode_spec(journal(store, name, name)) for name in ("old", "other")}
    keys[LEDGERS + "old"] = ledger
    write_backup(store, Backup(cluster="old", owner="old", store=store, final=True, keys=keys))
    site = Site(tmp_path / "a", store, restore=True)
    with monkeypatch.context() as patch:
        patch.setattr(restoring, step, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await site.running().__aenter__()
    if step == "_find_ends":
        site = Site(tmp_path / "b", store, restore=True)
    async with site.running():
        assert (await site.value(LEDGERS + "old"), site.local.notes) == (ledger, [])
    assert (owner_of(store, "old"), owner_of(store, "other")) == (site.layout.id, "other")
    assert (read_backup(store, "old").final, site.backup.final) == (False, False)
    assert not site.folder.layout().fill_from
    assert choose_backup(store, "") == site.layout.id


def test_a_final_backup_that_the_store_contradicts_hands_out_no_offset_twice(store):
    keys = {SPECS + "j": encode_spec(journal(store, "j", "old"))}
    keys[LEDGERS + "j"] = encode_ledger(Ledger(number=1))
    write_marker(store, "j", Marker("pruned", 0, 7))
    write_backup(store, Backup(cluster="old", owner="old", final=True, keys=keys))
    restored = restoring.succeed(store, "old", Claimant("new"))
    assert decode_ledger("j", restored.keys[LEDGERS + "j"]).head == 7 + RESET_DISTANCE
    assert Marker("gap", 7, 7 + RESET_DISTANCE) in list_markers([store], "j")
    assert "after a gap: j." in restored.notes[0]


def test_a_store_with_no_backup_gives_a_new_cluster_its_journals(store):
    for name, owner in (("released", ""), ("lost", "a"), ("deleted", "b")):
        write_copy(journal(store, name, owner))
    write_backup(store, Backup(cluster="b", owner="b"))
    restored = restoring.succeed(store, choose_backup(store, ""), Claimant("new"))
    assert [spec.name for spec in specs_in(restored.keys)] == ["lost", "released"]
    assert [owner_of(store, name) for name in ("released", "lost", "deleted")] == [
        "new",
        "new",
        "b",
    ]
    assert "after a gap: lost, released." in restored.notes[1]


def test_a_cluster_that_starts_while_it_is_restored_elsewhere_shares_no_offset(store, monkeypatch):
    keys = {SPECS + "j": encode_spec(journal(store, "j", "old"))}
    ends = {LEDGERS + "j": encode_ledger(Ledger(number=1))}
    write_backup(store, Backup(cluster="old", owner="old", final=True, keys=keys | ends))

    def start_old_first(*arguments):
        write_backup(store, Backup(cluster="old", owner="old", keys=keys, stamp="later"))
        take_over(*arguments)

    monkeypatch.setattr(restoring, "take_over", start_old_first)
    restored = restoring.succeed(store, "old", Claimant("new"))
    assert decode_ledger("j", restored.keys[LEDGERS + "j"]).head == RESET_DISTANCE


def test_a_running_cluster_that_hands_a_journal_over_leaves_no_gap(store, monkeypatch):
    keys = {SPECS + name: encode_spec(journal(store, name, "old")) for name in ("left", "silent")}
    write_backup(store, Backup(cluster="old", owner="old", keys=keys))
    (claims := Claims(store, "left")).leave(claims.read())
    monkeypatch.setattr(restoring, "HANDOVER_S", 0)
    restored = restoring.succeed(store, "old", Claimant("new"))
    assert restored.keys.keys() - keys.keys() == {LEDGERS + "silent"}
    assert "after a gap: silent." in restored.notes[0]


def test_a_restore_takes_the_one_backup_or_says_what_there_is(store):
    with pytest.raises(errors.NotFoundError, match="nothing to restore"):
        choose_backup(store, "")
    write_copy(journal(store, "j"))
    write_backup(store, Backup(cluster="empty", owner="empty"))
    assert choose_backup(store, "") == FROM_COPIES
    write_backup(store, Backup(cluster="a", owner="a", folder="/a", host="h", keys={KEY: b""}))
    assert choose_backup(store, "") == "a"

    path = Path(store.removeprefix("file://"), "_tidings/cluster/etcd.json.gz")
    path.parent.mkdir()
    first_format = {"version": 1, "founding": "n", "time": 9, "final": True, "keys": {KEY: "MQ=="}}
    path.write_bytes(gzip.compress(json.dumps(first_format).encode()))
    assert read_backup(store, "nodes") == Backup(
        version=1, owner="n", time=9, final=True, keys={KEY: b"1"}
    )
    with pytest.raises(errors.ConflictError, match=r"(?s)--restore-from ID.*nodes .*a  /a on h"):
        choose_backup(store, "")
    assert choose_backup(store, "a") == "a"
    with pytest.raises(errors.NotFoundError, match=r"(?s)no backup of a cluster 'b'.*/a on h"):
        choose_backup(store, "b")
    with pytest.raises(errors.InvalidError, match="not a cluster's id"):
        choose_backup(store, "../cluster")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(errors.DamagedError, match="earlier version"):
        choose_backup(store, "")
    assert choose_backup(store, "a") == "a"
    path.write_bytes(gzip.compress(b'{"version": 3}'))
    with pytest.raises(errors.InvalidError, match="format version 3"):
        choose_backup(store, "nodes")


@pytest.mark.parametrize(
    ("url", "moved"),
    [
        ("s3://old/a/?region=r", "gs://new/?credentials=none"),
        ("s3://old/a/b/", "gs://new/b/?credentials=none"),
        ("s3://old/a/?region=r&find=x&replace=y", "gs://new/?credentials=none&find=x&replace=y"),
        ("s3://old/ab/", "s3://old/ab/"),
        ("s3://old/a/?endpoint=https://other", "s3://old/a/?endpoint=https://other"),
    ],
)
def test_only_what_lay_in_a_copied_store_moves_with_it(url, moved):
    assert moved_url(url, "s3://old/a/?region=r", "gs://new/?credentials=none") == moved
