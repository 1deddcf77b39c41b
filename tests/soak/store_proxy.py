"""A door to the real S3 server that can be made to misbehave."""

import asyncio
import contextlib

REFUSAL = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
FAULTS = ("refuse", "lose answers", "stall")


class StoreProxy:
    def __init__(self, port):
        self.fault = None
        self.heard = None  # Give it a list, to collect what callers send.
        self._port = port
        self._links = set()

    async def start(self, host):
        self._server = await asyncio.start_server(self._serve, host, 0)
        return f"http://{host}:{self._server.sockets[0].getsockname()[1]}"

    async def close(self):
        self._server.close()
        for link in self._links:
            link.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)

    async def _serve(self, reader, writer):
        self._links.add(task := asyncio.current_task())
        task.add_done_callback(self._links.discard)
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            back, forth = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(self._pump(reader, forth, writer), self._pump(back, writer, None))

    async def _pump(self, reader, writer, caller):
        with contextlib.closing(writer), contextlib.suppress(OSError, RuntimeError):
            while content := await reader.read(1 << 16):
                while self.fault == "stall":  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
                if self.fault == "refuse" and caller:
                    caller.write(REFUSAL)
                    return
                if self.fault == "lose answers" and not caller:
                    return
                if caller and self.heard is not None:
                    self.heard.append(content)
                writer.write(content)
                await writer.drain()
