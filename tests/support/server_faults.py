"""For each check of `vlserve validate`, faults that it must find and what it must then say."""

import base64
import io
import json
import re

import httpx
import pillow_heif
from PIL import Image

from tests.support.media import data_url
from tests.support.proxy import Response

pillow_heif.register_heif_opener()


def parts(call, roles=("user", "assistant", "tool")):
    for message in call.body.get("messages", ()):
        if message["role"] in roles and isinstance(message["content"], list):
            yield from message["content"]


def images(call, **where):
    return [part["image_url"] for part in parts(call, **where) if part["type"] == "image_url"]


def texts(call, role="user"):
    whole = [m["content"] for m in call.body.get("messages", ()) if m["role"] == role]
    split = [part.get("text", "") for part in parts(call, [role])]
    return " ".join(text for text in whole + split if isinstance(text, str))


def data_of(image):
    return base64.b64decode(image["url"].partition(",")[2])


def opened(image):
    return Image.open(io.BytesIO(data_of(image)))


def fails(when, status=500, message="no"):
    return lambda call: Response.error(status, message) if when(call) else call.forward()


def rewrites(edit):
    def fault(call):
        edit(call)
        return call.forward()

    return fault


def answers(edit, when=lambda call: True):
    return lambda call: call.forward().edited(edit) if when(call) else call.forward()


def decodes(show):
    """The model is shown what `show` makes of each opened file."""

    def edit(call):
        for image in images(call):
            image["url"] = data_url(show(opened(image)))

    return rewrites(edit)


def caches_by(key):
    """An image cache whose key leaves something out."""

    def edit(call):
        for image in images(call):
            image.update(call.state.setdefault(key(call, image), dict(image)))

    return rewrites(edit)


def drops_images(keep, **where):
    def edit(call):
        dropped = images(call, **where)[keep:]
        for message in call.body.get("messages", ()):
            if isinstance(message["content"], list):
                message["content"] = [
                    part
                    for part in message["content"]
                    if not any(part.get("image_url") is image for image in dropped)
                ]

    return rewrites(edit)


def without_lines(marker):
    def fault(call):
        response = call.forward()
        return Response(200, response.kind, (p for p in response.pieces if marker not in p))

    return fault


def in_usage(**values):
    return answers(lambda reply: (reply.get("usage") or {}).update(values))


def in_errors(**values):
    return answers(lambda reply: reply.get("error", {}).update(values))


def in_choices(edit, when=lambda call: True):
    return answers(lambda reply: [edit(choice) for choice in reply.get("choices", ())], when)


def shift_logprobs(amount, when=lambda call: True):
    def edit(choice):
        for entry in (choice.get("logprobs") or {}).get("content", ()):
            for one in (entry, *entry["top_logprobs"]):
                one["logprob"] -= amount

    return in_choices(edit, when)


def after(count):
    def when(call):
        call.state["seen"] = call.state.get("seen", 0) + bool(call.body)
        return call.state["seen"] > count

    return when


def one_at_a_time(call):
    call.hold(call.state["lock"])
    return call.forward()


def hangs(call):
    return call.hang() if call.body else call.forward()


def stuck_behind(is_slow):
    def fault(call):
        if call.body and is_slow(call):
            return Response.error(400)
        return hangs(call)

    return fault


def breaks_characters(choice):
    if text := choice.get("delta", {}).get("content"):
        choice["delta"]["content"] = text.encode().decode("ascii", "replace")


def reads_control_tokens(call):
    for message in call.body.get("messages", ()):
        message["content"] = re.sub(r"<\|?\w+\|?>", "x", message["content"])


def cuts_prompt(call):
    for message in call.body.get("messages", ()):
        message["content"] = message["content"][-200:]


def endless_batch(call):
    if call.path == "/v1/models":
        return call.forward()
    return Response.of({"id": "one", "status": "in_progress"})


def merges_results(call):
    response = call.forward()
    if call.path.endswith("/content"):
        response.pieces = response.pieces[0].splitlines(keepends=True)[:1]
    return response


