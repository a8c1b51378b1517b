"""A slow link as a proxy on loopback: a delay each way, and a limit on each connection's rate."""

import asyncio
import socket
import threading
from contextlib import suppress

LATENCY_SECONDS = 0.05
BITS_PER_SECOND = 100e6


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class SlowLink:
    """It listens on `port` for as long as this process lives."""

    def __init__(self, server_port: int) -> None:
        self._server_port = server_port
        self.bytes = 0
        loop = asyncio.new_event_loop()
        listener = loop.run_until_complete(asyncio.start_server(self._connect, "127.0.0.1", 0))
        self.port: int = listener.sockets[0].getsockname()[1]
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _connect(self, from_site: asyncio.StreamReader, to_site: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
            await asyncio.gather(self._carry(from_site, to_server), self._carry(from_server, to_site))
        to_site.close()

    async def _carry(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        loop, busy_until = asyncio.get_running_loop(), 0.0
        try:
            while chunk := await source.read(1 << 16):
                self.bytes += len(chunk)
                busy_until = max(busy_until, loop.time()) + 8 * len(chunk) / BITS_PER_SECOND
                loop.call_at(busy_until + LATENCY_SECONDS, sink.write, chunk)
        finally:
            loop.call_at(max(busy_until, loop.time()) + 2 * LATENCY_SECONDS, sink.close)
