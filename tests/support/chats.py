"""Small things that tests of the HTTP API share."""

import json
import socket
from urllib.parse import urlsplit

from PIL import Image

from tests.support.media import data_url, encode, image_part, turn

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


def user(*parts):
    if len(parts) == 1 and isinstance(parts[0], str):
        return [{"role": "user", "content": parts[0]}]
    return [turn("user", *parts)]


def say(text):
    """Messages that the fake model answers with `text`."""
    return user(f"[[say:{text}]]")


def jpeg_part(image, **options):
    return image_part(data_url(encode(image, "JPEG", quality=90), "image/jpeg"), **options)


def plain_image(size=(64, 48), **options):
    return jpeg_part(Image.new("RGB", size, "teal"), **options)


def events(text):
    """A whole stream's events. It must end with `[DONE]`."""
    *blocks, done, nothing = text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


def named_events(text):
    """The same for Responses and Messages, whose events are named for their types."""
    blocks = [block.split("\ndata: ") for block in text.split("\n\n")[:-1]]
    found = [json.loads(data) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in found]
    return found


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def raw_post(url, body, *, length=None, receive_buffer=None):
    """A socket that has sent a chat request, or the start of one, and has read nothing."""
    address = urlsplit(url)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection = socket.socket()
    connection.settimeout(60)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect((address.hostname, address.port))
    head = f"POST {CHAT} HTTP/1.1\r\nhost: test\r\ncontent-length: {length or len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection
