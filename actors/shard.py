"""The Shard actor. Each application has its own subclass, with a method for each of its queries."""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Final

from ..consumer.control import Launch
from ..consumer.specs import Code
from ..runtime.logs import start_logging
from ..runtime.loop import LoopThread
from .shell import exit_process

# How long consume keeps the GIL from the loop that feeds it, and from queries.
SWITCH_INTERVAL_S: Final = 0.001


class Shard:
    """Its own methods begin with `tidings_`, which leaves every other name to the consumer."""

    def __init__(self, launch: Launch) -> None:
        # Imported here, since Workers and callers load this module only for the class.
        from ..consumer.shard_service import ShardService

        start_logging(launch.settings.logs, f"{launch.settings.name}.shard.{launch.spec.id}")
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        self._thread = LoopThread("shard")

        async def create() -> ShardService:
            return ShardService(launch)

        service = self._thread.run(create())
        self._runtime = service.runtime
        self._thread.spawn(service.run()).add_done_callback(exit_process)

    async def tidings_started(self) -> None:
        pass

    async def tidings_reach(self, read_through: Mapping[str, int], timeout_s: float) -> bool:
        """Whether it came to answer queries, at those offsets or later, within the time."""
        reaching = self._thread.spawn(self._runtime.reach(read_through, timeout_s))
        return await asyncio.wrap_future(reaching)

    async def tidings_progress(self) -> dict[str, int]:
        """The committed offset in each source."""
        return self._runtime.progress()


def shard_class(code: Code) -> type[Shard]:
    """Built from names alone, so that no process but the shard imports the user's code."""
    methods = {name: _query_method(name) for name in code.queries}
    return type(f"{code.consumer}Shard", (Shard,), {"__module__": __name__, **methods})


def _query_method(name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
    async def method(self: Shard, *args: Any, **kwargs: Any) -> Any:
        return await self._runtime.query(name, args, kwargs)

    method.__name__ = method.__qualname__ = name
    return method
