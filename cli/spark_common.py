"""What the commands that start Spark share."""

from collections.abc import Iterable, Mapping
from typing import Annotated

import typer

Master = Annotated[
    str | None, typer.Option(help="A Spark cluster's URL. By default, this machine's cores.")
]
Conf = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="A Spark setting. Repeatable.")
]
ReadOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="An option for reading journals. Repeatable."),
]


def parse_pairs(arguments: Iterable[str] | None, flag: str) -> dict[str, str]:
    pairs = {}
    for argument in arguments or ():
        name, equals, value = argument.partition("=")
        if not (name.strip() and equals):
            raise typer.BadParameter(f"{argument!r} is not NAME=VALUE.", param_hint=flag)
        pairs[name.strip()] = value
    return pairs


def check_selectors(address: str, selectors: Iterable[str], options: Mapping[str, str]) -> None:
    """Spark takes seconds to start, so a wrong address, selector or option is found first."""
    from ..client.blocking import Client
    from ..pipeline.options import ReadOptions, parse_options

    with Client(address) as client:
        for selector in selectors:
            parse_options({**options, "selector": selector}, ReadOptions)
            client.select(selector)
