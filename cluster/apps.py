"""Submitting applications, and reaching their shards. Every call blocks, and is thread-safe."""

import secrets
from collections.abc import Callable
from typing import Any

from ..actors.router import Offsets, Router
from ..allocator.etcd import Check, Put
from ..client.backwards import last_offset_of
from ..client.blocking import Client
from ..consumer.api import Consumer
from ..consumer.bundles import upload
from ..consumer.packing import pack
from ..consumer.sources import find_sources, match_shards
from ..consumer.specs import APPS_PREFIX, AppSpec, Code, decode_app, validate_app
from ..consumer.status import ShardStatus, list_processes, read_app, read_apps
from ..consumer.versioned import encode_versioned
from ..protocol.errors import ConflictError, InvalidError
from ..protocol.framing import framing_for
from ..protocol.labels import Selector, as_selector
from ..protocol.records import RECORD_BYTES_MAX
from ..protocol.routes import ClusterInfo
from .apps_app import TIMEOUT_S, App, AsyncApp, check_query
from .apps_trial import try_bundle
from .etcd_access import open_etcd

__all__ = ["App", "Apps", "AsyncApp", "ShardStatus"]


class Apps:
    def __init__(self, info: ClusterInfo, client: Client, attach_ray: Callable[[], str]) -> None:
        self._store, self._client, self._attach_ray = info.store, client, attach_ray
        self._etcd = open_etcd(info)
        self._router = Router(self._etcd, client.core)
        self._generation = ""

    def submit(
        self,
        consumer: type[Consumer[Any]] | str,
        *,
        name: str,
        sources: Selector | str,
        hot_standbys: int = 0,
    ) -> App:
        """Run a consumer class, or `FILE:Class`, on every journal that matches, now or later.

        It returns before the shards are up. A name in use gets the new code, and keeps its state.
        """
        validate_app(name, hot_standbys)
        if not (selector := str(as_selector(sources))):
            raise InvalidError("sources is empty, which would match every journal: give a selector")
        bundle = pack(consumer)
        for source in self._client.run(find_sources(self._client.core, selector)):
            framing_for(source)
        queries = try_bundle(bundle)
        code = Code(self._store, upload(self._store, bundle), bundle.consumer, queries)
        self._client.run(self._store_spec(name, selector, hot_standbys, code))
        return App(name, self._router, self._attach)

    async def _store_spec(self, name: str, sources: str, hot_standbys: int, code: Code) -> None:
        key = APPS_PREFIX + name
        stored = await self._etcd.get(key)
        id = decode_app(stored.value).id if stored else f"{name}-{secrets.token_hex(4)}"
        value = encode_versioned(AppSpec(name, id, sources, hot_standbys, code))
        if not stored or stored.value != value:
            unchanged = Check(key, mod_revision=stored.mod_revision if stored else 0)
            if not (await self._etcd.txn([unchanged], [Put(key, value)])).succeeded:
                raise ConflictError(f"someone else submitted {name} at the same time: try again")
        await match_shards(self._etcd, self._client.core, key)

    def names(self) -> list[str]:
        return [app.name for app in self._client.run(read_apps(self._etcd))]

    def app(self, name: str) -> App:
        self._client.run(read_app(self._etcd, name))
        return App(name, self._router, self._attach)

    def shard(
        self, id: str, read_through: Offsets | None = None, *, timeout_s: float = TIMEOUT_S
    ) -> Any:
        """The Ray handle of the shard's primary, once that has committed those offsets."""
        app = self._client.run(self._router.app_of(id))
        self._attach()

        async def find() -> Any:
            async with self._router.deadline(app.name, timeout_s):
                return await self._router.primary(app, id, read_through)

        return self._client.run(find())

    def query_fresh(self, id: str, method: str, *args: Any, timeout_s: float = TIMEOUT_S) -> Any:
        """Call a query once the shard has committed all that its source holds now."""
        app = self._client.run(self._router.app_of(id))
        check_query(app, method)
        source = id.partition("/")[2]
        head = self._client.head(source)
        if framing_for(self._client.journal(source).spec).ends_in_newline:
            search = last_offset_of(self._client.core, source, b"\n", head, head - RECORD_BYTES_MAX)
            head = self._client.run(search) + 1  # No shard can pass an unfinished line.
        heads = {source: head}
        self._attach()

        async def call() -> Any:
            async with self._router.deadline(app.name, timeout_s):
                return await self._router.call(app, id, method, args, read_through=heads)

        return self._client.run(call())

    def processes(self) -> list[dict[str, Any]]:
        return self._client.run(list_processes(self._etcd))

    def close(self) -> None:
        self._router.forget_handles()
        self._client.run(self._etcd.close())

    def _attach(self) -> None:
        if (generation := self._attach_ray()) != self._generation:
            self._generation = generation
            self._router.forget_handles()
