"""Make captures and bundles, and run the replay commands, without starting a server."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from replay.output import new_capture
from tests.support.chats import CHAT
from vlserve import cli
from vlserve.engine.core import Engine
from vlserve.journal import bodies
from vlserve.journal.flight import FlightRecorder
from vlserve.journal.records import Choice, Outcome, Request
from vlserve.messages import Abort, Aborted, Step, Stepped, Submit, Taking
from vlserve.supervisor.generation import Origin


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def replay(*arguments):
    """`vlserve replay ...` through the real entry point, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["vlserve", "replay", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stopped,
    ):
        cli.main()
    print(err.getvalue(), out.getvalue()[:3000])  # pytest shows this when the test fails
    return Finished(stopped.value.code or 0, out.getvalue(), err.getvalue())


def question(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def answered(text, token_ids=None, finish_reason="stop"):
    choice = Choice(text=text, token_ids=token_ids, finish_reason=finish_reason)
    return {"end": "answered", "choices": (choice,), "first_token": 0.1, "duration": 0.5}


def write_capture(folder, *exchanges, gap=0.0):
    """Each exchange is an id, a body, and the fields of its outcome or None."""
    with new_capture(folder, "run") as segments:
        for number, (request_id, body, outcome) in enumerate(exchanges):
            request = Request(
                key=str(number), id=request_id, endpoint=CHAT, time=1e9 + number * gap
            )
            segments.append(*bodies.split(request, body, {}))
            if outcome is not None:
                segments.append(Outcome(key=request.key, **outcome))
    return folder


class RecordedEngine:
    """The real scheduler and flight recorder around a runner. Needs a running event loop."""

    def __init__(self, runner, settings, checkpoint):
        self.recorder = FlightRecorder(settings, checkpoint)
        self.recorder.started(runner.capacity)
        self.engine = Engine(runner, self._receive)
        self.steps = []

    def submit(self, seq, prompt, params, body=None):
        submit = Submit(seq, prompt, params)
        self.recorder.submitted(submit, Origin(f"request-{seq}", "/v1/completions", body or {}))
        self.engine.handle(submit)

    def abort(self, seq):
        self.engine.handle(Abort(seq))
        self.recorder.released(seq, None)

    def finish(self):
        while self.engine.step():
            pass

    def _receive(self, message):
        if isinstance(message, Step):
            self.steps.append(message)
            self.recorder.planned(message)
        elif isinstance(message, Taking):
            self.recorder.taking(message.seq)
        elif isinstance(message, Aborted):
            self.recorder.aborted(message.seq)
        elif isinstance(message, Stepped):
            self.recorder.stepped(message)
            for seq, reason in message.finished:
                self.recorder.released(seq, reason)
