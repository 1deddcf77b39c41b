"""`journals fragments`, `flush`, `reset-head` and `suspend`."""

import json
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

from ..client.core import AsyncClient
from ..protocol.durations import parse_duration
from ..protocol.errors import InvalidError
from ..protocol.fragments import Fragment
from ..protocol.proto import convert
from ..protocol.proto import journal_pb2 as pb
from ..protocol.specs import within
from .journals_common import for_each
from .output import table, tell


class Wanted(NamedTuple):
    from_s: int
    to_s: int
    sign_s: int

    @classmethod
    def parse(cls, from_s: int, to_s: int, url_ttl: str) -> Self:
        if to_s and to_s < from_s:
            raise InvalidError("--to is before --from: swap them")
        with within("--url-ttl"):
            sign_s = parse_duration(url_ttl)
            if sign_s and not 1 <= sign_s <= convert.URL_TTL_S_MAX:
                raise InvalidError(f"{url_ttl} is out of range: give from 1s to 7d")
        return cls(from_s, to_s, round(sign_s))

    def includes(self, fragment: Fragment) -> bool:
        return self.from_s <= fragment.mod_time and not 0 != self.to_s <= fragment.mod_time


async def _names(client: AsyncClient, selector: str) -> list[str]:
    """A selector that matches nothing is a mistake, but a cluster may well be empty."""
    journals = await (client.select(selector) if selector else client.list(selector))
    return [journal.name for journal in journals]


async def flush(client: AsyncClient, selector: str) -> None:
    names = await _names(client, selector)
    for name, end in zip(names, await for_each(names, client.flush), strict=True):
        tell(f"{name}: stored up to offset {end}")


async def reset_head(client: AsyncClient, selector: str) -> None:
    names = await _names(client, selector)
    for name, head in zip(names, await for_each(names, client.reset_head), strict=True):
        print(f"{name}: appends continue at offset {head}")


async def suspend(client: AsyncClient, selector: str, force: bool) -> None:
    names = await _names(client, selector)
    outcomes = await for_each(names, lambda name: client.suspend(name, force=force))
    for name, suspended in zip(names, outcomes, strict=True):
        print(f"{name}: {'suspended' if suspended else 'in use, so left as it is'}")


async def show(client: AsyncClient, selector: str, wanted: Wanted, format: str) -> None:
    names = await _names(client, selector)
    extents = await for_each(names, lambda name: client.extent(name, sign_s=wanted.sign_s))
    files = [
        (fragment, extent.urls[index] if wanted.sign_s else "")
        for extent in extents
        for index, fragment in enumerate(extent.stored)
        if wanted.includes(fragment)
    ]
    if format == "table":
        print(files_table(files, bool(wanted.sign_s)), end="")
        return
    for fragment, url in files:
        if format == "json":
            print(json.dumps({"spec": _json(fragment), "signed_url": url}))
        else:
            spec = convert.fragment_to_wire(fragment)
            print(pb.FragmentsResponse.Entry(spec=spec, signed_url=url))


def files_table(files: Sequence[tuple[Fragment, str]], signed: bool) -> str:
    rows = [("JOURNAL", "OFFSET", "LENGTH", "STORED", "SHA1", "CODEC", "URL")]
    for file, url in files:
        stored = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(file.mod_time))
        where = (file.journal, str(file.begin), str(file.end - file.begin))
        rows.append((*where, stored, file.sha1.hex()[:8], file.codec.name, url))
    return table(rows if signed else [row[:-1] for row in rows])


def _json(fragment: Fragment) -> dict[str, object]:
    return {
        "journal": fragment.journal,
        "begin": fragment.begin,
        "end": fragment.end,
        "sha1": fragment.sha1.hex(),
        "compression_codec": fragment.codec.name,
        "backing_store": fragment.store,
        "path_postfix": fragment.postfix,
        "key": fragment.key,
        "mod_time": fragment.mod_time,
    }
