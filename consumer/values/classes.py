"""The names under which stored values record their classes, and the way back from a name."""

import functools
import importlib
import sys
from typing import Any

from .kinds import form_of


class Classes:
    """A class is looked for in its module and then in the consumer's, so files can be renamed."""

    def __init__(self, consumer: type | None) -> None:
        self._home = consumer.__module__ if consumer else ""
        # Such a consumer runs only under a Driver, whose state does not outlive the process.
        self._takes_local = consumer is None or "<locals>" in consumer.__qualname__
        self._names: dict[type, str] = {}
        self._found: dict[str, type] = {}

    def name(self, kind: type) -> str:
        if kind not in self._names:
            name = f"{kind.__module__}:{kind.__qualname__}"
            if self._takes_local:
                self._found.setdefault(name, kind)
            if self.find(name) is not kind:
                raise TypeError(
                    f"another process could not find the class {kind.__qualname__}: define it at "
                    "the top level of its file, under that name"
                )
            self._names[kind] = name
        return self._names[kind]

    def find(self, name: str) -> Any:
        """None if the code no longer has it."""
        if name not in self._found:
            module, _, path = name.partition(":")
            if not (kind := _member(module, path) or _member(self._home, path)):
                return None
            form_of(kind)  # Stored bytes must not make an instance of just any class.
            self._found[name] = kind
        return self._found[name]


def _member(module: str, path: str) -> type | None:
    try:
        within = sys.modules.get(module) or importlib.import_module(module)
        found = functools.reduce(getattr, path.split("."), within)
    except (ImportError, AttributeError, ValueError):
        return None
    return found if isinstance(found, type) else None
