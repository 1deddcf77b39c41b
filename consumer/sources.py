"""Keeping one shard, and its recovery log, for each journal that an application's selector matches.

A shard whose journal stops matching keeps its log, and goes on from there if it matches again.
"""

import hashlib
from typing import Final

from ..allocator.etcd import Check, Delete, Etcd, Put
from ..client.core import AsyncClient
from ..protocol.errors import ConflictError
from ..protocol.labels import label_value, make_labels
from ..protocol.names import PATH_BYTES_MAX
from ..protocol.routes import Change
from ..protocol.specs import RECOVERY_LOG, Codec, FragmentSpec, JournalSpec
from .specs import LOG_LABEL, AppSpec, ShardSpec, decode_app
from .versioned import encode_versioned

LOG_FRAGMENT_BYTES: Final = 16 << 20
CHANGES_PER_TXN_MAX: Final = 64


async def find_sources(client: AsyncClient, selector: str) -> list[JournalSpec]:
    """In order of name. A recovery log is never a source, however wide the selector."""
    specs = (journal.spec for journal in await client.list(selector))
    return [spec for spec in specs if not label_value(spec.labels, LOG_LABEL)]


def shard_spec(app: AppSpec, source: str) -> ShardSpec:
    log = f"recovery/{app.id}/{source}"
    # A store reads a level with `=` as a journal's date folder, so such names must not nest.
    if len(log.encode()) > PATH_BYTES_MAX or "=" in log:
        log = f"recovery/{app.id}/{hashlib.sha256(source.encode()).hexdigest()[:32]}"
    hints = app.hints_prefix + source
    return ShardSpec(
        f"{app.name}/{source}", (source,), log, hints, app.hot_standbys, app.code, app.options
    )


def log_spec(app: AppSpec, source: JournalSpec) -> JournalSpec:
    """State is as durable as its input, and kept in the same places."""
    return JournalSpec(
        name=shard_spec(app, source.name).log,
        replication=source.replication,
        labels=make_labels({"content-type": RECOVERY_LOG, LOG_LABEL: app.id}),
        fragment=FragmentSpec(length=LOG_FRAGMENT_BYTES, compression_codec=Codec.LZ4),
        fsync=source.fsync,
        placement=source.placement,
    )


async def match_shards(etcd: Etcd, client: AsyncClient, app_key: str) -> None:
    """Make the shards agree with the stored spec and the journals. Anyone may, at any time."""
    stored = await etcd.get(app_key)
    if stored is None:
        return
    app = decode_app(stored.value)
    items = app.prefix + "items/"
    # Shards are read before journals, so that one made for a newer journal is never deleted.
    present = {found.key: found.value for found in (await etcd.range(items))[0]}
    sources = await find_sources(client, app.sources)

    changes: list[Put | Delete] = []
    logs: list[JournalSpec] = []
    for source in sources:
        spec = shard_spec(app, source.name)
        value, before = encode_versioned(spec), present.pop(items + spec.id, None)
        if before is None:
            logs.append(log_spec(app, source))
        if before != value:
            changes.append(Put(items + spec.id, value))
    changes.extend(map(Delete, present))

    if logs:
        await _create_logs(client, app, logs)
    unchanged = [Check(app_key, mod_revision=stored.mod_revision)]
    for at in range(0, len(changes), CHANGES_PER_TXN_MAX):
        if not (await etcd.txn(unchanged, changes[at : at + CHANGES_PER_TXN_MAX])).succeeded:
            return  # Whoever changed the spec calls this again.


async def _create_logs(client: AsyncClient, app: AppSpec, logs: list[JournalSpec]) -> None:
    """Leaves alone a log that exists, since an operator may have tuned it."""
    for attempts_left in (2, 1, 0):
        existing = {journal.name for journal in await client.list(f"{LOG_LABEL}={app.id}")}
        new = [Change(0, upsert=log) for log in logs if log.name not in existing]
        try:
            for at in range(0, len(new), CHANGES_PER_TXN_MAX):
                await client.directory.apply(new[at : at + CHANGES_PER_TXN_MAX])
            return
        except ConflictError:
            if not attempts_left:
                raise
