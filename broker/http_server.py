"""A broker's HTTP port."""

import ipaddress
from collections.abc import Awaitable, Callable

from aiohttp import web

from ..protocol.errors import UnavailableError

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


async def start_http(
    host: str, port: int, ready: Callable[[], bool], journals: Handler
) -> tuple[web.AppRunner, int]:
    async def readiness(_: web.Request) -> web.Response:
        return (
            web.Response(text="ready\n")
            if ready()
            else web.Response(status=503, text="not ready\n")
        )

    async def guarded(request: web.Request) -> web.StreamResponse:
        if not _is_own_name(request.headers.get("Host", host), host):
            return web.Response(status=421, text=f"call this broker as {host}\n")
        return await journals(request)

    app = web.Application()
    app.router.add_get("/debug/ready", readiness)
    app.router.add_route("*", r"/{journal:[\s\S]*}", guarded)
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=1, handler_cancellation=True, auto_decompress=False
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, reuse_address=True).start()
    except OSError as error:
        await runner.cleanup()
        raise UnavailableError(
            f"cannot listen for HTTP on {host}:{port} ({error.strerror}): choose another port"
        ) from None
    return runner, runner.addresses[0][1]


def _is_own_name(called: str, host: str) -> bool:
    """Otherwise a web page could point its own domain at loopback, and use the journals."""
    name = called[1:].partition("]")[0] if called.startswith("[") else called.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.lower() in ("localhost", host.lower())
    return True
