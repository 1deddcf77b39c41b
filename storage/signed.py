"""Reads from the URLs that stores sign. A URL's query is a secret, and is in no message."""

import contextlib
import functools
import http.client
import os
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import BinaryIO, Final
from urllib.parse import unquote

from ..protocol.errors import NotFoundError, StoreError
from .file_store import FileStore
from .interface import TransientStoreError, guarded
from .remote import READ_WAIT_S

EXPLANATION_BYTES_MAX: Final = 4096
_TRANSIENT_STATUSES: Final = frozenset({408, 429, 500, 502, 503, 504})


def open_signed(url: str) -> BinaryIO:
    """The object's bytes as stored. Each download has its own connection, so none goes stale."""
    place = url.partition("?")[0]
    if url.startswith("file:"):
        folder, _, name = url.rpartition("/")
        return FileStore(folder + "/").get(unquote(name))
    if not url.startswith(("http://", "https://")) or not url.isprintable() or " " in url:
        raise StoreError(f"cannot read {place!r}: it is not an http, https or file URL")
    # Saying that we take gzip stops a store from decompressing an object for us.
    request = urllib.request.Request(url, headers={"Accept-Encoding": "gzip"})
    context = _tls(os.environ.get("AWS_CA_BUNDLE")) if url.startswith("https:") else None
    with _guard(place):
        response = urllib.request.urlopen(request, timeout=READ_WAIT_S, context=context)
    return guarded(_Body(response), lambda: _guard(place))


class _Body:
    """http.client ends a body that was cut short as if it were whole."""

    def __init__(self, response: http.client.HTTPResponse) -> None:
        self._response = response

    def read(self, size: int, /) -> bytes:
        content = self._response.read(size)
        if size and not content and self._response.length:
            raise ConnectionError(f"the connection ended {self._response.length} bytes early")
        return content

    def close(self) -> None:
        self._response.close()


@functools.lru_cache(1)
def _tls(authorities: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=authorities)


@contextlib.contextmanager
def _guard(place: str) -> Iterator[None]:
    try:
        yield
    except urllib.error.HTTPError as error:
        failed = f"cannot read {place}: the store answered {error.code} {error.reason}."
        if re.search(rb"NoSuchBucket|ContainerNotFound", _explanation(error)):
            raise StoreError(f"{failed} Create the bucket, or correct its name.") from None
        if error.code == 404:
            raise NotFoundError(f"{place} is not in the store") from None
        if error.code in _TRANSIENT_STATUSES:
            raise TransientStoreError(f"{failed} Check the store's health.") from None
        raise StoreError(f"{failed} The URL may have expired: ask for a new one.") from None
    except (OSError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        raise TransientStoreError(f"cannot read {place}: {cause}. Check the network.") from None


def _explanation(error: urllib.error.HTTPError) -> bytes:
    with error, contextlib.suppress(OSError, http.client.HTTPException):
        return error.read(EXPLANATION_BYTES_MAX)
    return b""
