"""Fuzz the request parser, data URLs, and the image and video decoders.

    python -m benchmarks.fuzz --cases 100000

Case N depends on N alone, so `--first N --cases 1` repeats it. Most cases go through the server's
own parser and workers in this process; every twentieth goes to a real server with a small model.
Exits 1 on a 5xx reply, an unexpected exception, a hang, a lost worker or an engine restart.
"""

import argparse
import asyncio
import base64
import functools
import json
import random
import sys
import time
import traceback
from collections import Counter

from PIL import ExifTags, Image, ImageCms

from tests.support import media
from tests.support.chats import CHAT, COMPLETIONS
from tests.support.checkpoints import tiny
from tests.support.server import Server
from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.protocols.openai import read
from vlserve.serving import body as wire
from vlserve.serving.prepare import Preparer

FAMILIES = ("qwen3_vl", "idefics3")
CONTEXT = 1024
HANG_SECONDS = 150
# No host is on this list, so a case that makes up a URL is refused before any look-up.
NO_HOST = "fuzz.invalid"

ODD = [
    *(None, True, False, 0, -1, 1, 2, 7, 2**31, 2**63, 2**64, -(2**63), 10**30, 0.5, -0.0, 1e308),
    *(1e-320, "", " ", "0", "2", "1.5", "true", "nan", "inf", "auto", "none", "low", "\0", "\r\n"),
    *("\ud83d", "猫🐈", "<|im_end|>", "<image>", "<|image_pad|>", "{{ x }}", "%s", "[", "x" * 900),
    *("user", "tool", "system", "assistant", "text", "image_url", "video", "data:", "data:,"),
    *([], {}, [None], [[]], [0], [""], [[1, 2]], {"": ""}, {"type": None}, {"url": []}, {"1": 1}),
]
FIELDS = """
    messages prompt model n seed stop stream stream_options temperature top_p top_k min_p max_tokens
    min_tokens logprobs top_logprobs logit_bias stop_token_ids repetition_penalty tools tool_choice
    response_format structured_outputs echo continue_final_message add_generation_prompt role
    content name type text url detail image_url video_url min_pixels max_pixels size fps nframes
    max_frames min_frames total_pixels do_image_splitting mm_processor_kwargs chat_template_kwargs
    tool_calls function arguments refusal reasoning_content
""".split()  # noqa: SIM905


@functools.cache
def images():
    picture, exif = media.quarters(24, 16), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace("sRGB".encode("utf-16-be"), "Wide".encode("utf-16-be"))
    frames = {"save_all": True, "append_images": [media.noise(24, 16)]}
    extras = [{}, {"exif": exif.tobytes()}, {"icc_profile": profile}]
    return [
        media.encode(picture.convert(mode), kind, **options)
        for kind, modes, more in [
            ("JPEG", "RGB L CMYK", [{"progressive": True}]),
            ("PNG", "RGB RGBA P LA 1 I;16", [frames]),
            ("WEBP", "RGB RGBA", [{"lossless": True}, frames]),
            ("GIF", "P", [frames, {"transparency": 0}]),
            ("BMP", "RGB P", []),
            ("TIFF", "RGB CMYK F 1", [{"compression": "tiff_lzw"}, {"compression": "packbits"}]),
            ("AVIF", "RGB RGBA", []),
            ("HEIF", "RGB RGBA", []),
        ]
        for mode in modes.split()
        for options in extras + more
    ]


