"""What the store remembers of a cluster: where its etcd is, and a backup of that.

So a node needs only the store's URL to join, and a new head finds the nodes that outlived the old.
"""

import asyncio
import gzip
import time
import zlib
from typing import Final, TypeVar

import msgspec

from ..allocator.etcd import Etcd
from ..allocator.keyspace import TXN_BYTES_MAX, TXN_OPS_MAX, Delete, Put
from ..broker.catalog import LEDGERS
from ..cluster.folder import FORMAT_VERSION, decode
from ..cluster.roster import ROSTER
from ..protocol.errors import DamagedError, NotFoundError
from ..runtime.settings import ETCD_ROOT
from ..storage.stores import open_store

CHARTER_KEY: Final = "_tidings/cluster/charter.json"
BACKUP_KEY: Final = "_tidings/cluster/etcd.json.gz"

T = TypeVar("T", bound=msgspec.Struct)


class Charter(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    founding: str  # New whenever the cluster begins on an empty etcd.
    secret: str  # Its fingerprint.
    etcd: tuple[str, ...]
    own_etcd: bool  # The nodes run it.
    cluster: str = ""  # The cluster's id, if an earlier founding gave it one.

    @property
    def cluster_id(self) -> str:
        return self.cluster or self.founding


class Backup(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    founding: str
    time: int  # Unix seconds.
    final: bool  # No broker has run since.
    keys: dict[str, bytes]


async def read_charter(store: str) -> Charter | None:
    return await asyncio.to_thread(_read, store, CHARTER_KEY, Charter)


async def write_charter(store: str, charter: Charter) -> None:
    content = msgspec.json.format(msgspec.json.encode(charter)) + b"\n"
    await asyncio.to_thread(lambda: open_store(store).put(CHARTER_KEY, content))


async def read_backup(store: str) -> Backup | None:
    return await asyncio.to_thread(_read, store, BACKUP_KEY, Backup)


async def take_backup(etcd: Etcd, founding: str, *, final: bool = False) -> Backup:
    """Keys under a lease belong to running processes, and the roster to this etcd alone."""
    entries, _ = await etcd.range(ETCD_ROOT)
    keys = {e.key: e.value for e in entries if not e.lease and not e.key.startswith(ROSTER)}
    if not final:
        # An old record of a journal's end could hand out offsets twice. A missing one is noticed.
        keys = {key: value for key, value in keys.items() if not key.startswith(LEDGERS)}
    return Backup(founding=founding, time=int(time.time()), final=final, keys=keys)


async def write_backup(store: str, backup: Backup) -> None:
    def write() -> None:
        open_store(store).put(BACKUP_KEY, gzip.compress(msgspec.json.encode(backup), 1))

    await asyncio.to_thread(write)


async def restore(etcd: Etcd, backup: Backup) -> None:
    """Replace all that Tidings has in etcd. After an interruption it can be run again."""
    batch: list[Put | Delete] = []
    size = 0
    await etcd.txn([], [Delete(ETCD_ROOT, prefix=True)])
    for key, value in backup.keys.items():
        if len(batch) == TXN_OPS_MAX or size + len(key) + len(value) > TXN_BYTES_MAX:
            await etcd.txn([], batch)
            batch, size = [], 0
        batch.append(Put(key, value))
        size += len(key) + len(value)
    await etcd.txn([], batch)


def _read(store: str, key: str, kind: type[T]) -> T | None:
    try:
        with open_store(store).get(key) as file:
            content = file.read()
    except NotFoundError:
        return None
    try:
        plain = gzip.decompress(content) if key.endswith(".gz") else content
    except (OSError, EOFError, zlib.error) as error:
        raise DamagedError(
            f"{key} in {store} is damaged ({error}). Put back an earlier version of it."
        ) from None
    return decode(plain, kind, f"{key} in {store}")
