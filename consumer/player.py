"""Playback: following a recovery log, and rebuilding a store's files from it."""

import os
import shutil
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from pathlib import Path
from typing import Final

from ..client.core import AsyncClient
from ..protocol.errors import DamagedError, GapError
from .hints import Span
from .records import Base, Chunk, Commit, Fence, LoggedFile, Parser, Record, Write, log_damage

SPAN_GAP_BYTES_MAX: Final = 16 << 20  # Reading through this much beats fetching a fragment twice.


class Player:
    """Holds the last base's files and the commits after it. It needs no knowledge of the store."""

    def __init__(self, client: AsyncClient, log: str, folder: Path) -> None:
        self._client, self._log, self._folder = client, log, folder
        folder.mkdir(parents=True)
        self.offset = 0  # Everything before it has been played.
        self.number = 0  # Of the last commit played.
        self.base: Base | None = None
        self._commits: list[tuple[int, list[Write]]] = []
        self._writes: list[Write] = []
        self._sizes: dict[str, int] = {}  # Of the files held, by id.

    async def skip_to(self, hint: Span) -> None:
        """Begin at the base that `hint` names, and play through its record."""
        assert self.offset == 0
        if (head := await self._client.head(self._log)) < hint[1]:
            raise log_damage(self._log, head, f"it ends there, but once reached {hint[1]}")
        found = [record async for record, _ in self._read(*hint)]
        if len(found) != 1 or not isinstance(base := found[0], Base):
            raise log_damage(self._log, hint[0], "its hints name a base there, but it holds none")
        inherited = {file.id: file for file in base.files if file.begin < base.resume}
        for span in spans(inherited.values()):
            async with aclosing(self._read(*span)) as records:
                async for record, _ in records:
                    if isinstance(record, Chunk) and record.file in inherited:
                        self._keep_chunk(record)
        self.offset, self.number = base.resume, base.number
        await self.play(hint[1])

    async def play(self, end: int | None = None) -> None:
        """Play up to `end`, or follow the log for ever. It may be cancelled, and called again."""
        if end is not None and end < self.offset:
            raise log_damage(self._log, end, f"it ends there, but once reached {self.offset}")
        if end == self.offset:
            return
        async with aclosing(self._read(self.offset, end)) as records:
            async for record, offset in records:
                self._apply(record)
                self.offset = offset

    def rebuild(self, target: Path) -> None:
        """Create `target` with the store's files as of the last commit played. Blocks."""
        target.mkdir(parents=True)
        if self.base is None:
            if self.number:
                raise log_damage(self._log, self.offset, "it has commits but no base")
            return
        for file in self.base.files:
            place = os.link if file.immutable else shutil.copyfile
            place(self._folder / file.id, target / file.name)
        descriptors: dict[str, int] = {}
        try:
            for _, writes in self._commits:
                for write in writes:
                    if write.name not in descriptors:
                        flags = os.O_WRONLY | os.O_CREAT
                        descriptors[write.name] = os.open(target / write.name, flags, 0o600)
                    written = os.pwrite(descriptors[write.name], write.content, write.offset)
                    if written != len(write.content):
                        raise OSError(f"the disk that holds {target} is full")
        finally:
            for descriptor in descriptors.values():
                os.close(descriptor)

    def close(self) -> None:
        self._commits.clear()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _read(self, begin: int, end: int | None) -> AsyncGenerator[tuple[Record, int]]:
        """Each record in the range, with the offset of its end."""
        parser = Parser(self._log, begin)
        try:
            async with aclosing(self._client.read(self._log, begin, end=end, block=True)) as chunks:
                async for chunk in chunks:
                    for record in parser.feed(chunk.content):
                        yield record, parser.offset
        except GapError as error:
            raise parser.damage(f"the bytes before offset {error.resume} are gone") from error
        if parser.offset != end:
            raise parser.damage("the record is cut short")

    def _apply(self, record: Record) -> None:
        match record:
            case Write():
                self._writes.append(record)
            case Commit(number):
                if number != self.number + 1:
                    raise self._damage(f"commit {number} follows commit {self.number}")
                self._commits.append((number, self._writes))
                self.number, self._writes = number, []
            case Chunk():
                self._keep_chunk(record)
            case Base():
                self._adopt(record)
            case Fence():
                self._writes = []
                self._drop_unused_files()

    def _keep_chunk(self, chunk: Chunk) -> None:
        if chunk.offset != self._sizes.get(chunk.file, 0):
            raise self._damage(f"part of file {chunk.file} is missing")
        with (self._folder / chunk.file).open("ab") as file:
            file.write(chunk.content)
        self._sizes[chunk.file] = chunk.offset + len(chunk.content)

    def _adopt(self, base: Base) -> None:
        if base.number > self.number:
            raise self._damage(f"a base of commit {base.number} follows commit {self.number}")
        for file in base.files:
            if self._sizes.get(file.id) != file.size:
                raise self._damage(f"the base needs {file.name}, which is missing or incomplete")
        self.base = base
        self._commits = [commit for commit in self._commits if commit[0] > base.number]
        self._drop_unused_files()

    def _drop_unused_files(self) -> None:
        used = {file.id for file in self.base.files} if self.base else set()
        for unused in self._sizes.keys() - used:
            (self._folder / unused).unlink()
            del self._sizes[unused]

    def _damage(self, cause: str) -> DamagedError:
        return log_damage(self._log, self.offset, cause)


def spans(files: Iterable[LoggedFile]) -> list[Span]:
    """The ranges of the log that playback reads to fetch `files`."""
    merged: list[Span] = []
    for begin, end in sorted((file.begin, file.end) for file in files):
        if merged and begin - merged[-1][1] <= SPAN_GAP_BYTES_MAX:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((begin, end))
    return merged
