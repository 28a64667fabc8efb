"""Responses and Messages meet restarts, captures and replays as a chat does."""

import asyncio
import os
import signal

from tests.http.test_messages import IMAGE as IMAGE_BLOCK
from tests.http.test_responses import IMAGE
from tests.support.chats import user
from tests.support.checkpoints import tiny
from tests.support.recordings import replay
from tests.support.server import FAKE, Server
from vlserve.config import Settings
from vlserve.serving.store import ResponseStore

SLOW = "[[slow:0.02]]"
TOKENS = 120


def test_their_streams_outlive_the_engine_and_their_records_the_server(server, tmp_path):
    flags = "--record", tmp_path / "capture", "--data-dir", tmp_path
    with Server(tiny("qwen3_vl"), *flags, runner=FAKE) as first:
        asked = user(IMAGE, {"type": "input_text", "text": SLOW})
        responses, messages = first.strict_client.responses, first.anthropic.messages
        engine = first.health()["engine_pid"]
        with (
            responses.stream(model="any", input=asked, max_output_tokens=TOKENS) as events,
            messages.stream(
                model="any", messages=user(IMAGE_BLOCK, SLOW), max_tokens=TOKENS
            ) as stream,
        ):
            os.kill(engine, signal.SIGKILL)
            response, message = list(events)[-1].response, stream.get_final_message()
        assert (response.usage.output_tokens, message.usage.output_tokens) == (TOKENS, TOKENS)
        assert first.health()["restarts"] == 1
        responses.create(model="any", input="[[say:More.]]", previous_response_id=response.id)
        first.process.terminate()
        first.process.wait()

    stored = asyncio.run(ResponseStore(Settings(data_dir=str(tmp_path))).get(response.id))
    assert stored["output"][0]["content"][0]["text"] == response.output_text
    (bundle,) = (tmp_path / "crashes").glob("*/manifest.json")
    for source, expected in (
        (tmp_path / "capture", bundle.parent.name),
        (bundle, f"<pre>{response.output_text[0]}"),
    ):
        replay("show", source, "--html", tmp_path / "page.html")
        assert expected in (page := (tmp_path / "page.html").read_text())
        assert "token ids" not in page
    # That server has no stored response, and no restart comes between its tokens.
    again = replay("run", tmp_path / "capture", "--url", server.url, "--json")
    assert (again.status, again.json["identical"]) == (0, 3)
