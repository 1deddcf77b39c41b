"""`tidings submit`: start or update an application."""

import sys
from typing import Annotated

import typer

from .common import Address


def submit(
    consumer: Annotated[
        str, typer.Argument(metavar="FILE:CLASS", help="A consumer, as in wordcount.py:WordCount.")
    ],
    name: Annotated[str, typer.Option(help="The application. One in use keeps its state.")],
    sources: Annotated[
        str, typer.Option(metavar="SELECTOR", help="Each journal that matches gets a shard.")
    ],
    hot_standbys: Annotated[int, typer.Option(help="Copies of each shard, ready to lead.")] = 0,
    wait: Annotated[bool, typer.Option(help="Return only once the shards are up.")] = True,
    address: Address = None,
) -> None:
    """Run a consumer on the cluster. It goes on after this command has ended."""
    from ..cluster.entry import connect

    with connect(address) as cluster:
        app = cluster.submit(consumer, name=name, sources=sources, hot_standbys=hot_standbys)
        if not (count := len(app.shards())):
            print(f"warning: no journal matches {sources!r} yet", file=sys.stderr)
        elif wait:
            app.wait()
    if sys.stderr.isatty():
        print(f"{name} has {count} shard{'s' * (count != 1)}.", file=sys.stderr)
