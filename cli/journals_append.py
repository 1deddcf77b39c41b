"""`journals append`. The input is read on the main thread, where Ctrl-C can interrupt it."""

import random
from collections.abc import Callable, Iterator, Sequence
from io import BufferedReader
from typing import Final

from ..client.blocking import Client
from ..protocol.errors import InvalidError, NotAllowedError, TidingsError
from ..protocol.frames import APPEND_BYTES_MAX
from ..protocol.labels import label_value
from ..protocol.routes import Journal
from .journals_common import for_each, opened_input, tell, warn
from .journals_input import Batch, Mapping, fixed_records, line_records, map_records, split_lines

BLOCK_BYTES: Final = 4 << 20

Warn = Callable[[str], None]


def append(
    address: str, selector: str, path: str, framing: str, mapping: Mapping, base64: bool
) -> None:
    with opened_input(path) as file, Client(address) as client:
        journals = client.select(selector)
        for journal in journals:
            if not journal.spec.writable and mapping != "direct":
                raise NotAllowedError(
                    f"journal {journal.name} is read-only, and nothing was appended: change its "
                    f"flags, or leave it out with `name!={journal.name}`"
                )
        names = [journal.name for journal in journals]
        if framing == "none":
            _append_whole(client, random.choice(names), file)
            return
        keyed, content_type = mapping != "random", _declared_type(journals)

        def batches(warn: Warn) -> Iterator[Batch]:
            blocks = iter(lambda: file.read1(BLOCK_BYTES), b"")
            if framing == "fixed":
                return fixed_records(blocks, keyed=keyed)
            return line_records(
                split_lines(blocks), content_type, warn, keyed=keyed, encoded=base64
            )

        unit = "frame" if framing == "fixed" else "line"
        _append_records(client, file, batches, names, mapping, unit)


def _declared_type(journals: Sequence[Journal]) -> str:
    """The content type that all are labelled with. Without that promise, any line will do."""
    types = {label_value(journal.spec.labels, "content-type") for journal in journals}
    return types.pop() if len(types) == 1 else ""


def _append_whole(client: Client, name: str, file: BufferedReader) -> None:
    content = file.read(APPEND_BYTES_MAX + 1)
    if len(content) > APPEND_BYTES_MAX:
        raise InvalidError(
            f"one append is at most {APPEND_BYTES_MAX >> 20} MiB, and nothing was appended: "
            "send records with --framing lines or fixed"
        )
    appended = client.append(name, content)
    tell(f"{name}: appended offsets {appended.begin} to {appended.end}")


def _append_records(
    client: Client,
    file: BufferedReader,
    batches: Callable[[Warn], Iterator[Batch]],
    names: Sequence[str],
    mapping: Mapping,
    unit: str,
) -> None:
    count = done = sent = 0
    try:
        if file.seekable():  # A file is checked whole first. A pipe cannot be.
            start = file.tell()
            for batch in batches(lambda _: None):
                if mapping == "direct":
                    map_records(batch, names, mapping)
            file.seek(start)
        for batch in batches(warn):
            contents = map_records(batch, names, mapping)
            sent = batch.through
            client.run(_append_each(client, contents))
            count, done = count + len(batch.records), sent
    except TidingsError as error:
        outcome = f"{unit}s 1 to {done} were appended" if done else "nothing was appended"
        if sent > done:
            before = f"{outcome}; " if done else ""
            outcome = f"{before}any of {unit}s {done + 1} to {sent} may have been appended"
        raise TidingsError(f"{error} ({outcome})") from error
    tell(f"records appended: {count}")


async def _append_each(client: Client, contents: dict[str, bytes]) -> None:
    await for_each(list(contents), lambda name: client.core.append(name, contents[name]))
