"""What the locustfiles share: their options, and a streamed chat that is timed and checked."""

import time
from typing import Any

from locust import HttpUser, between, events
from locust.argument_parser import LocustArgumentParser
from requests import RequestException

from replay.bench.inputs import Inputs
from replay.client import CHAT, Reply
from vlserve.gateway.address import Address
from vlserve.gateway.sse import EventParser

Message = dict[str, Any]

inputs = Inputs()


@events.init_command_line_parser.add_listener
def add_options(parser: LocustArgumentParser) -> None:
    option = parser.add_argument
    option("--api-key", default="EMPTY", env_var="VLSERVE_API_KEY", is_secret=True)
    option("--model", default="", help="Default: the first that the server lists.")
    option("--max-tokens", type=int, default=64, help="Of each answer.")
    option("--prompt-words", type=int, default=1000, help="Of a long prompt.")
    option("--image-width", type=int, default=640)
    option("--image-height", type=int, default=480)
    option("--detail", choices=["low", "auto", "high"], default="low")
    option("--silence", type=float, default=600, help="Seconds without a byte that fail a request.")


def user(text: str) -> Message:
    return {"role": "user", "content": text}


class ChatUser(HttpUser):
    abstract = True
    wait_time = between(0.5, 2)

    def on_start(self) -> None:
        self.options = self.environment.parsed_options
        self.root = Address.parse(self.host).url
        self.client.headers["Authorization"] = f"Bearer {self.options.api_key}"
        self.model = self.options.model
        if not self.model:
            listing = self.client.get(f"{self.root}/v1/models", timeout=self.options.silence)
            self.model = listing.json()["data"][0]["id"] if listing.status_code == 200 else ""

    def image_question(self) -> Message:
        size = (self.options.image_width, self.options.image_height)
        return inputs.image_question(size, self.options.detail)

    def post(self, name: str, messages: list[Message], **fields: Any) -> Any:
        """A streamed request, to be judged in a `with` block. A field of None is left out."""
        body = {"model": self.model, "messages": messages, "stream": True}
        body |= {"max_tokens": self.options.max_tokens, **fields}
        return self.client.post(
            self.root + CHAT,
            json={key: value for key, value in body.items() if value is not None},
            name=name,
            stream=True,
            catch_response=True,
            timeout=self.options.silence,
            # Reusing a connection just as the server closes it would count as the server's failure.
            headers={"Connection": "close"},
        )

    def chat(
        self, name: str, messages: list[Message], leave_after: int | None = None, **fields: Any
    ) -> str | None:
        """The answer, unless it failed. `leave_after` hangs up after that many chunks."""
        reply = Reply()
        with self.post(name, messages, **fields) as response:
            if response.status_code != 200:
                why = response.text[:200] if response.status_code else response.error
                response.failure(f"status {response.status_code}: {why}")
                return None
            try:
                if leave_after != 0:
                    self._read(name, response, reply, leave_after)
            except RequestException as error:
                reply.fail("broken", f"the stream broke: {type(error).__name__}")
            finally:
                response.close()
            # Locust's own clock stopped at the headers.
            response.request_meta["response_time"] = 1000 * (time.monotonic() - reply.started)
            if not reply.ok:
                response.failure(reply.problem)
        return reply.choice.text if reply.ok else None

    def _read(self, name: str, response: Any, reply: Reply, leave_after: int | None) -> None:
        """The two token timings get rows of their own, and stay out of the total of requests."""
        parser, before, chunks = EventParser(), reply.started, 0
        for piece in response.iter_content(chunk_size=None):
            now = time.monotonic()
            for _ in filter(reply.take_event, parser.feed(piece)):
                kind = "between tokens" if chunks else "first token"
                self.environment.stats.get(f"{name}: {kind}", "SSE").log(1000 * (now - before), 0)
                before, chunks = now, chunks + 1
                if chunks == leave_after:
                    return
        reply.require_finished()
