"""What a Spark job or stream has committed, kept in a journal so that a repeat adds nothing.

A batch commits when its acknowledgements are recorded here. If Spark then runs it again, the
recorded ones are written again, which is harmless, and the repeat's own never are.
"""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Final

import msgspec

from ..client.backwards import last_offset_of
from ..client.core import AsyncClient
from ..client.publisher import Publisher
from ..consumer.versioned import decode_versioned, encode_versioned
from ..protocol.errors import ConflictError, NotFoundError, OffsetMismatchError
from ..protocol.frames import Terms
from ..protocol.specs import JournalSpec, safest_fsync

PREFIX: Final = "spark-commits/"
_RECORD_START: Final = b'{"version":'


class Commit(msgspec.Struct, frozen=True):
    batch: int
    selector: str
    intents: dict[str, bytes]


async def commit_once(
    client: AsyncClient,
    writer: str,
    new: Commit,
    targets: Sequence[JournalSpec],
) -> None:
    name = PREFIX + writer
    try:
        head = await client.head(name)
    except NotFoundError:
        replication = max(spec.replication for spec in targets)
        await client.apply(JournalSpec(name, replication, fsync=safest_fsync(targets)))
        head = await client.head(name)
    commit, batch = await _last_commit(client, name, head), new.batch
    if commit and commit.batch == batch and commit.selector != new.selector:
        raise ConflictError(
            f"{writer} has written this to {commit.selector!r} already. To write it to "
            f"{new.selector!r} too, give another jobId or checkpoint."
        )
    if commit and commit.batch > batch:
        raise ConflictError(
            f"batch {batch} cannot commit, since batch {commit.batch} of the same query has. "
            "Either it runs twice, or its checkpoint was put back: use the latest, or a new one."
        )
    if commit is None or commit.batch < batch:
        commit = new
        try:
            await client.append(name, encode_versioned(commit) + b"\n", Terms(offset=head))
        except OffsetMismatchError:
            raise ConflictError(
                f"another run of {writer} committed first, and this one wrote nothing that can be "
                "read. Run only one at a time."
            ) from None
    publisher = Publisher(client)
    await publisher.acknowledge(await publisher.owed(commit.intents))


async def _last_commit(client: AsyncClient, name: str, head: int) -> Commit | None:
    if (begin := await last_offset_of(client, name, _RECORD_START, head)) < 0:
        return None
    async with aclosing(client.read(name, begin, end=head)) as chunks:
        record = b"".join([chunk.content async for chunk in chunks])
    return decode_versioned(record, Commit, f"the last record of journal {name}")
