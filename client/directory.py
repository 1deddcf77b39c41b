"""Where a client learns which journals exist, and where they are."""

from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from ..protocol.labels import Selector
from ..protocol.routes import Change, ClusterInfo, Listing


class Directory(Protocol):
    async def list(self, selector: Selector) -> Listing:
        """Reflects every apply that returned before the call, through whichever broker."""

    def watch(self, selector: Selector) -> AsyncIterator[Listing]:
        """A snapshot now, and another at each change of a matching spec. Reconnects by itself."""

    async def apply(self, changes: Sequence[Change]) -> int:
        """Make the changes, atomically up to etcd's limit, and return their revision.

        An upsert equal to what is stored succeeds, whatever revision it expects.
        """

    async def describe(self) -> ClusterInfo: ...

    async def close(self) -> None: ...
