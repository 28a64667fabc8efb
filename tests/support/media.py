"""Images, videos and messages of our own making, and a loopback host to fetch them from."""

import base64
import http.server
import io
import random
import struct
import threading
import zlib
from contextlib import asynccontextmanager
from fractions import Fraction
from pathlib import Path

from PIL import Image

from tests.support.checkpoints import tiny
from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.prompt.builder import PromptBuilder

RED, GREEN, BLUE, GREY = (220, 30, 30), (30, 200, 30), (30, 30, 220), (128, 128, 128)
ROOM = {"max_tokens": 4000, "max_span_tokens": 2000}


def case(name):
    """A small file that shows one fault of a decoder."""
    return (Path(__file__).parents[1] / "multimodal" / "cases" / name).read_bytes()


def noise(width=60, height=40, seed=0):
    return Image.frombytes(
        "RGB", (width, height), random.Random(seed).randbytes(width * height * 3)
    )


def quarters(width=96, height=64):
    """Red and green above, blue and grey below: no turn or flip leaves it the same."""
    image = Image.new("RGB", (2, 2))
    image.putdata([RED, GREEN, BLUE, GREY])
    return image.resize((width, height), Image.Resampling.NEAREST)


def encode(image, kind="PNG", **options):
    if kind == "HEIF":
        import pillow_heif

        pillow_heif.register_heif_opener()
    if kind == "JXL":
        import pillow_jxl  # noqa: F401
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def raw_png(width, height, depth, colour_type, rows, extra=b""):
    """For the kinds that Pillow reads and does not write, and for headers that lie."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + png_chunk(b"IEND", b"")


def header_only(width, height):
    """A file that declares this size, and fails if anything decodes it."""
    return raw_png(width, height, 8, 2, [b"\0\0\0"])


def video(frames, fps=10, container="mp4", codec="mpeg4", prepare=None, **options):
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=Fraction(fps))
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = *frames[0].size, "yuv420p"
        if prepare:
            prepare(stream)
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_image(frame)))
        output.mux(stream.encode())
    return file.getvalue()


def data_url(data, media_type="image/png"):
    data = encode(data) if isinstance(data, Image.Image) else data
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_part(source, **fields):
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def file_part(data, **fields):
    source = {"file_data": data_url(data, "application/pdf")} if data is not None else {}
    return {"type": "file", "file": source | fields}


def video_part(source, **fields):
    url = data_url(source, "video/mp4") if isinstance(source, bytes) else source
    return {"type": "video_url", "video_url": {"url": url, **fields}}


def turn(role, *parts, **fields):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "content": content, **fields}


def make_builder(family, on_fault=None, **settings):
    return PromptBuilder(Settings(**settings), load_checkpoint(str(tiny(family))), on_fault)


@asynccontextmanager
async def building(family, on_fault=None, **settings):
    builder = make_builder(family, on_fault, **settings)
    try:
        yield builder
    finally:
        await builder.close()


class Host:
    """`routes` maps a path to a body, to (status, headers, body), or to a handler function."""

    def __init__(self, tls=None):
        self.routes, self.seen = {}, []
        host = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                host.seen.append((self.path, self.headers))
                route = host.routes.get(self.path, (404, {}, b""))
                if callable(route):
                    return route(self)
                status, headers, body = (200, {}, route) if isinstance(route, bytes) else route
                self.send_response(status)
                for name, value in ({"content-length": len(body)} | headers).items():
                    if value is not None:
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *arguments: None  # clients hang up on purpose
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()
