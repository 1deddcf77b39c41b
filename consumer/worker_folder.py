"""A Worker's folder. Through it a broker starts and stops the Worker with neither Ray nor etcd."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Self

from ..protocol.errors import ConflictError
from ..runtime.settings import Settings


class WorkerFolder:
    def __init__(self, settings: Settings, app_id: str) -> None:
        self.app_id = app_id
        self.path = Path(settings.directory, "apps", app_id)
        self.shards = self.path / "shards"

    @classmethod
    def all(cls, settings: Settings) -> list[Self]:
        return [cls(settings, path.name) for path in Path(settings.directory).glob("apps/*")]

    def order(self) -> str:
        """What the Worker is to do: `run`, `drain`, or with no order, exit."""
        try:
            return (self.path / "order").read_text()
        except FileNotFoundError:
            return ""

    def give(self, order: Literal["run", "drain", ""]) -> None:
        if not order:
            (self.path / "order").unlink(missing_ok=True)
            return
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / "order.new").write_text(order)
        (self.path / "order.new").replace(self.path / "order")

    @contextmanager
    def occupy(self) -> Iterator[None]:
        """Be the folder's one Worker. The lock goes with the process, however that ends."""
        with (self.path / "claim").open("w") as claim, (self.path / "pid").open("a") as pid:
            try:
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConflictError(f"another Worker is using {self.path}") from None
            pid.truncate(0)
            pid.write(str(os.getpid()))
            pid.flush()
            fcntl.flock(pid, fcntl.LOCK_EX)  # This may wait out a glance by `occupant`.
            yield

    def occupant(self) -> int | None:
        """The pid of the Worker that is alive here."""
        try:
            with (self.path / "pid").open() as pid:
                try:
                    fcntl.flock(pid, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return int(pid.read())
        except FileNotFoundError:
            pass
        return None
