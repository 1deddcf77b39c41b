"""Opens a store by its URL."""

import functools
import secrets
from collections.abc import Callable
from typing import Final
from urllib.parse import urlsplit

from ..protocol.errors import InvalidError, StoreError
from .file_store import FileStore
from .interface import Entry, Store
from .s3_store import S3Store

__all__ = ["Entry", "Store", "check_store_url", "open_store", "probe_delete", "probe_store"]

STORES_OPEN_MAX: Final = 256
URL_LENGTH_MAX: Final = 2048
PROBE_KEY: Final = "_tidings/health-check"

# Making a store checks its URL and does no I/O.
_KINDS: Final[dict[str, Callable[[str], Store]]] = {"file": FileStore, "s3": S3Store}


def _make_store(url: str) -> Store:
    if len(url) > URL_LENGTH_MAX or not url.isprintable():
        raise InvalidError(f"a store's URL is printable, and at most {URL_LENGTH_MAX} characters")
    try:
        kind = _KINDS[urlsplit(url).scheme]
    except (KeyError, ValueError):
        raise InvalidError(
            "a store's URL looks like file:///absolute/dir/ or s3://bucket/dir/"
        ) from None
    return kind(url)


def check_store_url(url: str) -> None:
    """Raise InvalidError unless `url` is well formed. Contacts nothing."""
    _make_store(url)


@functools.lru_cache(STORES_OPEN_MAX)
def open_store(url: str) -> Store:
    """The process's one store for `url`, so that connections are shared."""
    return _make_store(url)


def probe_store(url: str) -> None:
    """Raise StoreError unless the store takes a write, returns it and lists it."""
    store, content = open_store(url), b"Tidings writes this file to check that it can.\n"
    store.put(PROBE_KEY, content)
    with store.get(PROBE_KEY) as file:
        returned = file.read()
    if returned != content or not any(store.list(PROBE_KEY)):
        raise StoreError(f"the store {url} does not show what was just written. Use another store.")


def probe_delete(url: str, prefix: str) -> None:
    """Raise StoreError unless the store lets us delete under `prefix`, as pruning must."""
    # Spark and Hive pass over a name that begins with an underscore.
    store, key = open_store(url), f"{prefix or '_tidings/'}_health-check-{secrets.token_hex(8)}"
    store.put(key, b"")
    store.delete(key)
    if store.exists(key):
        raise StoreError(f"the store {url} still shows {key} after its deletion")
