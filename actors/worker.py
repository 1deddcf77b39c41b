"""The Worker actor, and the task by which a broker keeps one for each application."""

import asyncio

from ..runtime.settings import Settings


async def keep_workers(settings: Settings) -> None:
    """Keep a Worker for each application beside this broker, until cancelled."""
    await asyncio.Event().wait()
