"""What the layers above add to a broker's gRPC port. A broker itself knows only journals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import grpc

from ..client.core import AsyncClient
from ..protocol.changes import Step
from .catalog import Catalog
from .gate import Gate
from .grpc_replies import Headers


class Door(NamedTuple):
    """The broker's own, to be used on its loop."""

    catalog: Catalog
    client: AsyncClient
    gate: Gate
    headers: Headers


class Extension(Protocol):
    def serve(self, server: grpc.aio.Server) -> str:
        """Add a service, and return its name."""

    async def check_steps(self, steps: Sequence[Step]) -> None:
        """Raise to refuse an apply of journals."""


Extend = Callable[[Door], Extension]
