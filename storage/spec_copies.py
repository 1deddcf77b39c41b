"""Copies of specs in a store, so that it describes itself to a reader with no cluster."""

import contextlib
from collections.abc import Iterator
from typing import Final

from ..protocol.errors import InvalidError, NotFoundError
from ..protocol.fragments import object_name, parse_key
from ..protocol.names import RESERVED_FOLDER
from ..protocol.specs import SPEC_BYTES_MAX, JournalSpec, decode_spec, encode_spec, within
from .interface import Entry
from .stores import open_store

SPECS: Final = f"{RESERVED_FOLDER}/specs/"


def write_copy(spec: JournalSpec) -> None:
    store, content = open_store(spec.fragment.stores[0]), encode_spec(spec)
    key = SPECS + object_name(spec.name)
    with contextlib.suppress(NotFoundError), store.get(key) as file:
        if file.read(len(content) + 1) == content:
            return
    store.put(key, content)


def list_copies(store: str) -> list[Entry]:
    return list(open_store(store).list(SPECS))


def read_copy(store: str, key: str) -> JournalSpec:
    with open_store(store).get(key) as file, within(f"{key} in {store}"):
        spec = decode_spec(file.read(SPEC_BYTES_MAX))
        if key != SPECS + object_name(spec.name):
            raise InvalidError("it holds another journal's spec: delete it")
    return spec


def scan_names(store: str) -> Iterator[str]:
    """The journal of each fragment, for a store with no copies, such as one that Gazette wrote."""
    for entry in open_store(store).list(""):
        levels = entry.key.split("/")[:-1]
        depth = next((at for at, level in enumerate(levels) if at and "=" in level), len(levels))
        name = "/".join(levels[:depth])
        if name and levels[0] != RESERVED_FOLDER and parse_key(name, entry.key):
            yield name