def sorts_images(call):
    found = images(call)
    for image, url in zip(found, sorted(image["url"] for image in found), strict=True):
        image["url"] = url


def shares_images(call):
    """Every image after the two that are asked alone is the first one."""
    seen = call.state.setdefault("images", [])
    for image in images(call):
        seen.append(image["url"])
        image["url"] = image["url"] if len(seen) <= 2 else seen[0]


def forgets_cached_image(call):
    for image in images(call):
        if call.state.get(image["url"]):
            image["url"] = data_url(Image.new("RGB", opened(image).size))
        call.state[image["url"]] = True


def poisoned_by(is_lost):
    def fault(call):
        url = next((image["url"] for image in images(call)), None)
        if url and call.state.get(url):
            return Response.error(500, "expected a cached item")
        call.state[url] = is_lost(call)
        return call.forward()

    return fault


def caches_urls(call):
    for image in images(call):
        if image["url"].startswith("http"):
            fetched = httpx.get(image["url"], trust_env=False).content
            image["url"] = call.state.setdefault(image["url"], data_url(fetched))


def never_frees(call):
    if call.path == "/metrics":
        line = f'vllm:num_requests_running{{model="m"}} {call.state.get("running", 0)}\n'
        return Response(200, "text/plain", [line.encode()])
    call.state["running"] = call.state.get("running", 0) + bool(call.body.get("stream"))
    return call.forward()


def last_frame(picture):
    picture.seek(picture.n_frames - 1)
    return picture.convert("RGB")


def as_rgb(picture):
    return picture.convert("RGB")


def set_fields(when=lambda call: call.body, **fields):
    return rewrites(lambda call: when(call) and call.body.update(fields))


def has(field):
    return lambda call: field in call.body


def any_image(test):
    return lambda call: any(map(test, images(call)))


def plain_base64(image):
    return re.fullmatch(r"data:image/png;base64,([\w+/=]{4})+", image["url"])


def whitespace(choice):
    choice.update(finish_reason="length", message={"content": "{" + "\n" * 100})


