"""Passes TCP connections on byte for byte, keeps what crossed, and can alter a byte of it."""

import asyncio
import contextlib
import threading

TOWARDS, BACK = 0, 1


class Tap:
    def __init__(self):
        self.target = None  # a port
        self.streams = []  # what has crossed each connection in one direction
        self.masks = {}  # by (direction, offset in the connection): the bits to flip
        self.loop = asyncio.new_event_loop()
        self.server = self.loop.run_until_complete(asyncio.start_server(self.serve, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.server.sockets[0].getsockname()[1]}"
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()

    def shows(self, part):
        return any(part in bytes(stream) for stream in list(self.streams))

    async def serve(self, near_reader, near_writer):
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(near_writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.target)
            with contextlib.closing(far_writer):
                await asyncio.gather(
                    self.forward(near_reader, far_writer, TOWARDS),
                    self.forward(far_reader, near_writer, BACK),
                )

    async def forward(self, reader, writer, direction):
        self.streams.append(crossed := bytearray())
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                start = len(crossed)
                crossed += data
                for (way, offset), mask in list(self.masks.items()):
                    if way == direction and start <= offset < len(crossed):
                        crossed[offset] ^= mask
                writer.write(crossed[start:])
                await writer.drain()
        writer.close()

    async def end(self):
        self.server.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def close(self):
        asyncio.run_coroutine_threadsafe(self.end(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()
