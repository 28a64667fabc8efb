"""Ordinary chats amid bad images, typed placeholders and clients that hang up.

A bad image counts as a failure unless it gets a 400.
"""

import itertools
import random

from _chat import ChatUser, inputs, user
from locust import task

from replay.images import encode
from replay.validate import pictures
from replay.validate.checks.prompts import PLACEHOLDERS

BAD_FILES = [
    b"",
    b"This is not an image.",
    encode(pictures.flag(), "PDF"),
    encode(pictures.flag())[:120],
    pictures.declaring(60000, 60000),
]
# In turn and not at random, so that even a short run has some of each.
KINDS = itertools.cycle(["text", "bad_image", "disconnect", "image", "placeholders", "disconnect"])


class Hostile(ChatUser):
    @task
    def next_kind(self) -> None:
        getattr(self, next(KINDS))()

    def text(self) -> None:
        self.chat("text", [user(inputs.story())])

    def image(self) -> None:
        self.chat("image", [self.image_question()])

    def placeholders(self) -> None:
        self.chat("placeholders", [user(f"{inputs.words(4)} {PLACEHOLDERS}")])

    def disconnect(self) -> None:
        message = random.choice([user(inputs.story()), self.image_question()])
        self.chat("disconnect", [message], leave_after=random.choice([0, 1, 5]))

    def bad_image(self) -> None:
        message = {"role": "user", "content": [pictures.part(random.choice(BAD_FILES))]}
        with self.post("bad image", [message]) as response:
            if response.status_code == 400:
                response.success()
            else:
                response.failure(f"status {response.status_code} where 400 was due")
            if response.status_code:
                response.close()
