"""Whether Ray's head is there. Ray's own calls would wait for it without end."""

import socket
from typing import Final

PROBE_WAIT_S: Final = 3.0
_HTTP2_PREFACE: Final = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def head_answers(address: str) -> bool:
    """A paused head still accepts connections, but does not greet them as a gRPC server does."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host, int(port)), PROBE_WAIT_S) as connection:
            connection.sendall(_HTTP2_PREFACE)
            return bool(connection.recv(1))
    except OSError:
        return False
