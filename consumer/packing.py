"""Finding the source files that a consumer needs: its own, and the local ones that they import."""

import ast
import codecs
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Final

from ..protocol.errors import InvalidError
from ..protocol.names import quote
from .bundles import Bundle
from .shape import shape_of

BUNDLE_BYTES_MAX: Final = 32 << 20
RENAMED_SCRIPT: Final = "consumer_script"

# Shards have these already, and a bundle must not shadow them.
_PROVIDED: Final = sys.stdlib_module_names | {"tidings", "ray", "msgspec", "__main__"}


def pack(consumer: object, requirements: Sequence[str] | str | os.PathLike[str] = ()) -> Bundle:
    """Bundle a class, or the text `FILE:Class`. None of the user's code is run.

    `requirements` lists pip requirements, or is the path of a file that does.
    """
    if requirements:
        raise InvalidError("requirements are not shipped yet: install them on every node")
    return _pack_file(consumer) if isinstance(consumer, str) else _pack_class(consumer)


def _pack_file(reference: str) -> Bundle:
    file, _, name = reference.rpartition(":")
    if not file or not all(part.isidentifier() for part in name.split(".")):
        raise InvalidError(
            f"{quote(reference)} does not name a consumer: give FILE:Class, as in app.py:WordCount"
        )
    path = Path(file).expanduser().absolute()
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    if root != path.parent:
        # It runs as a module of its package if it imports from there, and otherwise as a script.
        parts = path.relative_to(root).with_suffix("").parts
        if any(found[0] == parts[0] for found in _imports(_parse(path)[1], parts[:-1])):
            return _gather(root, path, parts, name)
    return _pack_script(path, name)


def _pack_class(consumer: object) -> Bundle:
    kind = shape_of(consumer).consumer
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    if module is None or not file or not Path(file).is_file():
        raise InvalidError(
            f"{kind.__name__} is not defined in a file, so shards cannot load it: "
            "save it in a .py file, and import it from there"
        )
    if "<locals>" in kind.__qualname__:
        raise InvalidError(
            f"{kind.__name__} is defined inside a function, so shards cannot load it: "
            "move it to the top level of its file"
        )
    path = Path(file).absolute()
    if kind.__module__ == "__main__":
        _require_guard(module, path)
    parts = tuple(module.__spec__.name.split(".")) if module.__spec__ else ()
    if path.name == "__init__.py":
        parts += ("__init__",)
    if len(parts) > 1 and path.with_suffix("").parts[-len(parts) :] == parts:
        return _gather(path.parents[len(parts) - 1], path, parts, kind.__qualname__)
    return _pack_script(path.resolve(), kind.__qualname__)


def _pack_script(path: Path, consumer: str) -> Bundle:
    usable = path.stem.isidentifier() and path.stem not in _PROVIDED
    return _gather(path.parent, path, (path.stem if usable else RENAMED_SCRIPT,), consumer)


def _require_guard(main: ModuleType, path: Path) -> None:
    """Shards import the script, so the statement that is submitting must not run on import."""
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is vars(main) and frame.f_code.co_name == "<module>"):
        frame = frame.f_back
    if frame is None:
        return  # Another thread is submitting.
    for statement in _parse(path)[1].body:
        running = statement.lineno <= frame.f_lineno <= (statement.end_lineno or 0)
        guard = isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
        if running and not guard:
            raise InvalidError(
                f"every shard imports {path.name}, and would run its line {statement.lineno} "
                'again: put the code that uses the cluster under `if __name__ == "__main__":`'
            )


def _gather(root: Path, entry: Path, parts: tuple[str, ...], consumer: str) -> Bundle:
    # Beside an installed module lie other people's, which are dependencies and not its own files.
    installed = {sysconfig.get_path("purelib"), site.getusersitepackages(), *site.getsitepackages()}
    only = parts[0] if str(root) in installed else None
    files: dict[str, bytes] = {}
    size = 0
    waiting = [(entry, parts), *_locate(root, parts[:-1])]
    while waiting:
        path, module = waiting.pop()
        if (name := "/".join(module) + ".py") in files:
            continue
        files[name], tree = _parse(path)
        size += len(files[name])
        if size > BUNDLE_BYTES_MAX:
            raise _too_large(entry)
        for imported in _imports(tree, module[:-1]):
            if imported[0] not in _PROVIDED and only in (None, imported[0]):
                waiting.extend(_locate(root, imported))
    module_name = ".".join(parts).removesuffix(".__init__")
    return Bundle(module_name, consumer, dict(sorted(files.items())))


def _locate(root: Path, module: tuple[str, ...]) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The files under `root` that importing `module` runs."""
    for count in range(1, len(module) + 1):
        for parts in ((*module[:count], "__init__"), module[:count]):
            if (path := root / ("/".join(parts) + ".py")).is_file():
                yield path, parts
                break


def _imports(tree: ast.Module, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Every module that the code may import, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            base += tuple(node.module.split(".")) if node.module else ()
            yield from ((*base, alias.name) for alias in node.names)


def _parse(path: Path) -> tuple[bytes, ast.Module]:
    try:
        with path.open("rb") as file:
            source = file.read(BUNDLE_BYTES_MAX + 1)
    except OSError as error:
        raise InvalidError(f"cannot read {path}: {error.strerror}. Check the path") from None
    if len(source) > BUNDLE_BYTES_MAX:
        raise _too_large(path)
    try:
        if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            source = source.decode("utf-16").encode()
        return source, ast.parse(source, str(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InvalidError(f"{path} is not valid Python: {error}. Correct the file") from None


def _too_large(path: Path) -> InvalidError:
    return InvalidError(
        f"{path} and its local imports are over {BUNDLE_BYTES_MAX >> 20} MiB: "
        "install the large parts on the nodes as a package"
    )
