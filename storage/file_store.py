"""A store in a folder: `file:///absolute/dir/`."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Final
from urllib.parse import unquote, urlsplit

from ..protocol.errors import InvalidError, NotFoundError, StoreError
from .interface import PARTIAL_PREFIX, Entry, check_key, check_prefix, guarded

COPY_BYTES: Final = 1 << 20
_ABSENT: Final = (FileNotFoundError, NotADirectoryError)


class FileStore:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        path = unquote(parts.path, errors="surrogateescape")
        if parts.netloc or not path.startswith("/") or ".." in path.split("/") or "\0" in path:
            raise InvalidError(
                "a file store needs three slashes and an absolute path without `..`, "
                "as in file:///var/tidings/"
            )
        if parts.query or parts.fragment:
            raise InvalidError("a file store takes no arguments: write ? as %3F, and # as %23")
        self.url = url
        self._root = Path(path)

    def put(self, key: str, content: bytes | BinaryIO, *, encoding: str = "") -> None:
        path = self._path(key)
        partial = path.with_name(PARTIAL_PREFIX + secrets.token_hex(8))
        with self._guard("write", key):
            _make_directory(path.parent)
            try:
                with partial.open("xb") as file:
                    if isinstance(content, bytes):
                        file.write(content)
                    else:
                        shutil.copyfileobj(content, file, COPY_BYTES)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
            _sync_directory(path.parent)

    def get(self, key: str) -> BinaryIO:
        with self._guard("read", key):
            try:
                return guarded(self._path(key).open("rb"), lambda: self._guard("read", key))
            except (*_ABSENT, IsADirectoryError):
                raise NotFoundError(f"{key} is not in the store {self.url}") from None

    def list(self, prefix: str) -> Iterator[Entry]:
        check_prefix(prefix)
        cut = prefix.rfind("/") + 1
        with self._guard("list", prefix):
            yield from self._walk(prefix[:cut], prefix[cut:])

    def _walk(self, folder: str, start: str) -> Iterator[Entry]:
        try:
            with os.scandir(self._root / folder) as scan:
                # With its slash, a folder sorts where S3 has the keys beneath it.
                found = {
                    item.name + "/" * item.is_dir(): item
                    for item in scan
                    if item.name.startswith(start)
                }
        except _ABSENT:
            return
        for name, item in sorted(found.items()):
            if name.endswith("/"):
                yield from self._walk(folder + name, "")
            elif item.is_file() and not name.startswith(PARTIAL_PREFIX):
                try:
                    status = item.stat()
                except FileNotFoundError:  # Deleted since the scan.
                    continue
                yield Entry(folder + name, status.st_size, int(status.st_mtime))

    def delete(self, key: str) -> None:
        path = self._path(key)
        with self._guard("delete", key), contextlib.suppress(*_ABSENT):
            path.unlink()
            _sync_directory(path.parent)

    def exists(self, key: str) -> bool:
        with self._guard("look for", key):
            return self._path(key).is_file()

    def signed_url(self, key: str, ttl_s: float) -> str:
        return self._path(key).as_uri()

    def _path(self, key: str) -> Path:
        check_key(key)
        return self._root / key

    @contextlib.contextmanager
    def _guard(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"cannot {verb} {key or 'the files'} in the store {self.url}: "
                f"{error.strerror or error}. Check the folder, its permissions and its free space."
            ) from error


def _make_directory(path: Path) -> None:
    """A new folder survives a power cut only once its parent is synced."""
    if not path.is_dir():
        _make_directory(path.parent)
        path.mkdir(exist_ok=True)
        _sync_directory(path.parent)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
