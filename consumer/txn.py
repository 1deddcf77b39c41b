"""The `txn` that `consume` is given. It holds every effect in memory, so rolling back is free."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from ..client.core import AsyncClient
from ..client.publisher_encoder import Encoded, Encoder
from ..protocol.errors import InvalidError, NotFoundError
from ..protocol.framing import RecordError
from ..protocol.names import quote
from ..protocol.specs import JournalSpec
from .sources import find_sources
from .state import BufferedState

# A transaction takes no more batches once it has passed one of these.
TXN_KEYS_MAX: Final = 200_000
TXN_OUTPUT_BYTES_MAX: Final = 8 << 20
PARTITIONS_KEPT_S: Final = 2.0
SELECTORS_KEPT_MAX: Final = 1024


class Partitions:
    """The journals behind each selector. Made on the client's loop, and used from consume's."""

    def __init__(self, client: AsyncClient) -> None:
        self.encoder = Encoder()
        self._client, self._loop = client, asyncio.get_running_loop()
        self._known: dict[str, tuple[float, list[JournalSpec]]] = {}

    def find(self, selector: str) -> list[JournalSpec]:
        expiry, specs = self._known.get(selector, (0.0, []))
        if expiry <= time.monotonic():
            finding = find_sources(self._client, selector)
            if not (specs := asyncio.run_coroutine_threadsafe(finding, self._loop).result()):
                raise NotFoundError(f"no journal matches {quote(selector)}: create one first")
            if len(self._known) >= SELECTORS_KEPT_MAX:
                self._known.clear()
            self._known[selector] = time.monotonic() + PARTITIONS_KEPT_S, specs
        return specs


class OpenTransaction:
    def __init__(self, shard: str, state: BufferedState, partitions: Partitions) -> None:
        self.shard, self.state = shard, state
        self.outputs: list[Encoded] = []
        self._output_bytes = 0
        self._partitions: Partitions | None = partitions

    def publish(
        self,
        selector: str,
        messages: Iterable[Any],
        *,
        key: str | Callable[[Any], Any] | None = None,
    ) -> None:
        if (partitions := self._partitions) is None:
            raise InvalidError("this transaction has ended: use the txn given to consume")
        if not isinstance(messages, Iterable) or isinstance(messages, str | bytes | Mapping):
            raise InvalidError(f"messages must be a list, not {quote(messages)}: put it in one")
        try:
            # Encoded now, since the consumer may go on to change the objects.
            encoded = partitions.encoder.encode(partitions.find(selector), list(messages), key)
        except RecordError as error:
            raise InvalidError(f"the message at index {error.index} was refused: {error}") from None
        self.outputs += encoded
        self._output_bytes += sum(len(write.draft.content) for write in encoded)

    def is_full(self) -> bool:
        return self.state.touched > TXN_KEYS_MAX or self._output_bytes > TXN_OUTPUT_BYTES_MAX

    def end(self) -> None:
        self._partitions = None
        self.state.end()
