"""`tidings status`."""

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ..protocol.errors import NotFoundError
from .common import Address, find_address

if TYPE_CHECKING:
    from ..cluster.status import Status

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, for scripts.")]


def status(
    address: Address = None,
    dir: Annotated[
        str | None, typer.Option("--dir", metavar="FOLDER", help="A local cluster's folder.")
    ] = None,
    as_json: Json = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 1 if there is a warning.")] = False,
) -> None:
    """Show the brokers by zone, and what needs attention."""
    from ..cluster.discovery import live_run
    from ..cluster.folder import Folder
    from ..cluster.status import status_of

    if dir is None:
        found = status_of(find_address(address), None)
    elif address is not None:
        raise typer.BadParameter("give --dir or --address, not both")
    elif run := live_run(folder := Folder(dir)):
        found = status_of(run.address, folder)
    else:
        raise NotFoundError(f"no cluster is running in {folder.path}. Start it with `tidings up`.")
    show(found, as_json)
    if check and found.warnings:
        raise typer.Exit(1)


def warn(warning: str) -> None:
    sys.stdout.flush()
    print(f"warning: {warning}", file=sys.stderr)


def show(found: "Status", as_json: bool) -> None:
    if as_json:
        print(json.dumps(found.as_json()))
    else:
        shards = {row["id"] for row in found.processes if row["role"] == "shard"}
        print(f"address   {found.address}\nstore     {found.store}")
        print(f"journals  {found.journals}\nshards    {len(shards)}\n")
        rows = [("ZONE", "BROKER", "ENDPOINT", "PID", "REPLICAS", "PRIMARIES", "STATE")]
        for each in found.brokers:
            numbers = str(each.pid), str(each.replicas), str(each.primaries)
            state = "draining" if each.exiting else "up"
            rows.append((each.zone, each.name, each.grpc, *numbers, state))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    for warning in found.warnings:
        warn(warning)
