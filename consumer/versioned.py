"""The envelope of what applications store outside their logs: `{"version": 1, "value": ...}`."""

from typing import Final, TypeVar

import msgspec

from ..protocol.errors import DamagedError

T = TypeVar("T")

VERSION: Final = 1


class _Envelope(msgspec.Struct):
    version: int
    value: msgspec.Raw = msgspec.Raw(b"null")


def encode_versioned(value: object) -> bytes:
    return msgspec.json.encode({"version": VERSION, "value": value})


def decode_versioned(encoded: bytes, kind: type[T], what: str) -> T:
    try:
        envelope = msgspec.json.decode(encoded, type=_Envelope)
        if envelope.version == VERSION:
            return msgspec.json.decode(envelope.value, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"{what} cannot be read: {error}") from error
    raise DamagedError(
        f"{what} has format {envelope.version}, and this release reads only {VERSION}: "
        "upgrade Tidings"
    )
