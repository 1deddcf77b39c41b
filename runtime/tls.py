"""TLS for asyncio and for gRPC, from the same PEM files."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ..protocol.errors import InvalidError

if TYPE_CHECKING:
    import grpc


class Tls(msgspec.Struct, frozen=True):
    """One end of a connection: what it shows, and whose signature it wants on the other's.

    Without `ca_file`, a client trusts the system's authorities, and a server asks for nothing.
    """

    cert_file: str = ""
    key_file: str = ""
    ca_file: str = ""

    def client_context(self) -> ssl.SSLContext:
        return self._context(ssl.PROTOCOL_TLS_CLIENT)

    def server_context(self) -> ssl.SSLContext:
        return self._context(ssl.PROTOCOL_TLS_SERVER)

    def grpc_client(self) -> "grpc.ChannelCredentials":
        import grpc

        self.client_context()  # gRPC would only log what is wrong with a file.
        files = (self.ca_file, self.key_file, self.cert_file)
        return grpc.ssl_channel_credentials(*map(_read, files))

    def grpc_server(self) -> "grpc.ServerCredentials":
        import grpc

        self.server_context()
        pair = _read(self.key_file) or b"", _read(self.cert_file) or b""
        return grpc.ssl_server_credentials([pair], _read(self.ca_file), bool(self.ca_file))

    def _context(self, side: "ssl._SSLMethod") -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        if bool(self.cert_file) != bool(self.key_file):
            raise InvalidError("a certificate and its key go together: give both files")
        if self.cert_file:
            # The key's path is left out, since it may be the key itself.
            with _using(f"the certificate {self.cert_file} with its key"):
                context.load_cert_chain(self.cert_file, self.key_file, password=b"")
        if self.ca_file:
            with _using(f"the authorities in {self.ca_file}"):
                context.load_verify_locations(self.ca_file)
            context.verify_mode = ssl.CERT_REQUIRED
        elif side == ssl.PROTOCOL_TLS_CLIENT:
            context.load_default_certs()
        return context


def _read(path: str) -> bytes | None:
    return Path(path).read_bytes() if path else None


@contextmanager
def _using(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.reason if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidError(
            f"cannot use {what}: {cause or 'that is not PEM'}. Give PEM files, and a key that "
            "fits the certificate and has no password."
        ) from None
