"""The Responses and Messages APIs. A server that has no such route skips them."""

from typing import Any

from replay.validate.pictures import flag, part
from replay.validate.probe import Exchange, Probe, Skipped, user

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
_ANTHROPIC = {"content-type": "application/json", "anthropic-version": "2023-06-01"}


async def _send(probe: Probe, path: str, **fields: Any) -> Exchange:
    headers = None if path == RESPONSES else _ANTHROPIC
    sent = await probe.send({"model": probe.client.model, **fields}, path, headers=headers)
    if sent.reply.status in (404, 405):
        raise Skipped(f"there is no {path}")
    return sent.answered()


async def _respond(probe: Probe, given: Any, **fields: Any) -> Exchange:
    fields = {"store": False, "max_output_tokens": 16, "temperature": 0} | fields
    return await _send(probe, RESPONSES, input=given, **fields)


async def _message(probe: Probe, *parts: Any, **fields: Any) -> Exchange:
    return await _send(probe, MESSAGES, messages=[user(*parts)], max_tokens=8, **fields)


def _input_tokens(sent: Exchange) -> int:
    """Messages counts what was cached apart."""
    cached = (sent.reply.usage.get(f"cache_{how}_input_tokens") for how in ("read", "creation"))
    return sent.count("input_tokens") + sum(filter(None, cached))


async def responses_stream(probe: Probe) -> None:
    """A streamed response ends with itself, whole, and its deltas join to its text."""
    sent = await _respond(probe, "Count to ten.", stream=True)
    events = sent.reply.events
    ended = events and events[-1]["type"] in ("response.completed", "response.incomplete")
    sent.require(ended, "the stream ended without the response")
    response = events[-1]["response"]
    items = [item for item in response["output"] if item["type"] == "message"]
    whole = "".join(each["text"] for item in items for each in item["content"])
    joined = "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta")
    sent.require(joined == whole, f"the deltas say {joined!r}, and the response {whole!r}")
    sent.require(0 < response["usage"]["output_tokens"] <= 16, "max_output_tokens is not kept to")


async def responses_stored(probe: Probe) -> None:
    """previous_response_id brings back the conversation, and store: false keeps nothing."""
    unstored = await _respond(probe, "And then?")
    kept = await probe.send(None, f"{RESPONSES}/{unstored.reply.body['id']}")
    kept.require(not kept.reply.ok, "a response with store: false can be read back")
    first = await _respond(probe, probe.inputs.words(32), store=True)
    path = f"{RESPONSES}/{first.reply.body['id']}"
    try:
        if not (await probe.send(None, path)).reply.ok:
            raise Skipped("responses are not stored")
        second = await _respond(probe, "And then?", previous_response_id=first.reply.body["id"])
        second.require(_input_tokens(second) > _input_tokens(first), "the first turn is forgotten")
    finally:
        await probe.client.send(path, method="DELETE", deadline=probe.patience)


async def responses_image(probe: Probe) -> None:
    """An input_image adds tokens to a response's prompt."""
    text = {"type": "input_text", "text": "What is this?"}
    image = {"type": "input_image", "image_url": part(flag())["image_url"]["url"], "detail": "low"}
    bare, shown = [await _respond(probe, [user(*parts)]) for parts in ([text], [image, text])]
    shown.require(_input_tokens(shown) > _input_tokens(bare), "the image adds no tokens")


async def messages_stream(probe: Probe) -> None:
    """A streamed message closes each block that it opens, and ends with a stop reason."""
    sent = await _message(probe, "Count to ten.", stream=True)
    events = [event for event in sent.reply.events if event["type"] != "ping"]
    kinds = [event["type"] for event in events]
    framed = kinds[:1] == ["message_start"] and kinds[-2:] == ["message_delta", "message_stop"]
    sent.require(framed and events[-2]["delta"]["stop_reason"], "the stream has no stop reason")
    opened, closed = (kinds.count(f"content_block_{edge}") for edge in ("start", "stop"))
    sent.require(opened == closed, f"{opened} blocks open, and {closed} close")


async def messages_image(probe: Probe) -> None:
    """An image block adds tokens to a message's prompt, and count_tokens counts them."""
    data = part(flag())["image_url"]["url"].partition(",")[2]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    bare, shown = [await _message(probe, *parts, "What is this?") for parts in ([], [image])]
    shown.require(_input_tokens(shown) > _input_tokens(bare), "the image adds no tokens")
    counted = await _send(
        probe, f"{MESSAGES}/count_tokens", messages=[user(image, "What is this?")]
    )
    count, used = counted.reply.body["input_tokens"], _input_tokens(shown)
    counted.require(count == used, f"count_tokens says {count}, and the message took {used}")
