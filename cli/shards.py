"""`tidings shards`: see how shards are doing, and query them."""

import contextlib
import re
import sys
import textwrap
from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, Final

import msgspec
import typer

from ..protocol.errors import InvalidError, NotFoundError, ShardFailedError, UnavailableError
from .common import Address
from .journals_common import table, warn

if TYPE_CHECKING:
    from ..client.blocking import Client
    from ..cluster.apps import App, Apps, ShardStatus

LAG_WAIT_S: Final = 10.0

_CONTROL: Final = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")

app = typer.Typer(no_args_is_help=True, help="List and query the shards of applications.")


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    YAML = "yaml"


@app.command("list")
def list_shards(
    selector: Annotated[
        str, typer.Option("--selector", "-l", help="Over the labels id, app and source.")
    ] = "",
    format: Annotated[
        Format, typer.Option("--format", "-o", help="json prints one shard a line.")
    ] = Format.TABLE,
    primary: Annotated[bool, typer.Option("--primary", "-p", help="Show its broker.")] = False,
    replicas: Annotated[bool, typer.Option("--replicas", "-r", help="Show the standbys.")] = False,
    rf: Annotated[bool, typer.Option("--rf", help="Show how many replicas it wants.")] = False,
    lag: Annotated[bool, typer.Option("--lag", help="Show the bytes left to read.")] = False,
    address: Address = None,
) -> None:
    """Show each shard's state, and the cause of any failure."""
    from ..protocol.labels import Selector

    wanted = Selector.parse(selector)
    shards: list[ShardStatus] = []
    lags: dict[str, int] = {}
    with _connected(address) as (apps, client):
        for name in apps.names():
            with contextlib.suppress(NotFoundError):  # It has just been removed.
                application = apps.app(name)
                chosen = [each for each in application.status() if wanted.matches(_labels(each))]
                shards += chosen
                if lag and chosen:
                    lags |= _lags(application, chosen, client)

    if format != Format.TABLE:
        _print_records(shards, lags if lag else None, format)
        return
    shown = (True, True, rf, primary, replicas, lag)
    rows = [("ID", "STATUS", "RF", "PRIMARY", "REPLICAS", "LAG")]
    for shard in shards:
        standbys = ",".join(f"{r.broker}:{r.state}" for r in shard.replicas if not r.primary)
        broker = shard.primary.broker if shard.primary else ""
        behind = str(lags.get(shard.id, ""))
        rows.append((shard.id, shard.state, str(1 + shard.hot_standbys), broker, standbys, behind))
    sys.stdout.write(table([[c for c, on in zip(row, shown, strict=True) if on] for row in rows]))
    for shard in shards:
        for replica in shard.replicas:
            if replica.error:
                error = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], replica.error)
                print(f"\n{shard.id} on {replica.broker}:\n{textwrap.indent(error, '  ')}")


@app.command(context_settings={"ignore_unknown_options": True})  # So that -1 is an argument.
def query(
    shard: Annotated[str, typer.Argument(metavar="SHARD", help="APPLICATION/JOURNAL.")],
    method: Annotated[str, typer.Argument(metavar="QUERY", help="A @tidings.query method.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGUMENT]...", help="JSON, or else text.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait.")] = 120,
    address: Address = None,
) -> None:
    """Wait until the shard has read all that its journal holds now, then print a query's answer."""
    with _connected(address) as (apps, _):
        answer = apps.query_fresh(shard, method, *map(_parse, arguments or ()), timeout_s=timeout)
    try:
        encoded = msgspec.json.format(msgspec.json.encode(answer), indent=0)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"the answer has no JSON form ({error}): ask from Python") from None
    sys.stdout.buffer.write(encoded + b"\n")


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[tuple["Apps", "Client"]]:
    from ..cluster.apps import Apps
    from ..cluster.entry import connect

    with (
        connect(address) as cluster,
        contextlib.closing(Apps(cluster.info, cluster.client, cluster.attach_ray)) as apps,
    ):
        yield apps, cluster.client


def _parse(argument: str) -> Any:
    try:
        return msgspec.json.decode(argument)
    except (ValueError, RecursionError):
        return argument


def _labels(shard: "ShardStatus") -> tuple[tuple[str, str], ...]:
    sources = (("source", source) for source in shard.sources)
    return (("app", shard.id.partition("/")[0]), ("id", shard.id), *sources)


def _lags(application: "App", shards: list["ShardStatus"], client: "Client") -> dict[str, int]:
    try:
        read = application.progress(timeout_s=LAG_WAIT_S)
    except (UnavailableError, ShardFailedError) as error:
        warn(f"the lag of {application.name} is unknown: {str(error).splitlines()[0]}")
        return {}
    return {
        shard.id: sum(client.head(source) - read.get(source, 0) for source in shard.sources)
        for shard in shards
    }


def _print_records(shards: list["ShardStatus"], lags: dict[str, int] | None, to: Format) -> None:
    records = [{**msgspec.to_builtins(shard), "state": shard.state} for shard in shards]
    if lags is not None:
        records = [{**record, "lag": lags.get(record["id"])} for record in records]
    if to == Format.YAML:
        sys.stdout.buffer.write(msgspec.yaml.encode(records))
    else:
        sys.stdout.buffer.write(msgspec.json.Encoder().encode_lines(records))
