"""A broker's HTTP port."""

from collections.abc import Callable

from aiohttp import web


async def start_http(host: str, port: int, ready: Callable[[], bool]) -> tuple[web.AppRunner, int]:
    async def readiness(_: web.Request) -> web.Response:
        return (
            web.Response(text="ready\n")
            if ready()
            else web.Response(status=503, text="not ready\n")
        )

    app = web.Application()
    app.router.add_get("/debug/ready", readiness)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, host, port, reuse_address=True).start()
    return runner, runner.addresses[0][1]
