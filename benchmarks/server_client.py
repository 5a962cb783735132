"""A bare HTTP client, light enough to share two cores with the server, and a server in a thread."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from unspool.server.run import bind, server_for


@contextmanager
def serving(app: Any, **settings: Any) -> Iterator[int]:
    """Serve on a free loopback port, and give its number."""
    server = server_for(app, drain_seconds=5, **settings)
    with bind("127.0.0.1", 0) as listener:
        listener.listen(server.config.backlog)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@dataclass
class Connection:
    reader: asyncio.StreamReader

    async def status(self) -> int:
        return int((await self.reader.readuntil(b"\r\n\r\n")).split()[1])

    async def json(self) -> Any:
        return json.loads(await self.reader.read())

    async def events(self) -> AsyncIterator[Any]:
        """The server sends whole events in each HTTP chunk."""
        while size := int(await self.reader.readline(), 16):
            for line in (await self.reader.readexactly(size + 2)).split(b"\n"):
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))


@asynccontextmanager
async def post(port: int, path: str, body: Any) -> AsyncIterator[Connection]:
    """Send a body, as JSON unless it is bytes. Leaving the block closes the connection."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-length: {len(data)}\r\n\r\n"
        writer.write(head.encode() + data)
        yield Connection(reader)
    finally:
        writer.close()
