"""A store in S3 or anything that speaks its API: `s3://bucket/dir/?endpoint=…&region=…`."""

import contextlib
import io
import math
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, BinaryIO, Final
from urllib.parse import parse_qsl, unquote, urlsplit

from ..protocol.errors import InvalidError, NotFoundError, StoreError
from .interface import Entry, TransientStoreError, check_key, check_prefix, guarded

if TYPE_CHECKING:  # boto3 takes a third of a second to import, so it waits for the first request.
    from mypy_boto3_s3 import S3Client

CONNECT_WAIT_S: Final = 5.0
READ_WAIT_S: Final = 30.0  # For the next bytes, not for the whole object.
ATTEMPTS_MAX: Final = 4
CONNECTIONS_MAX: Final = 32
PART_BYTES: Final = 16 << 20  # A larger object goes in parts.
PARTS_IN_FLIGHT_MAX: Final = 4
SIGNATURE_TTL_S_MAX: Final = 7 * 24 * 3600  # S3's limit.

# Gazette's names for the arguments of a URL, and S3's.
_UPLOAD_ARGUMENTS: Final = {
    "acl": "ACL",
    "sse": "ServerSideEncryption",
    "ssekmskeyid": "SSEKMSKeyId",
    "storageclass": "StorageClass",
}
_ARGUMENTS: Final = ("endpoint", "profile", "region", *_UPLOAD_ARGUMENTS)
_CREDENTIALS: Final = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a role"
_REMEDIES: Final = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "AccessDenied": "Allow these credentials to get, put and list objects there.",
    "InvalidAccessKeyId": f"Check the credentials: {_CREDENTIALS}.",
    "SignatureDoesNotMatch": f"Check the credentials: {_CREDENTIALS}.",
}


