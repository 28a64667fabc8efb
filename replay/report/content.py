"""What is worth showing of a request, whatever shape its body has."""

from dataclasses import dataclass
from typing import Any

from replay.traffic import Source
from vlserve.journal.records import Choice, Media, Request
from vlserve.logs import counted

MAX_CHARACTERS = 4000
MAX_TURNS = 12


@dataclass(frozen=True)
class Turn:
    role: str
    text: str
    media: list[Media]


def turns(request: Request, source: Source) -> list[Turn]:
    if request.raw:
        text = source.file(request.raw)[: 4 * MAX_CHARACTERS].decode(errors="replace")
        return [Turn("not a JSON object", text, [])]
    body = request.body or {}
    messages = body.get("messages")
    if not isinstance(messages, list):
        return [Turn("prompt", str(body.get("prompt", body)), list(request.media))]
    found = []
    for index, message in enumerate(messages):
        fields = message if isinstance(message, dict) else {"content": message}
        media = [media for media in request.media if media.at[:2] == ("messages", index)]
        text = _text(fields.get("content")) or str(fields.get("tool_calls") or "")
        found.append(Turn(str(fields.get("role", "no role"))[:40], text, media))
    return found


def abridged(whole: list[Turn]) -> list[Turn]:
    """The last turns, after one that stands for all the earlier ones and has their images."""
    earlier, last = whole[:-MAX_TURNS], whole[-MAX_TURNS:]
    if not earlier:
        return last
    media = [media for turn in earlier for media in turn.media]
    but = ", but for their images" if media else ""
    role = f"{counted(len(earlier), 'earlier turn')} left out{but}"
    return [Turn(role, "", media), *last]


def answer(choice: Choice) -> str:
    if choice.text is None and choice.decoded is not None:
        return choice.decoded
    if choice.text is None:
        return "token ids: " + " ".join(map(str, choice.token_ids)) if choice.token_ids else ""
    return choice.text + "".join(f"\n{call.name}({call.arguments})" for call in choice.tool_calls)


def shorten(text: str, limit: int = MAX_CHARACTERS) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text, content)))
    if isinstance(content, dict):
        # An imported request keeps the address of an image that the log does not hold.
        image = content.get("image_url")
        url = str(image.get("url") if isinstance(image, dict) else image)
        return f"[image: {url}]" if url.startswith("http") else str(content.get("text") or "")
    return "" if content is None else str(content)
