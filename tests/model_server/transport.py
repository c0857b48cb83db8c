"""HTTP/1.1 with keep-alive, and the ways in which it breaks."""

import asyncio
import contextlib
from typing import NamedTuple

import h11


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes


class Response(NamedTuple):
    status: int
    headers: dict
    chunks: list[str]
    pause_s: float = 0  # after each chunk
    drop: bool = False  # the connection ends before the body does


async def serve(reader, writer, answer):
    connection = h11.Connection(h11.SERVER)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError, h11.RemoteProtocolError):
        while request := await _receive(connection, reader):
            response = await answer(request)
            headers = [(name, str(value)) for name, value in response.headers.items()]
            writer.write(connection.send(h11.Response(status_code=response.status, headers=headers)))
            for chunk in response.chunks:
                writer.write(connection.send(h11.Data(chunk.encode())))
                await writer.drain()
                if response.pause_s:
                    await asyncio.sleep(response.pause_s)
            if response.drop:
                return
            writer.write(connection.send(h11.EndOfMessage()))
            if connection.our_state is h11.MUST_CLOSE:
                return
            connection.start_next_cycle()


async def _receive(connection, reader):
    head, body = None, []
    while True:
        match event := connection.next_event():
            case h11.NEED_DATA:
                connection.receive_data(await reader.read(1 << 20))
            case h11.Request():
                head = event
            case h11.Data():
                body.append(event.data)
            case h11.EndOfMessage():
                headers = {name.decode(): value.decode() for name, value in head.headers}
                return Request(head.target.decode().partition("?")[0], headers, b"".join(body))
            case _:
                return None