class S3Store:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if not re.fullmatch(r"[\w.-]{3,255}", parts.netloc, re.ASCII) or parts.fragment:
            raise InvalidError(
                "an S3 store looks like s3://bucket/dir/. A host and port go in "
                f"?endpoint=https://host:port, and credentials come from {_CREDENTIALS}"
            )
        folder = unquote(parts.path).removeprefix("/")
        self._folder = folder.removesuffix("/") + "/" if folder else ""
        check_prefix(self._folder)
        self.url = url
        self._bucket = parts.netloc
        self._arguments = _parse_arguments(parts.query)
        self._made: S3Client | None = None
        self._making = threading.Lock()

    def put(self, key: str, content: bytes | BinaryIO, *, encoding: str = "") -> None:
        from boto3.s3.transfer import TransferConfig

        name = self._name(key)
        extra: dict[str, Any] = {"ContentEncoding": encoding} if encoding else {}
        extra |= {
            s3: self._arguments[ours]
            for ours, s3 in _UPLOAD_ARGUMENTS.items()
            if ours in self._arguments
        }
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        with self._guard("write", key):
            if file.seekable() and _remaining(file) <= PART_BYTES:
                self._client().put_object(Bucket=self._bucket, Key=name, Body=file.read(), **extra)
                return
            config = TransferConfig(
                multipart_threshold=PART_BYTES,
                multipart_chunksize=PART_BYTES,
                max_concurrency=PARTS_IN_FLIGHT_MAX,
                preferred_transfer_client="classic",
            )
            config.max_in_memory_upload_chunks = PARTS_IN_FLIGHT_MAX
            self._client().upload_fileobj(file, self._bucket, name, extra, Config=config)

    def get(self, key: str) -> BinaryIO:
        name = self._name(key)
        with self._guard("read", key):
            body = self._client().get_object(Bucket=self._bucket, Key=name)["Body"]
        return guarded(body, lambda: self._guard("finish reading", key, TransientStoreError))

    def list(self, prefix: str) -> Iterator[Entry]:
        check_prefix(prefix)
        with self._guard("list", prefix):
            pages = self._client().get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=self._folder + prefix):
                for item in page.get("Contents", ()):
                    if not item["Key"].endswith("/"):  # A folder, as web consoles make them.
                        key = item["Key"].removeprefix(self._folder)
                        yield Entry(key, item["Size"], int(item["LastModified"].timestamp()))

    def delete(self, key: str) -> None:
        name = self._name(key)
        with self._guard("delete", key):
            self._client().delete_object(Bucket=self._bucket, Key=name)

    def exists(self, key: str) -> bool:
        # The answer to a HEAD request does not tell a missing key from a missing bucket.
        name = self._name(key)
        with self._guard("look for", key):
            page = self._client().list_objects_v2(Bucket=self._bucket, Prefix=name, MaxKeys=1)
        return any(item["Key"] == name for item in page.get("Contents", ()))

    def signed_url(self, key: str, ttl_s: float) -> str:
        where = {"Bucket": self._bucket, "Key": self._name(key)}
        seconds = max(1, math.ceil(min(ttl_s, SIGNATURE_TTL_S_MAX)))
        with self._guard("sign a URL for", key):
            return self._client().generate_presigned_url("get_object", where, seconds)

    def _name(self, key: str) -> str:
        check_key(key)
        return self._folder + key

    def _client(self) -> "S3Client":
        import boto3
        from botocore.config import Config

        with self._making:
            if self._made is None:
                endpoint = self._arguments.get("endpoint")
                config = Config(
                    connect_timeout=CONNECT_WAIT_S,
                    read_timeout=READ_WAIT_S,
                    retries={"mode": "standard", "total_max_attempts": ATTEMPTS_MAX},
                    max_pool_connections=CONNECTIONS_MAX,
                    tcp_keepalive=True,
                    signature_version="s3v4",
                    s3={"addressing_style": "path"} if endpoint else None,
                    # Several compatible stores refuse the checksums that boto3 adds by default.
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                )
                session = boto3.Session(
                    profile_name=self._arguments.get("profile"),
                    region_name=self._arguments.get("region"),
                )
                self._made = session.client("s3", endpoint_url=endpoint, config=config)
            return self._made

    @contextlib.contextmanager
    def _guard(self, verb: str, key: str, kind: type[StoreError] = StoreError) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
        from urllib3.exceptions import HTTPError

        failed = f"cannot {verb} {key or 'the objects'} in the store {self.url}"
        try:
            yield
        except ClientError as error:
            detail = error.response.get("Error", {})
            code, message = detail.get("Code", ""), detail.get("Message", "").rstrip(".")
            if code == "NoSuchKey":
                raise NotFoundError(f"{key} is not in the store {self.url}") from None
            remedy = _REMEDIES.get(code, "Check the store's health and the URL's arguments.")
            raise kind(f"{failed}: {message} ({code}). {remedy}") from error
        except NoCredentialsError as error:
            self._made = None  # A client never looks for credentials again, but a new one does.
            raise kind(f"{failed}: no credentials were found. Give {_CREDENTIALS}.") from error
        except (BotoCoreError, Boto3Error, HTTPError, OSError) as error:
            raise kind(f"{failed}: {error}. Check the URL's arguments and the network.") from error


def _parse_arguments(query: str) -> dict[str, str]:
    """Errors repeat no value, since a mistaken one may be a secret."""
    arguments = {name.lower(): value for name, value in parse_qsl(query, keep_blank_values=True)}
    for name, value in arguments.items():
        if name not in _ARGUMENTS:
            raise InvalidError(
                f"an S3 store takes no argument {name[:40]!r}, only {', '.join(_ARGUMENTS)}"
            )
        if not value:
            raise InvalidError(f"the S3 store's argument {name} is empty: give it or leave it out")
    endpoint = arguments.get("endpoint")
    host = r"([a-z0-9.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?"
    if endpoint and not re.fullmatch(rf"https?://{host}(/[\w./-]*)?", endpoint, re.IGNORECASE):
        raise InvalidError("an S3 store's endpoint looks like https://host:port, with no password")
    return arguments


def _remaining(file: BinaryIO) -> int:
    position = file.tell()
    end = file.seek(0, io.SEEK_END)
    file.seek(position)
    return end - position
