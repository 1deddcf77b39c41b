"""A submitted application, as its callers see it: in an async form, and a blocking one."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Final, TypeVar

from ..actors.router import POLL_S, Offsets, Router
from ..allocator.etcd import Check, Delete
from ..consumer.specs import LOG_LABEL, AppSpec
from ..consumer.status import ShardStatus, read_app, read_placement, shard_statuses
from ..protocol.errors import ConflictError, NotFoundError, ShardFailedError
from ..protocol.mappings import partition_of
from ..protocol.names import quote
from ..runtime.loop import shared_loop

T = TypeVar("T")

TIMEOUT_S: Final = 120.0
DELETES_PER_TXN_MAX: Final = 64


class AsyncApp:
    """Its calls may be awaited on any loop. Those that reach a shard follow fail-over."""

    def __init__(self, name: str, router: Router, attach: Callable[[], None]) -> None:
        self.name = name
        self._router, self._attach = router, attach

    async def shards(self) -> list[str]:
        """The shards' ids, in the order of their journals' names."""
        return await self._run(self._router.shard_ids)

    async def status(self) -> list[ShardStatus]:
        return await self._run(self._status)

    async def wait(
        self, read_through: Offsets | None = None, *, timeout_s: float = TIMEOUT_S
    ) -> None:
        """Wait until every primary has committed those offsets, and its standbys are ready."""
        await asyncio.to_thread(self._attach)

        async def wait(app: AppSpec) -> None:
            ids = await self._router.shard_ids(app)
            await _gather(self._router.primary(app, id, read_through) for id in ids)
            while not await self._standbys_ready(app):  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)

        await self._run(wait, timeout_s)

    async def progress(self, *, timeout_s: float = TIMEOUT_S) -> dict[str, int]:
        """The committed offset in each source journal."""
        answers = await self._call_all("tidings_progress", (), {}, None, timeout_s)
        return {name: offset for each in answers.values() for name, offset in each.items()}

    async def query(
        self,
        key: object,
        method: str,
        /,
        *args: Any,
        read_through: Offsets | None = None,
        timeout_s: float = TIMEOUT_S,
        **kwargs: Any,
    ) -> Any:
        """Call a query on the shard that reads what is published with `key`."""
        await asyncio.to_thread(self._attach)

        async def query(app: AppSpec) -> Any:
            check_query(app, method)
            if not (ids := await self._router.shard_ids(app)):
                raise NotFoundError(f"{app.name} has no shard: no journal matches {app.sources!r}")
            shard = ids[partition_of(key, ids)]
            return await self._router.call(app, shard, method, args, kwargs, read_through)

        return await self._run(query, timeout_s)

    async def query_all(
        self,
        method: str,
        /,
        *args: Any,
        read_through: Offsets | None = None,
        timeout_s: float = TIMEOUT_S,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Call a query on every shard, and return the answers by shard id."""
        return await self._call_all(method, args, kwargs, read_through, timeout_s)

    async def remove(self) -> None:
        """Stop the application and forget its state. Its logs' files stay in the store."""
        await self._run(self._remove)

    async def _call_all(
        self,
        method: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        read_through: Offsets | None,
        timeout_s: float,
    ) -> dict[str, Any]:
        await asyncio.to_thread(self._attach)

        async def call_all(app: AppSpec) -> dict[str, Any]:
            if method != "tidings_progress":
                check_query(app, method)
            ids = await self._router.shard_ids(app)
            calls = (self._router.call(app, id, method, args, kwargs, read_through) for id in ids)
            return dict(zip(ids, await _gather(calls), strict=True))

        return await self._run(call_all, timeout_s)

    async def _run(
        self, work: Callable[[AppSpec], Coroutine[Any, Any, T]], timeout_s: float = TIMEOUT_S
    ) -> T:
        async def run() -> T:
            async with self._router.deadline(self.name, timeout_s):
                return await work(await read_app(self._router.etcd, self.name))

        return await asyncio.wrap_future(shared_loop().spawn(run()))

    async def _status(self, app: AppSpec) -> list[ShardStatus]:
        return shard_statuses(app, await read_placement(self._router.etcd, app))

    async def _standbys_ready(self, app: AppSpec) -> bool:
        brokers = (await self._router.client.directory.describe()).brokers
        wanted = min(1 + app.hot_standbys, sum(not broker.exiting for broker in brokers))
        for shard in await self._status(app):
            standbys = [replica for replica in shard.replicas if not replica.primary]
            for replica in standbys:
                if replica.state == "failed":
                    raise ShardFailedError(f"a standby of {shard.id} has failed: {replica.error}")
            settled = shard.primary and shard.primary.state in ("primary", "retrying", "failed")
            if not settled or 1 + sum(each.state == "standby" for each in standbys) < wanted:
                return False
        return True

    async def _remove(self, app: AppSpec) -> None:
        etcd, client = self._router.etcd, self._router.client
        if stored := await etcd.get(app.key):
            gone = [Delete(app.key), Delete(app.prefix + "items/", prefix=True)]
            outcome = await etcd.txn([Check(app.key, mod_revision=stored.mod_revision)], gone)
            if not outcome.succeeded:
                raise ConflictError(f"{app.name} was submitted again meanwhile, and still runs")
        while (await etcd.range(app.prefix + "members/"))[0]:  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        await etcd.txn([], [Delete(app.hints_prefix, prefix=True)])
        logs = [journal.name for journal in await client.list(f"{LOG_LABEL}={app.id}")]
        for at in range(0, len(logs), DELETES_PER_TXN_MAX):
            await client.delete(*logs[at : at + DELETES_PER_TXN_MAX])


class App:
    """The blocking form of AsyncApp, which is its `aio`."""

    def __init__(self, name: str, router: Router, attach: Callable[[], None]) -> None:
        self.name = name
        self.aio = AsyncApp(name, router, attach)
        self._attach = attach

    def __repr__(self) -> str:
        return f"<App {self.name}>"

    def shards(self) -> list[str]:
        """The shards' ids, in the order of their journals' names."""
        return shared_loop().run(self.aio.shards())

    def status(self) -> list[ShardStatus]:
        return shared_loop().run(self.aio.status())

    def wait(self, read_through: Offsets | None = None, *, timeout_s: float = TIMEOUT_S) -> None:
        """Wait until every primary has committed those offsets, and its standbys are ready."""
        self._attach()  # Ray wants its first call on the main thread.
        shared_loop().run(self.aio.wait(read_through, timeout_s=timeout_s))

    def progress(self, *, timeout_s: float = TIMEOUT_S) -> dict[str, int]:
        """The committed offset in each source journal."""
        self._attach()
        return shared_loop().run(self.aio.progress(timeout_s=timeout_s))

    def query(self, key: object, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a query on the shard for `key`. Also takes `read_through` and `timeout_s`."""
        self._attach()
        return shared_loop().run(self.aio.query(key, method, *args, **kwargs))

    def query_all(self, method: str, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Call a query on every shard. Also takes `read_through` and `timeout_s`."""
        self._attach()
        return shared_loop().run(self.aio.query_all(method, *args, **kwargs))

    def remove(self) -> None:
        """Stop the application and forget its state. Its logs' files stay in the store."""
        shared_loop().run(self.aio.remove())


def check_query(app: AppSpec, method: str) -> None:
    if method not in app.code.queries:
        queries = ", ".join(app.code.queries)
        remedy = f"choose from {queries}" if queries else "mark a method with @tidings.query"
        raise NotFoundError(f"{app.code.consumer} has no query {quote(method)}: {remedy}")


async def _gather(calls: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first error cancels the rest, and is raised as itself."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