@functools.cache
def videos():
    frames = [media.quarters(32, 16), media.noise(32, 16)] * 3
    kinds = [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4"), ("mpegts", "mpeg2video")]
    return [media.video(frames, 25, *kind, fflags="+bitexact") for kind in kinds]


@functools.cache
def requests():
    """Valid requests, as JSON."""
    image = media.image_part(images()[0], detail="low", max_pixels=5000)
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    history = [
        {"role": "system", "content": "Be brief."},
        media.turn("user", "Hello", name="me"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ]
    hello = [{"role": "user", "content": "Hello"}]
    sampling = {"temperature": 0.7, "top_p": 0.9, "seed": 1, "stop": ["\n"], "logit_bias": {"5": 1}}
    bodies = [
        {"messages": history, "tools": [{"type": "function", "function": {"name": "f"}}]},
        {"messages": [media.turn("user", image, "What?")], "mm_processor_kwargs": {"size": {}}},
        {"messages": [media.turn("user", media.video_part([image["image_url"]["url"]], fps=1))]},
        {"messages": hello, "n": 2, "logprobs": True, "top_logprobs": 2, **sampling},
        {"messages": hello, "stream": True, "stream_options": {"include_usage": True}},
        {"messages": [*hello, media.turn("assistant", "It")], "continue_final_message": True},
        {"messages": hello, "response_format": {"type": "json_schema", "json_schema": {}}},
        {"prompt": "Hello", "echo": True, **sampling},
        {"prompt": [[0, 5], [7]], "logprobs": 1},
    ]
    bodies[6]["response_format"]["json_schema"] = {"name": "s", "schema": schema}
    return [json.dumps(body | {"max_tokens": 2}) for body in bodies]


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(min(len(data), rng.choice((64, 300, len(data)))) + 1)
        length = rng.choice((1, 1, 2, 4, 16))
        match rng.randrange(6):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = data[rng.randrange(at + 1) :][:length]
            case 3:
                data[at : at + length] = bytes([rng.choice((0, 1, 0x7F, 0x80, 0xFF))]) * length
            case _:
                data[at : at + length] = rng.randbytes(length)
    return bytes(data)


def containers(value):
    if isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def mutate_request(rng, text):
    body = json.loads(text)
    for _ in range(rng.choice((1, 1, 2, 3))):
        holders = list(containers(body))
        holder = rng.choice(holders)
        value = rng.choice(holders if rng.random() < 0.1 else ODD)
        value = json.loads(json.dumps(value))
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        action = rng.randrange(4) if keys else 0
        if action == 0 and isinstance(holder, list):
            holder.append(value)
        elif action == 0:
            holder[rng.choice(FIELDS)] = value
        elif action == 1:
            del holder[rng.choice(keys)]
        else:
            holder[rng.choice(keys)] = value
    return json.dumps(body).encode()


def mutate_url(rng):
    heads = ["", "data:image/png;base64,", "data:;base64,", "DATA:a/b;x=y;base64,", "data:,"]
    text = rng.choice(heads) + base64.b64encode(rng.choice(images()[:12])).decode()
    for _ in range(rng.randrange(3)):
        at = rng.choice((rng.randrange(30), rng.randrange(len(text) + 1), len(text)))
        inserted = rng.choice([*"=%,;: \n-_\0é", "%2B", "%zz", "data:", "file:", "http://", ""])
        text = text[:at] + inserted + text[at + rng.choice((0, 0, 1, 3, 10**6)) :]
    return text


def case(number):
    """The kind of case, the route and the body."""
    rng = random.Random(number)
    kind = rng.choices(("fields", "json", "url", "image", "video"), (40, 15, 15, 28, 2))[0]
    if kind in ("fields", "json"):
        text = rng.choice(requests())
        route = COMPLETIONS if text.startswith('{"prompt"') else CHAT
        raw = mutate_request(rng, text) if kind == "fields" else mutate_bytes(rng, text.encode())
        return kind, route, raw
    if kind == "video":
        part = media.video_part(mutate_bytes(rng, rng.choice(videos())), max_pixels=4096)
    else:
        source = mutate_url(rng) if kind == "url" else mutate_bytes(rng, rng.choice(images()))
        part = media.image_part(source, max_pixels=4096)
    body = {"messages": [media.turn("user", part)], "max_tokens": 1}
    return kind, CHAT, json.dumps(body).encode()


async def in_process(preparer, route, raw):
    try:
        await preparer.prepare(read(route, await wire.parse(raw)))
    except ApiError as error:
        json.dumps(error.body(), ensure_ascii=False).encode()
        return error.status
    return 200


def over_http(server, route, raw):
    reply = server.http.post(route, content=raw, timeout=HANG_SECONDS)
    if reply.status_code != 200:
        assert reply.json()["error"]["message"]
    failed_midway = reply.status_code == 200 and '\ndata: {"error"' in f"\n{reply.text}"
    return 500 if failed_midway else reply.status_code


async def run(numbers, server):
    counts, failures, faults = Counter(), [], []
    settings = Settings(max_model_len=CONTEXT, allowed_media_domains=(NO_HOST,))
    preparers = [Preparer(settings, load_checkpoint(str(tiny(f))), faults.append) for f in FAMILIES]
    slowest = 0.0, None
    for number in numbers:
        kind, route, raw = case(number)
        served, started = number % 20 == 0, time.monotonic()
        try:
            if served:
                status = over_http(server, route, raw)
            else:
                preparer = preparers[0 if kind == "video" else number % 2]
                status = await asyncio.wait_for(in_process(preparer, route, raw), HANG_SECONDS)
        except Exception:
            status = "exception"
            traceback.print_exc(limit=-4)
        if status not in (200, 400, 413) or faults:
            failures.append(number)
            print(f"case {number} ({kind}): {status} {faults} {raw[:600]}", file=sys.stderr)
            faults.clear()
        counts.update([f"{kind} {status}", *["over http"] * served])
        slowest = max(slowest, (round(time.monotonic() - started, 2), number))
    for preparer in preparers:
        await preparer.close()
    return {"counts": dict(sorted(counts.items())), "slowest": slowest, "failures": failures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    flags = ["--max-model-len", CONTEXT, "--max-num-seqs", 8, "--allowed-media-domains", NO_HOST]
    with Server(tiny(FAMILIES[0]), *flags, show_log=False) as server:
        report = asyncio.run(run(range(options.first, options.first + options.cases), server))
        report["server_faults"] = server.metric("vlserve:engine_faults_total")
        report["restarts"] = server.health()["restarts"]
        if report["failures"] or report["server_faults"]:
            print(server.log()[-4000:], file=sys.stderr)
    print(json.dumps(report))
    sys.exit(bool(report["failures"] or report["server_faults"] or report["restarts"]))


if __name__ == "__main__":
    main()
