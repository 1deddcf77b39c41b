"""A broker's HTTP port."""

import ipaddress
import logging

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from ..protocol.errors import UnavailableError
from ..runtime.settings import Settings
from .console.routes import Console
from .gate import Gate
from .http_gateway import Gateway
from .observer import Observer

log = logging.getLogger(__name__)
# aiohttp would log a request that it cannot parse with the line at fault, which may hold a token.
log.addFilter(
    lambda each: not (each.exc_info and isinstance(each.exc_info[1], HttpProcessingError))
)


async def start_http(
    settings: Settings, gate: Gate, gateway: Gateway, console: Console, observer: Observer
) -> tuple[web.AppRunner, int]:
    host, port, tls = settings.host, settings.http_port, settings.security.tls

    async def readiness(_: web.Request) -> web.Response:
        if why := observer.reader.unready():
            return web.Response(status=503, text=f"not ready: {why}\n")
        return web.Response(text="ready\n")

    async def liveness(_: web.Request) -> web.Response:
        # A broker ends when any of its duties fails, so only a stuck loop is left to find.
        return web.Response(text="alive\n")

    async def guarded(request: web.Request) -> web.StreamResponse:
        if not (gate.needs_token or _is_own_name(request.headers.get("Host", host), host)):
            return web.Response(status=421, text=f"call this broker as {host}\n")
        return await (console if console.serves(request) else gateway).handle(request)

    app = web.Application()
    app.router.add_get("/debug/ready", readiness)
    app.router.add_get("/debug/health", liveness)
    app.router.add_route("*", r"/{journal:[\s\S]*}", guarded)
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=log,
        shutdown_timeout=1,
        handler_cancellation=True,
        auto_decompress=False,
    )
    await runner.setup()
    try:
        context = tls.server_context() if tls else None
        await web.TCPSite(runner, host, port, reuse_address=True, ssl_context=context).start()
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
