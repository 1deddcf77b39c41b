"""Submitting applications, and reaching their shards."""

from collections.abc import Callable, Mapping
from typing import Any

from ..consumer.api import Consumer


class App:
    name: str

    def shards(self) -> list[str]:
        raise NotImplementedError

    def wait(
        self, read_through: Mapping[str, int] | None = None, *, timeout_s: float = 120
    ) -> None:
        raise NotImplementedError

    def query(self, key: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def query_all(self, method: str, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        raise NotImplementedError


class Apps:
    def __init__(self, info: Any, client: Any, attach_ray: Callable[[], None]) -> None:
        pass

    def submit(
        self, consumer: type[Consumer[Any]] | str, *, name: str, sources: str, hot_standbys: int = 0
    ) -> App:
        raise NotImplementedError

    def app(self, name: str) -> App:
        raise NotImplementedError

    def shard(
        self, id: str, read_through: Mapping[str, int] | None = None, *, timeout_s: float = 120
    ) -> Any:
        raise NotImplementedError

    def processes(self) -> list[dict[str, Any]]:
        return []

    def close(self) -> None:
        pass
