"""Which cluster a command or `connect()` means."""

import os

from ..protocol.errors import NotFoundError


def find_address(address: str | None) -> str:
    if found := address or os.environ.get("TIDINGS_ADDRESS"):
        return found
    raise NotFoundError(
        "no cluster was named. Start one with `tidings up`, or give --address or TIDINGS_ADDRESS."
    )
