"""Streams held open by threads, for tests of what happens around them."""

import threading

import openai

from tests.support.media import data_url, image_part, noise, turn


def noise_url(seed, size=(60, 40)):
    return data_url(noise(*size, seed))


class Stream(threading.Thread):
    """One sampled, seeded chat stream. It ends with `finish_reason` or `error` set."""

    def __init__(self, server, text, *, image=None, max_tokens=8, seed=1, **fields):
        super().__init__(daemon=True)
        images = [] if image is None else [image_part(noise_url(image))]
        self.client = server.client
        self.request = {
            "model": "any",
            "messages": [turn("user", *images, text)],
            "max_tokens": max_tokens,
            "temperature": 1.0,
            "seed": seed,
            "extra_body": {"ignore_eos": True, "return_token_ids": True},
        } | fields
        self.logprobs = []
        self.tokens, self.finish_reason, self.error, self.request_id = [], None, None, None
        self.start()

    def run(self):
        try:
            stream = self.client.chat.completions.create(**self.request, stream=True)
            self.request_id = stream.response.headers["x-request-id"]
            for chunk in stream:
                for choice in chunk.choices:
                    self.tokens += getattr(choice, "token_ids", None) or []
                    self.logprobs += (
                        [x.logprob for x in choice.logprobs.content] if choice.logprobs else []
                    )
                    self.finish_reason = choice.finish_reason or self.finish_reason
        except openai.APIError as error:
            self.error = error
            self.request_id = self.request_id or getattr(error, "request_id", None)

    def wait(self, seconds=120):
        self.join(seconds)
        assert not self.is_alive(), "the request hangs"
        return self
