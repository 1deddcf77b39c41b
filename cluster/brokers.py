"""Orders to one run's Broker actors, given without Ray."""

import asyncio
from collections.abc import Sequence
from typing import Final

import psutil

from ..protocol.errors import TidingsError
from ..runtime import control
from . import processes
from .folder import Run

STOP_CONSUMERS_S: Final = 10.0
STOP_BROKER_S: Final = 45.0
RESTART_WAIT_S: Final = 15.0  # For a broker that Ray is just starting again.
REPLY_MARGIN_S: Final = 10.0


def broker_process(run: Run, name: str) -> psutil.Process | None:
    try:
        return processes.find(int(run.socket(f"{name}.pid").read_text()), run.tag)
    except (OSError, ValueError):
        return None


async def order(run: Run, name: str, what: str, timeout_s: float, *, drain: bool = False) -> str:
    """Give "stop_consumers" or "stop". Returns what went wrong, if anything did."""
    try:
        await control.ask(
            run.socket(name), what, timeout_s + REPLY_MARGIN_S, drain=drain, timeout_s=timeout_s
        )
    except control.NoAnswerError as error:
        return str(error)
    except TidingsError as error:
        return f"{name}: {error}"
    return ""


async def stop_consumers(run: Run, names: Sequence[str]) -> list[str]:
    asked = (order(run, name, "stop_consumers", STOP_CONSUMERS_S) for name in names)
    return [problem for problem in await asyncio.gather(*asked) if problem]


async def stop_all(run: Run, names: Sequence[str]) -> list[str]:
    """Stop consumers and then brokers. Returns why some bytes may not be in the store."""
    if processes.find(run.pids.get("head", 0), run.tag):
        await asyncio.gather(*(_wait_restarted(run, name) for name in names))
    # A consumer that fails to stop loses nothing: what it committed is in its recovery log.
    await stop_consumers(run, names)
    asked = (order(run, name, "stop", STOP_BROKER_S) for name in names)
    return [problem for problem in await asyncio.gather(*asked) if problem]


async def _wait_restarted(run: Run, name: str) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + RESTART_WAIT_S
    while (left_s := deadline - loop.time()) > 0:
        try:
            await control.ask(run.socket(name), "ready", left_s)
        except control.NoAnswerError:
            await asyncio.sleep(processes.POLL_S)
        except TidingsError:
            return
        else:
            return
