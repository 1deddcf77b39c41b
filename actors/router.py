"""Finding a shard's primary through etcd, and calling it through Ray, across fail-overs."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Final

from ..allocator.etcd import Etcd
from ..allocator.records import Keys, decode_assignment
from ..client.core import AsyncClient
from ..consumer.sources import find_sources
from ..consumer.specs import AppSpec
from ..consumer.status import current_report, read_app, read_placement, shard_statuses
from ..protocol.errors import (
    InvalidError,
    NotFoundError,
    NotPrimaryError,
    QueryError,
    TidingsError,
    UnavailableError,
)
from ..protocol.names import quote
from ..runtime.settings import RAY_NAMESPACE

POLL_S: Final = 0.05
RECHECK_S: Final = 0.5  # How often a slow call asks whether its process still leads.
REACH_S: Final = 2.0
HANDLES_KEPT_MAX: Final = 4096

Offsets = Mapping[str, int]


class _MovedError(Exception):
    """The process called is not, or no longer, the shard's primary."""


class _DiedError(_MovedError):
    """It died before it answered."""


class Router:
    """Use it on the client's loop, once this process is attached to Ray."""

    def __init__(self, etcd: Etcd, client: AsyncClient) -> None:
        self.etcd, self.client = etcd, client
        self._handles: dict[str, Any] = {}  # By actor name, which is never used twice.

    async def shard_ids(self, app: AppSpec) -> list[str]:
        """From the journals, so that one just created counts before its shard has been made."""
        return [f"{app.name}/{spec.name}" for spec in await find_sources(self.client, app.sources)]

    async def app_of(self, shard: str) -> AppSpec:
        if not isinstance(shard, str) or "/" not in shard:
            raise InvalidError(f"{quote(shard)} is not a shard's id: give APPLICATION/JOURNAL")
        app = await read_app(self.etcd, shard.partition("/")[0])
        if await self.etcd.get(Keys(app.prefix).item(shard)) is None:
            ids = await self.shard_ids(app)
            if shard not in ids:
                known = f"such as {ids[0]}" if ids else "and there is none yet"
                raise NotFoundError(
                    f"there is no shard {quote(shard)}: {app.name} has one for each journal that "
                    f"matches {app.sources!r}, {known}"
                )
        return app

    async def primary(self, app: AppSpec, shard: str, read_through: Offsets | None) -> Any:
        """The handle of a primary that answers queries, and has committed those offsets."""
        offsets = _checked(read_through)
        if offsets and shard.partition("/")[2] not in offsets:
            await self._require_source(app, offsets)
        while True:
            with contextlib.suppress(_MovedError):
                actor = await self._primary_actor(app, shard)
                if await self._call(app, shard, actor, "tidings_reach", (offsets, REACH_S), {}):
                    return await self._handle(actor)
            await asyncio.sleep(POLL_S)
            app = await self.app_of(shard)

    async def call(
        self,
        app: AppSpec,
        shard: str,
        method: str,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
        read_through: Offsets | None = None,
    ) -> Any:
        # Any later primary has what this one committed, so the wait need not be repeated.
        if read_through is not None:
            await self.primary(app, shard, read_through)
        died: set[str] = set()
        while True:
            try:
                actor = await self._primary_actor(app, shard)
                return await self._call(app, shard, actor, method, args, kwargs or {})
            except _DiedError:
                died.add(actor)
                if len(died) > 1 and method in app.code.queries:
                    raise QueryError(
                        f"two processes of shard {shard} died while running {method}, so it is "
                        "not sent again. Look for a crash in it, or a lack of memory"
                    ) from None
            except _MovedError:
                pass
            await asyncio.sleep(POLL_S)
            await self.primary(app := await self.app_of(shard), shard, None)

    @contextlib.asynccontextmanager
    async def deadline(self, name: str, timeout_s: float) -> AsyncIterator[None]:
        """Bound the time, and on running out say what the application's shards were doing."""
        if not isinstance(timeout_s, int | float) or not 0 < timeout_s < math.inf:
            raise InvalidError(f"a timeout of {quote(timeout_s)} is not allowed: give seconds")
        try:
            async with asyncio.timeout(timeout_s):
                yield
        except TimeoutError:
            raise UnavailableError(
                f"application {name} did not get there within {timeout_s:g} s"
                f"{await self._trouble(name)}. Allow longer, or see `tidings shards list --lag`"
            ) from None

    async def _require_source(self, app: AppSpec, offsets: Offsets) -> None:
        if not {f"{app.name}/{name}" for name in offsets} & set(await self.shard_ids(app)):
            raise InvalidError(
                f"read_through names {quote(min(offsets))}, and no journal that {app.name} reads "
                f"({app.sources}): pass what a publish to those returned"
            )

    async def _trouble(self, name: str) -> str:
        with contextlib.suppress(TidingsError):
            app = await read_app(self.etcd, name)
            for shard in shard_statuses(app, await read_placement(self.etcd, app)):
                if shard.primary is None:
                    return f": shard {shard.id} has no primary"
                for replica in shard.replicas:
                    if replica.state != ("primary" if replica.primary else "standby"):
                        cause = f" ({replica.error})" if replica.error else ""
                        return (
                            f": shard {shard.id} on {replica.broker} is in {replica.state}{cause}"
                        )
        return ""

    async def _primary_actor(self, app: AppSpec, shard: str) -> str:
        prefix = Keys(app.prefix).assignment(shard, "")
        for entry in (await self.etcd.range(prefix))[0]:
            assignment = decode_assignment(shard, entry.key.removeprefix(prefix), entry)
            if assignment.primary and (actor := current_report(app, assignment).actor):
                return actor
        raise _MovedError

    async def _handle(self, actor: str) -> Any:
        import ray

        if (handle := self._handles.get(actor)) is None:
            get_actor: Callable[..., Any] = ray.get_actor
            try:
                handle = await asyncio.to_thread(get_actor, actor, RAY_NAMESPACE)
            except (ValueError, ray.exceptions.RayError):
                raise _MovedError from None
            if len(self._handles) >= HANDLES_KEPT_MAX:
                self._handles.clear()
            self._handles[actor] = handle
        return handle

    async def _call(
        self,
        app: AppSpec,
        shard: str,
        actor: str,
        method: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Any:
        from ray.exceptions import RayError, RayTaskError

        handle = await self._handle(actor)
        answer = asyncio.ensure_future(getattr(handle, method).remote(*args, **kwargs))
        try:
            # A paused process never answers, and Ray takes minutes to say so.
            while not (await asyncio.wait([answer], timeout=RECHECK_S))[0]:
                if await self._primary_actor(app, shard) != actor:
                    raise _MovedError
            return answer.result()
        except RayTaskError as error:
            if isinstance(error.cause, NotPrimaryError):
                raise _MovedError from None
            if isinstance(error.cause, TidingsError):
                raise error.cause from None
            raise
        except RayError:
            self._handles.pop(actor, None)
            raise _DiedError from None
        finally:
            answer.cancel()

    def forget_handles(self) -> None:
        self._handles = {}


def _checked(read_through: Offsets | None) -> dict[str, int]:
    if read_through is None:
        return {}
    if not isinstance(read_through, Mapping) or not all(
        isinstance(name, str) and isinstance(offset, int) for name, offset in read_through.items()
    ):
        raise InvalidError(
            f"read_through must map journals to offsets, not be {quote(read_through)}: "
            "pass what publish returned"
        )
    return dict(read_through)
