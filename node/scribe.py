"""Keeps the store's charter and backup true. The first live node by name does it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from typing import Final

import msgspec

from ..allocator.keyspace import Put
from ..broker.catalog import JOURNALS
from ..cluster.roster import CLUSTER_KEY, Founding
from ..protocol.errors import ConflictError, TidingsError, UnavailableError
from . import charter
from .context import Context
from .presence import Presence

log = logging.getLogger(__name__)

LOOK_S: Final = 5.0
BACKUP_S: Final = 60.0


class Scribe:
    def __init__(self, context: Context, presence: Presence) -> None:
        self._context, self._presence = context, presence
        self._store, self._etcd = context.plan.store, context.etcd
        self._voters: tuple[str, ...] = ()  # As we last wrote them.
        self._keys: dict[str, bytes] | None = None
        self._backed_up = -BACKUP_S
        self._writing = asyncio.Lock()

    async def found(self) -> None:
        """Begin on an etcd that has no cluster, from the store's backup if there is one."""
        if backup := await charter.read_backup(self._store):
            log.info(
                "restoring %d keys of etcd, from %s", len(backup.keys), time.ctime(backup.time)
            )
            await charter.restore(self._etcd, backup)
        before = await charter.read_charter(self._store)
        cluster = before.cluster_id if before else ""
        founding = Founding(secrets.token_hex(8), self._store, backup is not None, cluster)
        await self._put(founding)
        await charter.write_charter(self._store, self._charter(founding, ()))
        self._context.stand(founding=founding.id)

    async def run(self, voters: Callable[[], tuple[str, ...]]) -> None:
        while True:
            await asyncio.sleep(LOOK_S)
            try:
                async with self._writing:
                    await self._look(voters())
            except TidingsError as error:
                log.warning("cannot keep the store's record of the cluster: %s", error)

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

    async def admit_broker(self) -> str:
        """Returns the cluster's id. A backup must cease to be final before any broker runs."""
        async with self._writing:
            if (founding := await self._founding()).sealed:
                await self._back_up(founding)
                await self._put(msgspec.structs.replace(founding, sealed=False))
            return founding.cluster_id

    async def _look(self, voters: tuple[str, ...]) -> None:
        if min(self._presence.roster.nodes, default="") != self._context.plan.name:
            self._voters, self._keys = (), None
            return
        if voters == self._voters and time.monotonic() - self._backed_up < BACKUP_S:
            return
        founding, stored = await self._founding(), await charter.read_charter(self._store)
        if stored and stored.founding != founding.id:
            raise ConflictError("the cluster has moved to another etcd")
        if (wanted := self._charter(founding, voters)) != stored:
            await charter.write_charter(self._store, wanted)
        if not founding.sealed:
            backup = await charter.take_backup(self._etcd, founding.id)
            if backup.keys != self._keys or not stored:
                await charter.write_backup(self._store, backup)
            self._keys = backup.keys
        self._voters, self._backed_up = voters, time.monotonic()

    async def _founding(self) -> Founding:
        """Raises unless etcd is the one that this node has joined."""
        context, founding = self._context, (await self._presence.synced()).founding
        if context.plan.etcd and founding and founding.id != context.standing.founding:
            stored = await charter.read_charter(self._store)  # It may have been restored.
            context.stand(founding=stored.founding if stored else context.standing.founding)
        if founding is None or founding.id != context.standing.founding:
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

    def _charter(self, founding: Founding, voters: tuple[str, ...]) -> charter.Charter:
        context = self._context
        return charter.Charter(
            founding=founding.id,
            secret=context.secret.fingerprint,
            etcd=voters or context.etcd_endpoints(),
            own_etcd=not context.plan.etcd,
            cluster=founding.cluster,
        )
