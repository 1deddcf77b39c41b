"""This machine's addresses, and free ports that stay ours while the servers on them restart."""

import re
import socket
import sys

from .folder import HOST


def is_own_address(host: str) -> bool:
    """Whether `host` is, or names, one IPv4 address of this machine. A wildcard is not."""
    try:
        if not re.fullmatch(r"[\w.-]{1,253}", host, re.ASCII):
            return False
        with socket.create_server((host, 0)) as probe:
            return bool(probe.getsockname()[0] != "0.0.0.0")
    except (OSError, UnicodeError):
        return False


def is_free(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port)).close()
    except OSError:
        return False
    return True


class Ports:
    def __init__(self) -> None:
        self._held: dict[int, socket.socket] = {}

    def reserve(self, wanted: int, host: str = HOST) -> int:
        """Take the port of the last run if it is still free, and any free one if not.

        Linux lets a server with SO_REUSEADDR listen on a port that is only bound, as this one is,
        but gives it to no one who asks for any port.
        """
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((host, 0 if wanted in self._held else wanted))
        except OSError:
            holder.bind((host, 0))
        port: int = holder.getsockname()[1]
        self._held[port] = holder
        if sys.platform != "linux":
            holder.close()
        return port

    def release(self, *ports: int) -> None:
        for port in ports:
            self._held.pop(port).close()
