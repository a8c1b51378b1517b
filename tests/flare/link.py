"""A bad network as a proxy on loopback: a delay each way, a limit on the rate, resets and silences.

It carries bytes and nothing more, so mutual TLS passes through it untouched.
"""

import asyncio
import secrets
import socket
import struct
import threading
import time
from contextlib import suppress

# As a router's queue does, this holds a fast sender back.
QUEUED_PIECES, PIECE_BYTES = 64, 1 << 16


def free_port():
    """Below those that the system hands out, which another test could get before this one's server starts."""
    while True:
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", 20_000 + secrets.randbelow(12_000))) as probe,
        ):
            return probe.getsockname()[1]


class Link:
    """It listens on `port` for as long as this process lives. `delay` and `bits_a_second` may be changed."""

    def __init__(self, server_port, delay=0.0, bits_a_second=1e9):
        self.delay, self.bits_a_second = delay, bits_a_second
        self.bytes = 0
        self._server_port = server_port
        self._refuses_until = self._silent_until = 0.0
        self._connections, self._stranded = set(), set()
        # Towards the server and back. All connections share the rate.
        self._busy_until = [0.0, 0.0]
        self._loop = asyncio.new_event_loop()
        listener = self._loop.run_until_complete(asyncio.start_server(self._connect, "127.0.0.1", 0))
        self.port = listener.sockets[0].getsockname()[1]
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def cut(self, seconds):
        """Reset every connection, with whatever is under way, and refuse new ones for a time."""
        self._refuses_until = time.monotonic() + seconds
        for ends in list(self._connections):
            self._loop.call_soon_threadsafe(_reset, *(ends[:1] if ends in self._stranded else ends))

    def fall_silent(self, seconds):
        """Nothing arrives for a time, and then everything does."""
        self._silent_until = time.monotonic() + seconds

    def strand(self):
        """The server never hears that the present connections have ended, as after a site's power cut."""
        self._stranded |= self._connections

    async def _connect(self, from_site, to_site):
        try:
            if time.monotonic() < self._refuses_until:
                raise ConnectionRefusedError
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._server_port)
        except OSError:
            return _reset(to_site)
        self._connections.add(ends := (to_site, to_server))
        await asyncio.gather(
            self._carry(from_site, to_server, 0, ends), self._carry(from_server, to_site, 1, ends)
        )
        self._connections.discard(ends)
        return None

    async def _carry(self, source, sink, way, ends):
        under_way = asyncio.Queue(QUEUED_PIECES)

        async def deliver():
            while piece := await under_way.get():
                while (wait := max(piece[0], self._silent_until) - time.monotonic()) > 0:
                    await asyncio.sleep(min(wait, 0.1))
                if not sink.is_closing() and ends not in self._stranded:
                    sink.write(piece[1])
                    with suppress(OSError):
                        await sink.drain()

        delivery = asyncio.create_task(deliver())
        with suppress(OSError):
            while content := await source.read(PIECE_BYTES):
                self.bytes += len(content)
                start = max(self._busy_until[way], time.monotonic())
                self._busy_until[way] = start + 8 * len(content) / self.bits_a_second
                await under_way.put((self._busy_until[way] + self.delay, content))
        await under_way.put(None)
        await delivery
        if ends not in self._stranded:
            sink.close()


def _reset(*writers):
    for writer in writers:
        with suppress(OSError):
            writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
        writer.transport.abort()