FAULTS = [
    ("model-list", answers(lambda reply: reply.pop("object")), "object"),
    ("usage", set_fields(max_tokens=6, ignore_eos=True), "6 tokens for max_tokens 5"),
    ("usage", in_usage(total_tokens=1), "no sum"),
    ("usage", lambda c: Response.of({"choices": "x"}) if c.body else c.forward(), "malformed"),
    ("stream-ending", without_lines(b"[DONE]"), "without [DONE]"),
    ("stream-ending", in_choices(lambda c: c.pop("finish_reason"), has("stream")), "finish reason"),
    ("stream-characters", in_choices(breaks_characters), "but whole"),
    ("stop-strings", set_fields(include_stop_str_in_output=True), "was due"),
    ("loose-request", fails(lambda c: c.body and "content-type" not in c.headers, 415), "415"),
    ("loose-request", fails(lambda c: isinstance(c.body.get("max_tokens"), str), 400), "400"),
    ("invalid-requests", fails(lambda call: call.raw and not call.body), "a 400 was due"),
    ("invalid-requests", answers(lambda reply: reply.update(reply.pop("error", {}))), "is not {"),
    ("context-overflow", rewrites(cuts_prompt), "accepted"),
    ("constrained-whitespace", in_choices(whitespace), "no end"),
    ("batch-ends", endless_batch, "still in_progress"),
    ("batch-ends", merges_results, "results for"),
    ("typed-control-tokens", rewrites(reads_control_tokens), "were not text"),
    ("echoed-placeholder", fails(lambda call: "<image>" in texts(call, "assistant")), "500"),
    ("token-zero", set_fields(prompt=[100, 101]), "6 ids counted as 2"),
    ("image-seen", drops_images(0), "added no tokens"),
    ("image-seen", decodes(lambda picture: Image.new("RGB", picture.size)), "one answer"),
    ("image-beside-placeholder", fails(lambda c: images(c) and "<image>" in texts(c)), "500"),
    ("image-rounding", fails(any_image(lambda image: opened(image).width % 28 == 14)), "70x70"),
    ("image-rounding", answers(lambda reply: reply.update(count=1)), "/tokenize counts 1"),
    ("image-order", rewrites(sorts_images), "order made no difference"),
    ("image-in-other-roles", drops_images(0, roles=["assistant"]), "assistant: the image was"),
    ("image-and-text-together", rewrites(shares_images), "in company"),
    ("image-formats", fails(any_image(lambda i: opened(i).format == "WEBP"), 400), "WebP: HTTP"),
    ("image-media-type", fails(any_image(lambda i: "/jpeg" in i["url"][:20]), 400), "called JPEG"),
    ("image-animation", decodes(last_frame), "not its first frame"),
    ("image-rotation", decodes(as_rgb), "not upright"),
    ("image-transparency", decodes(as_rgb), "not on white"),
    ("image-colour-modes", decodes(as_rgb), "16-bit grey: not what a viewer shows"),
    ("image-base64", fails(any_image(lambda image: not plain_base64(image)), 400), "unpadded"),
    ("image-url-string", fails(any_image(lambda image: isinstance(image, str)), 422), "422"),
    ("image-extreme-shapes", fails(any_image(lambda i: opened(i).size == (900, 1))), "900x1"),
    ("image-broken", fails(any_image(lambda image: b"%PDF" in data_of(image))), "PDF: a 400"),
    ("image-broken", in_errors(param=None, message="Bad image."), "does not point at"),
    ("image-declared-size", fails(images, 400, "Truncated file."), "no size or limit"),
    ("image-count", drops_images(2), "dropped"),
    ("prefix-cache", in_usage(prompt_tokens_details={"cached_tokens": 0}), "0 of the first"),
    ("cache-other-image", caches_by(lambda call, _: texts(call)), "the image before"),
    ("cache-image-shape", caches_by(lambda _, image: opened(image).tobytes()), "other shape"),
    ("cache-image-detail", caches_by(lambda _, image: image["url"]), "stale"),
    ("cache-hit-after-image", rewrites(forgets_cached_image), "after a cache hit"),
    ("image-after-refusal", poisoned_by(lambda call: len(images(call)) > 1), "cached item"),
    ("image-after-cancel", poisoned_by(has("stream")), "cached item"),
    ("cache-image-url", rewrites(caches_urls), "now at the URL"),
    ("half-character", fails(lambda call: b"\\ud83d" in call.raw, 400, "surrogate"), "surrogate"),
    ("responses-stream", without_lines(b'"response":'), "ended without the response"),
    ("responses-stream", without_lines(b"output_text.delta"), "the deltas say ''"),
    ("responses-stored", set_fields(store=True), "can be read back"),
    ("responses-stored", set_fields(previous_response_id=None), "forgotten"),
    ("responses-image", set_fields(input="What is this?"), "adds no tokens"),
    ("messages-stream", without_lines(b"content_block_stop"), "and 0 close"),
    ("messages-image", answers(lambda reply: reply.update(input_tokens=1)), "count_tokens says 1"),
    ("concurrent-chats", one_at_a_time, "of 5 had begun"),
    ("no-max-tokens", one_at_a_time, "of 10 had begun"),
    ("no-max-tokens", set_fields(max_tokens=16, min_tokens=16), "cut off"),
    ("long-prompts", fails(lambda c: len(json.dumps(c.body)) > 900, 500, "no memory"), "memory"),
    ("greedy-under-load", shift_logprobs(1.0, after(1)), "moved by 1"),
    ("slow-schema", stuck_behind(has("response_format")), "beside a large schema"),
    ("stalled-reader", stuck_behind(has("stream")), "beside a stream"),
    ("client-leaves", never_frees, "still running"),
    ("health", hangs, "yet /health gives 200"),
    ("health", fails(lambda call: call.path == "/health", 503), "yet /health gives 503"),
]
