"""The names under which stored values record their classes, and the way back from a name.

Stored bytes choose no code to run: a name finds only a class that state can hold, in a module that
is imported already or is the consumer's own.
"""

import importlib
import sys
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Final

from .kinds import form_of

# The homes of classes that `form_of` knows, which a program may hold without importing them.
_KNOWN: Final = frozenset(
    {"fractions", "ipaddress", "pathlib", "pydantic.networks", "pydantic.types"}
)


class Classes:
    """A class is looked for in its module and then in the consumer's, so files can be renamed."""

    def __init__(self, consumer: type | None) -> None:
        self._home = consumer.__module__ if consumer else ""
        # Such a consumer runs only under a Driver, whose state does not outlive the process.
        self._takes_local = consumer is None or "<locals>" in consumer.__qualname__
        self._imported = frozenset(sys.modules if consumer else ())  # As after a restart.
        self._names: dict[type, str] = {}
        self._found: dict[str, type] = {}

    def name(self, kind: type) -> str:
        if kind not in self._names:
            name = f"{kind.__module__}:{kind.__qualname__}"
            if self._takes_local:
                self._found.setdefault(name, kind)
            elif kind.__module__ not in self._imported and not self._may_import(kind.__module__):
                raise TypeError(
                    f"another process would not have the class {kind.__qualname__}: import "
                    f"{kind.__module__} at the top of the consumer's file"
                )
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
            if module not in sys.modules and self._may_import(module):
                with suppress(ImportError):
                    importlib.import_module(module)
            if not (kind := _member(module, path) or _member(self._home, path)):
                return None
            form_of(kind)  # Raises unless state can hold one.
            self._found[name] = kind
        return self._found[name]

    def _may_import(self, module: str) -> bool:
        if module in _KNOWN:
            return True
        if not (file := getattr(sys.modules.get(self._home), "__file__", None)):
            return False
        path = Path(file).absolute()
        root = path.parents[self._home.count(".") + (path.stem == "__init__")]
        top = module.partition(".")[0]
        if root.name in ("site-packages", "dist-packages"):
            return top == self._home.partition(".")[0]
        return top.isidentifier() and PathFinder.find_spec(top, [str(root)]) is not None


def _member(module: str, path: str) -> type | None:
    found: Any = sys.modules.get(module)
    for name in path.split("."):  # Not getattr, with which a module may import another.
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, type) else None
