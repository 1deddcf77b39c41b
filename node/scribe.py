"""Keeps the store's charter and backup true. The first live node by name does it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from typing import Final

import msgspec

from ..allocator.keyspace import Delete, Put
from ..broker.catalog import JOURNALS
from ..cluster.roster import CLUSTER_KEY, KNOWN, Founding
from ..protocol.errors import ConflictError, TidingsError, UnavailableError
from . import charter
from .absences import Absences
from .context import Context
from .presence import Presence

log = logging.getLogger(__name__)

LOOK_S: Final = 5.0
BACKUP_S: Final = 60.0
MISSED_S: Final = 3600.0  # For this long, `tidings status` names a node that is down.


class Scribe:
    def __init__(self, context: Context, presence: Presence) -> None:
        self._context, self._presence = context, presence
        self._store, self._etcd = context.plan.store, context.etcd
        self._charter: charter.Charter | None = None  # As we last wrote them.
        self._keys: dict[str, bytes] | None = None
        self._backed_up = -BACKUP_S
        self._writing = asyncio.Lock()
        self._missed = Absences(MISSED_S)

    async def found(self) -> None:
        """Begin on an etcd that has no cluster, from the store's backup if there is one."""
        if backup := await charter.read_backup(self._store):
            log.info(
                "restoring %d keys of etcd, from %s", len(backup.keys), time.ctime(backup.time)
            )
            await charter.restore(self._etcd, backup)
        founding = Founding(secrets.token_hex(8), self._store, sealed=backup is not None)
        await self._put(founding)
        await self._write_charter(founding.id, self._context.etcd_endpoints())
        self._context.stand(founding=founding.id)

    async def run(self, voters: Callable[[], tuple[str, ...]]) -> None:
        while True:
            await asyncio.sleep(LOOK_S)
            try:
                async with self._writing:
                    await self._look(voters())
            except TidingsError as error:
                log.warning("cannot keep the store's record of the cluster: %s", error)
                self._missed.forget()

    async def seal(self) -> None:
        """Once every broker has stopped, leave a backup from which the cluster can go on whole."""
        async with self._writing:
            founding = await self._founding()
            revision = await self._put(msgspec.structs.replace(founding, sealed=True))
            await self._back_up(founding, final=True)
            stored = await self._etcd.get(CLUSTER_KEY)
            running, _ = await self._etcd.range(JOURNALS + "members/")
            if running or not stored or stored.mod_revision != revision:
                await self._back_up(founding)
                raise ConflictError("a broker is running: shut the cluster down again")

    async def admit_broker(self) -> None:
        """A backup must cease to call itself final before any broker runs."""
        async with self._writing:
            if (founding := await self._founding()).sealed:
                await self._back_up(founding)
                await self._put(msgspec.structs.replace(founding, sealed=False))

    async def _look(self, voters: tuple[str, ...]) -> None:
        roster = self._presence.roster
        overdue = self._missed.overdue(roster.down)
        if min(roster.nodes, default="") != self._context.plan.name:
            self._charter = self._keys = None
            return
        founding = await self._founding()
        if voters:
            await self._write_charter(founding.id, voters)
        if not founding.sealed and time.monotonic() - self._backed_up >= BACKUP_S:
            backup = await charter.take_backup(self._etcd, founding.id)
            if backup.keys != self._keys:
                await charter.write_backup(self._store, backup)
            self._keys, self._backed_up = backup.keys, time.monotonic()
        for name in overdue:
            await self._etcd.txn([], [Delete(KNOWN + name)])

    async def _founding(self) -> Founding:
        """Of the etcd that the store's charter names. No other gets brokers, or a backup."""
        founding = (await self._presence.synced()).founding
        if founding and founding.id != self._context.standing.founding:
            stored = await charter.read_charter(self._store)
            self._context.stand(founding=stored.founding if stored else "")
        if founding is None or founding.id != self._context.standing.founding:
            raise UnavailableError(
                "etcd does not hold this cluster. If its data is lost for good, start the head "
                "with --restore-etcd."
            )
        return founding

    async def _back_up(self, founding: Founding, *, final: bool = False) -> None:
        backup = await charter.take_backup(self._etcd, founding.id, final=final)
        await charter.write_backup(self._store, backup)

    async def _put(self, founding: Founding) -> int:
        put = Put(CLUSTER_KEY, msgspec.json.encode(founding))
        return (await self._etcd.txn([], [put])).revision

    async def _write_charter(self, founding: str, etcd: tuple[str, ...]) -> None:
        secret, own_etcd = self._context.secret.fingerprint, not self._context.plan.etcd
        wanted = charter.Charter(founding=founding, secret=secret, etcd=etcd, own_etcd=own_etcd)
        if wanted != self._charter:
            await charter.write_charter(self._store, wanted)
            self._charter = wanted
