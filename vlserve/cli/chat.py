"""`vlserve chat`: ask a running server from the terminal."""

import io
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from vlserve.errors import UsageError
from vlserve.logs import printable
from vlserve.multimodal.formats import data_url
from vlserve.serving.request import Json
from vlserve.text import as_text, damage

if TYPE_CHECKING:
    import httpx


@click.command()
@click.argument("prompt", nargs=-1)
@click.option(
    "--image", "images", multiple=True, metavar="FILE", help="A file or URL. Repeat it for several."
)
@click.option(
    "--url",
    default="http://127.0.0.1:8000",
    envvar="VLSERVE_URL",
    show_default=True,
    help="Any OpenAI-compatible server.",
)
@click.option("--api-key", envvar="VLSERVE_API_KEY", metavar="KEY", help="The server's key.")
@click.option("--model", metavar="NAME", help="Default: the first that the server lists.")
@click.option("--system", metavar="TEXT", help="A system message.")
@click.option(
    "--detail",
    type=click.Choice(["auto", "high", "low"]),
    default="auto",
    help="low spends the fewest tokens on each image.",
)
@click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="The longest answer.")
@click.option("--temperature", type=float, help="Default: the model's own.")
def chat(
    prompt: tuple[str, ...],
    images: tuple[str, ...],
    url: str,
    api_key: str | None,
    system: str | None,
    detail: str,
    **options: Any,
) -> None:
    """Ask a running server, and stream its answer.

    With no PROMPT, hold a conversation at the terminal, or read the prompt from a pipe.
    """
    import httpx

    from vlserve.gateway.address import Address

    if not math.isfinite(options["temperature"] or 0):
        raise UsageError("--temperature must be a finite number.")
    parts = [_image_part(image, detail) for image in images]
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    request = {name: value for name, value in options.items() if value is not None}
    address = Address.parse(url)  # not the key, which for our own server need not be ASCII
    url = address.url
    headers = {b"authorization": f"Bearer {api_key.strip()}".encode()} if api_key else {}
    headers |= {name.encode(): value.encode() for name, value in address.credentials.items()}
    try:
        timeout = httpx.Timeout(None, connect=10)
        with httpx.Client(
            base_url=f"{url}/v1", headers=headers, timeout=timeout, trust_env=not address.is_local
        ) as client:
            request["model"] = request.get("model") or _first_model(client)
            for question in [" ".join(prompt)] if prompt else _questions():
                content = [*parts, {"type": "text", "text": question}] if parts else question
                messages.append({"role": "user", "content": content})
                answer = _show(_stream(client, {**request, "messages": messages, "stream": True}))
                messages.append({"role": "assistant", "content": answer})
                parts = []
    except httpx.ConnectError as error:
        raise UsageError(f"Cannot reach {url} ({error}). Is `vlserve serve` running?") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise UsageError(f"The request to {url} failed: {error}") from None
    except (msgspec.DecodeError, LookupError, TypeError):
        raise UsageError(f"{url} does not answer like an OpenAI-compatible server.") from None


def _image_part(image: str, detail: str) -> Json:
    if not image.startswith(("http://", "https://", "data:")):
        try:
            image = data_url(Path(image).read_bytes())
        except OSError as error:
            raise UsageError(f"Cannot read {image}: {error.strerror}.") from None
    return {"type": "image_url", "image_url": {"url": image, "detail": detail}}


def _questions() -> Iterator[str]:
    if not sys.stdin.isatty():
        piped = as_text(io.BufferedReader(io.BytesIO(sys.stdin.buffer.read()))).read().strip()
        if cause := damage(piped):
            raise UsageError(f"The prompt's {cause}.")
        if not piped:
            raise UsageError("Give a prompt, as an argument or on standard input.")
        yield piped
        return
    from rich.console import Console

    console = Console(stderr=True)
    console.print("Ctrl-D ends the conversation.", style="dim")
    while True:
        try:
            question = console.input("[bold]> [/]").strip()
        except EOFError:
            console.print()
            return
        if question:
            yield question


def _first_model(client: "httpx.Client") -> Any:
    response = client.get("/models")
    _check(response)
    return msgspec.json.decode(response.content)["data"][0]["id"]


def _check(response: "httpx.Response") -> None:
    if response.status_code == 200:
        return
    try:
        message = msgspec.json.decode(response.read())["error"]["message"]
    except (msgspec.DecodeError, LookupError, TypeError):
        message = response.reason_phrase
    raise UsageError(f"The server answered {response.status_code}: {message}")


def _stream(client: "httpx.Client", request: Json) -> Iterator[str]:
    from httpx_sse import connect_sse

    with connect_sse(client, "POST", "/chat/completions", json=request) as source:
        _check(source.response)
        for data in (event.data for event in source.iter_sse()):
            if data == "[DONE]":
                return
            event = msgspec.json.decode(data)
            if "error" in event:
                raise UsageError(f"The answer broke off: {event['error']['message']}")
            for choice in event["choices"]:
                yield choice["delta"].get("content") or ""
    raise UsageError("The answer broke off: the server closed the stream.")


def _show(pieces: Iterator[str]) -> str:
    answer = ""
    try:
        for piece in pieces:
            shown = piece if answer.strip() else piece.lstrip()
            click.echo(printable(shown) if sys.stdout.isatty() else shown, nl=False)
            answer += piece
    finally:
        if answer:
            click.echo()
    return answer
