"""etcd's data model as plain values, and a local copy of some of its keys. No I/O."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final

from msgspec import Struct

# etcd's defaults are 128 checks, 128 operations and 1.5 MiB, so these suit any server.
TXN_OPS_MAX: Final = 128
TXN_BYTES_MAX: Final = 1 << 20


class KeyValue(Struct, frozen=True, gc=False):
    key: str
    value: bytes
    create_revision: int
    mod_revision: int
    lease: int = 0


class Check(Struct, frozen=True, gc=False):
    """Holds if the key has each revision that is given. Revision 0 means that it is absent."""

    key: str
    mod_revision: int | None = None
    create_revision: int | None = None


class Unwritten(Struct, frozen=True, gc=False):
    """Holds if no key now under `prefix` was written after `revision`. It sees no deletions."""

    prefix: str
    revision: int


class Put(Struct, frozen=True, gc=False):
    key: str
    value: bytes
    lease: int = 0


class Delete(Struct, frozen=True, gc=False):
    key: str
    prefix: bool = False


class Txn(Struct, frozen=True):
    """All of `ops` in one revision if every check holds, else nothing."""

    checks: tuple[Check | Unwritten, ...]
    ops: tuple[Put | Delete, ...]


class Outcome(Struct, frozen=True):
    succeeded: bool
    revision: int
    found: tuple[KeyValue, ...] = ()  # The `otherwise` keys that exist, read if a check failed.


class Event(Struct, frozen=True, gc=False):
    key: str
    before: KeyValue | None
    after: KeyValue | None


class Write(Struct, frozen=True, gc=False):
    """An entry of etcd's history. `after` is None for a deletion."""

    revision: int
    key: str
    after: KeyValue | None


class Keyspace:
    """Keys as they were at `revision`. `Mirror` feeds one from etcd, and a simulator by hand."""

    def __init__(self) -> None:
        self.revision = 0
        self._entries: dict[str, KeyValue] = {}
        self._observers: list[Callable[[Sequence[Event]], None]] = []

    def get(self, key: str) -> KeyValue | None:
        return self._entries.get(key)

    def __iter__(self) -> Iterator[KeyValue]:
        return iter(self._entries.values())

    def count(self) -> int:
        return len(self._entries)

    def observe(self, callback: Callable[[Sequence[Event]], None]) -> Callable[[], None]:
        """Call back after each later batch, in order of registration. Returns the way to stop."""
        self._observers.append(callback)
        return lambda: self._observers.remove(callback)

    def apply(self, writes: Iterable[Write]) -> None:
        """Take in whole revisions, in order. Those already seen are ignored."""
        seen = self.revision
        events = []
        for write in writes:
            if write.revision <= seen:
                continue
            self.revision = write.revision
            before = self._entries.get(write.key)
            if write.after is not None:
                self._entries[write.key] = write.after
            elif self._entries.pop(write.key, None) is None:
                continue
            events.append(Event(write.key, before, write.after))
        self._notify(events)

    def replace(self, entries: Iterable[KeyValue], revision: int) -> None:
        """Become a full listing, even an older one. Observers hear only of the differences."""
        old, new = self._entries, {entry.key: entry for entry in entries}
        events = [Event(key, entry, None) for key, entry in old.items() if key not in new]
        for key, entry in new.items():
            if (before := old.get(key)) != entry:
                events.append(Event(key, before, entry))
        self._entries, self.revision = new, revision
        self._notify(events)

    def _notify(self, events: Sequence[Event]) -> None:
        if events:
            for observer in tuple(self._observers):
                observer(events)


def pack(parts: Iterable[Txn], guard: tuple[Check, ...] = ()) -> list[Txn]:
    """Join parts, in order, into transactions that etcd accepts. Each also checks `guard`."""
    packed = []
    checks: list[Check | Unwritten] = [*guard]
    ops: list[Put | Delete] = []
    size = 0
    for part in parts:
        # An estimate: a check names at most two keys, none much longer than those written.
        part_size = sum(len(op.key) + (len(op.value) if type(op) is Put else 0) for op in part.ops)
        part_size += 2 * len(part.checks) * len(part.ops[0].key)
        if ops and (
            len(checks) + len(part.checks) > TXN_OPS_MAX
            or len(ops) + len(part.ops) > TXN_OPS_MAX
            or size + part_size > TXN_BYTES_MAX
        ):
            packed.append(Txn(tuple(checks), tuple(ops)))
            checks, ops, size = [*guard], [], 0
        checks += part.checks
        ops += part.ops
        size += part_size
    if ops:
        packed.append(Txn(tuple(checks), tuple(ops)))
    return packed
