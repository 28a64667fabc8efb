"""The check that needs the server to fetch an image from this machine."""

import asyncio
import secrets

from replay.images import encode, image_part
from replay.validate.checks import Check
from replay.validate.likeness import control, look, require_alike
from replay.validate.pictures import flag, other_flag
from replay.validate.probe import Probe
from vlserve.errors import UsageError


def fetching_check(host: str) -> Check:
    """`host` is this machine's address as the server sees it."""

    async def run(probe: Probe) -> None:
        file = b""

        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            while (await reader.readline()).strip():
                pass
            head = "HTTP/1.1 200 OK\r\ncontent-type: image/png\r\ncache-control: no-store\r\n"
            head += f"connection: close\r\ncontent-length: {len(file)}\r\n\r\n"
            writer.write(head.encode() + file)
            writer.close()

        try:
            server = await asyncio.start_server(serve, host, 0)
        except OSError as error:
            raise UsageError(f"--media-host {host} is not this machine's: {error}") from None
        try:
            name = f"[{host}]" if ":" in host else host
            url = f"http://{name}:{server.sockets[0].getsockname()[1]}/{secrets.token_hex(8)}.png"
            for shown, other in ((flag(), other_flag()), (other_flag(), flag())):
                file = encode(shown)
                seen = await look(probe, image_part(url, "low"))
                right, wrong = await control(probe, shown), await control(probe, other)
                require_alike(seen, right, wrong, "not the image that is now at the URL")
        finally:
            server.close()

    return Check("cache-image-url", "The same URL with new content gets no stale hit.", run)
