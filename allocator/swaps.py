"""Compare-and-swap of single keys. Those that wait together share one transaction."""

import asyncio
from dataclasses import dataclass

from ..protocol.errors import TidingsError
from .etcd import Etcd
from .keyspace import TXN_BYTES_MAX, TXN_OPS_MAX, Check, Outcome, Put


@dataclass(slots=True, eq=False)
class _Swap:
    put: Put
    revision: int
    outcome: asyncio.Future[Outcome | TidingsError]


class Swaps:
    def __init__(self, etcd: Etcd) -> None:
        self._etcd = etcd
        self._waiting: list[_Swap] = []
        self._wake = asyncio.Event()

    async def swap(self, key: str, revision: int, value: bytes) -> Outcome:
        """Write if the key is still at `revision`. After an error or a cancel, it may have."""
        swap = _Swap(Put(key, value), revision, asyncio.get_running_loop().create_future())
        self._waiting.append(swap)
        self._wake.set()
        outcome = await swap.outcome
        if isinstance(outcome, TidingsError):
            raise type(outcome)(str(outcome))
        return outcome

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while batch := self._next_batch():
                try:
                    await self._commit(batch)
                except TidingsError as error:
                    # The others would each wait out the same outage, one batch after another.
                    for swap in self._waiting if error.retryable else batch:
                        _settle(swap, error)

    def _next_batch(self) -> list[_Swap]:
        self._waiting = [swap for swap in self._waiting if not swap.outcome.done()]
        batch: dict[str, _Swap] = {}
        size = 0
        for swap in self._waiting[:TXN_OPS_MAX]:
            size += 3 * len(swap.put.key) + len(swap.put.value)
            if batch and size > TXN_BYTES_MAX:
                break
            batch.setdefault(swap.put.key, swap)
        return list(batch.values())

    async def _commit(self, batch: list[_Swap]) -> None:
        """Settle all of them, or else those whose key had moved. The rest go again."""
        keys = [swap.put.key for swap in batch]
        checks = [Check(swap.put.key, mod_revision=swap.revision) for swap in batch]
        outcome = await self._etcd.txn(checks, [swap.put for swap in batch], keys)
        revisions = {entry.key: entry.mod_revision for entry in outcome.found}
        for swap in batch:
            if outcome.succeeded or revisions.get(swap.put.key, 0) != swap.revision:
                _settle(swap, Outcome(outcome.succeeded, outcome.revision))


def _settle(swap: _Swap, outcome: Outcome | TidingsError) -> None:
    if not swap.outcome.done():
        swap.outcome.set_result(outcome)
