"""One cluster owns a journal's files: claiming them, and taking them over. Every call blocks."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Final, NamedTuple
from urllib.parse import unquote

import msgspec

from ..protocol.errors import InvalidError, NotFoundError, NotOwnerError, StoreError
from ..protocol.fragments import marker_directory
from ..protocol.specs import JournalSpec
from .bucket import list_markers, take_inventory
from .claims import Claims, Deed, Title
from .counts import counted
from .stores import open_store
from .urls import parse_url

CLUSTERS: Final = "_tidings/clusters/"
AT_ONCE_MAX: Final = 16
LOOK_S: Final = 1.0
RECORD_BYTES_MAX: Final = 1 << 16


class Claimant(NamedTuple):
    cluster: str  # Its id.
    where: str = ""  # Its host and folder, which others' errors show.


class _Start(msgspec.Struct):
    stopped: bool = False


def new_cluster_id() -> str:
    return secrets.token_hex(8)


def cluster_key(cluster: str, name: str) -> str:
    return f"{CLUSTERS}{cluster}/{name}"


def claims_of(store: str, journal: str) -> list[Claims]:
    """Markers lie under the journal's own name, and files where `find` and `replace` lead."""
    arguments = parse_url(store).arguments
    find, replace = arguments.get("find"), arguments.get("replace", "")
    key = f"{journal}/{0:016x}"
    stored = key.replace(find, replace, 1).rpartition("/")[0] if find else journal
    return [Claims(store, name) for name in dict.fromkeys([journal, stored]) if name]


def alias_of(store: str, journal: str) -> str:
    """Says whose files those in the journal's folder are, if Tidings has another name for them."""
    levels = journal.split("/")
    for at in range(1, len(levels)):
        outer, inner = "/".join(levels[:at]), "/".join(levels[at:])
        if any(open_store(store).list(f"{outer}/{marker_directory(inner)}")):
            return f"journal {inner}, whose store is the folder {outer}/ in it"
        if "=" in levels[at] and list_markers([store], outer):
            return f"journal {outer}, to which {levels[at]} is a partition"
    for claims, owner in _enclosing(store, journal):
        whose = f" of cluster {owner}" if owner else ""
        return f"journal {claims.name}{whose}, whose store is {claims.store.partition('?')[0]}"
    return ""


def _enclosing(store: str, journal: str) -> Iterator[tuple[Claims, str]]:
    """Tidings' records of the same folder in stores that contain this one, with any owner."""
    place, mark, query = store.partition("?")
    place = place.removesuffix("/")
    for _ in range(parse_url(store).path.count("/") - 1):
        place, _, level = place.rpartition("/")
        journal = f"{unquote(level)}/{journal}"
        claims = Claims(f"{place}/{mark}{query}", journal)
        try:
            owner = claims.read().owner
            is_known = owner or list_markers([claims.store], journal)
        except (InvalidError, StoreError):
            return  # It is no store, or our credentials do not reach so far.
        if is_known:
            yield claims, owner


def owner_of(store: str, journal: str) -> str:
    """The cluster's id, or "" if none is on record."""
    return Claims(store, journal).read().owner


def refuse_owned(stores: Sequence[str], journal: str) -> None:
    """For those that are no cluster, and would change the journal's files."""
    for claims in (each for store in stores for each in claims_of(store, journal)):
        for record, owner in ((claims, claims.read().owner), *_enclosing(*claims)):
            if owner and not has_ended(record.store, owner):
                raise NotOwnerError(
                    f"the files of {journal} belong to the Tidings cluster {owner}. If it has gone "
                    f"for good, delete {record.folder} from {record.store.partition('?')[0]}."
                )


def end_cluster(store: str, cluster: str) -> None:
    """Say that the cluster has stored all that it acknowledged, and will never run again."""
    open_store(store).put(cluster_key(cluster, "ended"), b"")


def has_ended(store: str, cluster: str) -> bool:
    return _read(store, cluster_key(cluster, "ended")) is not None


def last_asked(store: str, cluster: str) -> bytes | None:
    """Differs after each request for a journal of the cluster, which so need not list them all."""
    return _read(store, cluster_key(cluster, "asked"))


def try_take_over(stores: Sequence[str], journal: str, who: Claimant, *, force: bool) -> bool:
    """Ask the owners to leave, and succeed them if they have. With `force`, even if not."""
    asked = []
    for claims in (each for store in stores for each in claims_of(store, journal)):
        title = claims.read()
        if title.owner == who.cluster and not (title.left or title.bids):
            continue
        if not title.bids or title.rival(who.cluster):
            title = claims.ask(title, who.cluster)
            if title.owner not in ("", who.cluster):
                key = cluster_key(title.owner, "asked")
                open_store(claims.store).put(key, secrets.token_hex(8).encode())
        asked.append((claims, title))
    waiting = [t for c, t in asked if t.owner not in ("", who.cluster) and not _has_left(c, t)]
    if waiting and not force:
        return False
    # With no owner on record, a cluster of an earlier release may hold later bytes.
    is_whole = not waiting and any(title.owner for _, title in asked)
    is_whole &= all(title.left or title.owner != who.cluster for _, title in asked)
    resume = take_inventory(stores, journal).end if is_whole else None
    for claims, title in asked:
        claims.settle(title, who.cluster, Deed(who.where, resume))
    return True


def take_over(specs: Iterable[JournalSpec], who: Claimant, wait_s: float = 0) -> None:
    """Own those journals in all their stores. A running owner gets `wait_s` to store its last."""
    waiting, deadline = list(specs), time.monotonic() + wait_s

    def remaining(force: bool) -> list[JournalSpec]:
        taken = threads.map(
            lambda spec: try_take_over(spec.fragment.stores, spec.name, who, force=force), waiting
        )
        return [spec for spec, is_ours in zip(waiting, taken, strict=True) if not is_ours]

    with ThreadPoolExecutor(AT_ONCE_MAX, "tidings-take-over") as threads:
        while waiting := remaining(force=time.monotonic() >= deadline):
            time.sleep(LOOK_S)


def _has_left(claims: Claims, title: Title) -> bool:
    """One that starts again says so before it reads any claim, and our bid is there by then."""
    if title.left or has_ended(claims.store, title.owner):
        return True
    start = _read(claims.store, cluster_key(title.owner, "start"))
    try:
        return start is not None and msgspec.json.decode(start, type=_Start).stopped
    except msgspec.DecodeError:
        return False


def _read(store: str, key: str) -> bytes | None:
    try:
        with counted(store, "get"), open_store(store).get(key) as file:
            return file.read(RECORD_BYTES_MAX)
    except NotFoundError:
        return None
