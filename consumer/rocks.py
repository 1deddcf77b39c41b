"""The RocksDB store. A commit's file writes are the new bytes of the write-ahead log (WAL)."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Final, cast

import rocksdict

from ..protocol.errors import DamagedError
from .store import BaseFile, Changes, FileWrite, LoggedSession, Place, Snapshot, StateStore

# Opening replays the WAL, so these bound the pause when a standby takes over.
WAL_WRITES_MAX: Final = 100_000
WAL_BYTES_MAX: Final = 16 << 20
MANIFEST_BYTES_MAX: Final = 256 << 10  # Every base ships the manifest whole.
CACHE_BYTES: Final = 32 << 20
SCAN_PAGE_ITEMS: Final = 256

_CHECKPOINT_KEY: Final = b"\0checkpoint"


class RocksDB(StateStore):
    def open(self, place: Place) -> "RocksStore":
        return RocksStore(place.folder)


class RocksStore(LoggedSession):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._db = rocksdict.Rdict(str(folder), _options(fresh=not any(folder.iterdir())))
        except Exception as error:  # rocksdict has no class of its own.
            raise DamagedError(f"RocksDB cannot open the files in {folder}: {error}") from error
        self._wal = ("", 0)  # The WAL's name, and how much of it commits have returned.
        self._writes = self._bytes = 0

    @property
    def backlog(self) -> float:
        return max(self._writes / WAL_WRITES_MAX, self._bytes / WAL_BYTES_MAX)

    def get(self, key: bytes) -> bytes | None:
        return cast(bytes | None, self._db.get(key))

    def scan(self, start: bytes, stop: bytes) -> Iterator[tuple[bytes, bytes]]:
        return self.snapshot().scan(start, stop)

    def checkpoint(self) -> bytes | None:
        return self.get(_CHECKPOINT_KEY)

    def begin(self) -> None:
        return None

    def rollback(self) -> None:
        return None

    def commit(self, changes: Changes, checkpoint: bytes) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, value in changes.items():
            if value is None:
                batch.delete(key)
            else:
                batch.put(key, value)
        batch.put(_CHECKPOINT_KEY, checkpoint)
        self._db.write(batch)
        self._writes += len(changes) + 1

    def take_writes(self) -> list[FileWrite]:
        self._db.flush_wal(sync=False)

        # RocksDB changes WAL only before a write, so the newest holds this one, and holds it whole.
        path = max(self._folder.glob("*.log"), key=lambda found: int(found.stem))
        offset = self._wal[1] if self._wal[0] == path.name else 0
        with path.open("rb") as file:
            file.seek(offset)
            content = file.read()
        assert content, f"the commit is not in {path}"
        self._wal = (path.name, offset + len(content))
        self._bytes += len(content)
        return [FileWrite(path.name, offset, content)]

    def snapshot(self) -> Snapshot:
        return _Snapshot(self._db.iter())

    def take_base(self, folder: Path) -> list[BaseFile]:
        self._db.flush()  # The checkpoint would flush too, but holding the GIL.
        rocksdict.Checkpoint(self._db).create_checkpoint(str(folder))
        self._writes = self._bytes = 0
        # The flush began a new WAL, which later commits ship from its first byte.
        paths = sorted(path for path in folder.iterdir() if path.suffix != ".log")
        return [BaseFile(path.name, immutable=path.suffix == ".sst") for path in paths]

    def close(self) -> None:
        self._db.close()


class _Snapshot(Snapshot):
    """An iterator, which sees one moment. rocksdict's own Snapshot scans the live data instead."""

    def __init__(self, cursor: rocksdict.RdictIter) -> None:
        self._cursor = cursor
        self._lock = threading.Lock()

    def get(self, key: bytes) -> bytes | None:
        with self._lock:
            self._cursor.seek(key)
            if self._cursor.valid() and self._cursor.key() == key:
                return cast(bytes, self._cursor.value())
            self._cursor.status()  # Raises if the seek failed, rather than found nothing.
        return None

    def scan(self, start: bytes, stop: bytes) -> Iterator[tuple[bytes, bytes]]:
        cursor = self._cursor
        while True:
            page: list[tuple[bytes, bytes]] = []
            with self._lock:
                cursor.seek(start)
                while len(page) < SCAN_PAGE_ITEMS and cursor.valid():
                    if (key := cursor.key()) >= stop:
                        break
                    page.append((key, cursor.value()))
                    cursor.next()
                cursor.status()
            yield from page
            if len(page) < SCAN_PAGE_ITEMS:
                return
            start = page[-1][0] + b"\0"


def _options(*, fresh: bool) -> rocksdict.Options:
    tables = rocksdict.BlockBasedOptions()
    tables.set_bloom_filter(10, False)
    tables.set_block_cache(rocksdict.Cache(CACHE_BYTES))
    options = rocksdict.Options(raw_mode=True)  # Any other mode unpickles values.
    options.create_if_missing(fresh)
    options.set_block_based_table_factory(tables)
    options.set_compression_type(rocksdict.DBCompressionType.lz4())
    options.set_max_manifest_file_size(MANIFEST_BYTES_MAX)
    options.set_wal_recovery_mode(rocksdict.DBRecoveryMode.absolute_consistency())
    return options
