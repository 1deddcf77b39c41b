"""Gives a local cluster its id, by which stores know the owner of each journal.

A copy of a folder is another cluster. So the folder remembers where it last ran, and both it and
the store remember its latest start.
"""

import asyncio
import contextlib
import logging
import secrets
import socket
from typing import Final

import msgspec

from ..allocator.etcd import Etcd
from ..broker.catalog import Catalog
from ..protocol.errors import DamagedError, InvalidError, NotFoundError, TidingsError
from ..storage import owners
from ..storage.owners import cluster_key, new_cluster_id
from ..storage.stores import open_store
from .folder import Folder, Layout, Start, decode

log = logging.getLogger(__name__)

START_BYTES_MAX: Final = 1 << 16


def identify(folder: Folder, layout: Layout) -> None:
    """Save the layout of a start, with an id that no other folder goes on using."""
    before = layout.start
    start = Start(
        number=before.number + 1,
        token=secrets.token_hex(8),
        host=socket.gethostname(),
        path=str(folder.path),
        inode=folder.path.stat().st_ino,
    )
    if layout.id and not layout.own_store and _is_copy(layout, start):
        log.warning(
            "%s is a copy of cluster %s, or older than its last start, so it starts as another "
            "cluster. It can read that one's journals, and change them after `tidings journals "
            "take-over`.",
            folder.path,
            layout.id,
        )
        layout.id = ""
    layout.id = layout.id or new_cluster_id()
    layout.start = start
    folder.save(layout)  # First, or a crash would leave the folder behind its own start.
    if not layout.own_store:
        open_store(layout.store).put(cluster_key(layout.id, "start"), msgspec.json.encode(start))


async def end_cluster(etcd: Etcd, layout: Layout) -> None:
    """Leave the journals of a stopped cluster, whose folder is to go, to whichever comes next."""
    try:
        await (catalog := Catalog(etcd)).load()
        journals: dict[str, list[str]] = {}
        unsettled = set()
        for name, item in catalog.placement.items.items():
            ledger, store = catalog.ledger(name)[0], item.value.fragment.stores[0]
            journals.setdefault(store, []).append(name)
            if ledger.open or ledger.closed or (ledger.lost and ledger.number):
                unsettled.add(store)
        journals[layout.store] = []  # It may have files of journals that were deleted.
    except TidingsError as error:
        log.warning("the next cluster will have to take our journals over: %s", error)
        return
    for store in sorted(journals.keys() - unsettled):
        try:
            await asyncio.to_thread(_end_in, store, layout.id, journals[store])
        except TidingsError as error:
            log.warning("the next cluster will have to take our journals over: %s", error)


def _end_in(store: str, cluster: str, journals: list[str]) -> None:
    """A store that we have only read is left as it is."""
    if not journals or any(owners.owner_of(store, name) == cluster for name in journals):
        owners.end_cluster(store, cluster)


def _is_copy(layout: Layout, now: Start) -> bool:
    before = layout.start
    if before.path and before.path != now.path and _id_in(before.path) == layout.id:
        return True
    # Taken from a cluster that may still be running there.
    if (
        not layout.uploaded
        and before.path
        and before.host != now.host
        and before.inode != now.inode
    ):
        return True
    key = cluster_key(layout.id, "start")
    try:
        with open_store(layout.store).get(key) as file:
            latest = decode(file.read(START_BYTES_MAX), Start, f"{key} in {layout.store}")
    except NotFoundError:
        return False
    return latest.number >= before.number and latest.token != before.token


def _id_in(path: str) -> str:
    folder = Folder(path)
    with contextlib.suppress(OSError, DamagedError, InvalidError):
        # A link left in a moved folder's place leads to that folder itself.
        if str(folder.path) == path and (layout := folder.layout()):
            return layout.id
    return ""
