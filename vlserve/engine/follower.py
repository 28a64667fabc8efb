"""The process of a rank other than 0."""

import logging
import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING, NoReturn

from vlserve import stack_dump
from vlserve.channel import ReadAheadChannel
from vlserve.engine.reporter import Reporter
from vlserve.logs import setup_logging
from vlserve.messages import Abort, Start, Step, Submit

if TYPE_CHECKING:
    from vlserve.engine.runner.model_runner import ModelRunner

ToFollower = Start | Submit | Abort | Step


def follow(runner: "ModelRunner", messages: Iterable[ToFollower]) -> None:
    latest = None
    for message in messages:
        match message:
            case Submit():
                latest = message.sharing(latest).prompt
                runner.add(message.seq, latest, message.params, ())
            case Abort(seq):
                runner.remove(seq)
            case Step():
                runner.follow(message)


class _Process(Reporter[ToFollower]):
    def __init__(self, leader: socket.socket, rank: int, rendezvous: int) -> None:
        super().__init__(ReadAheadChannel(leader, ToFollower))
        self._rank, self._rendezvous = rank, rendezvous

    def run(self) -> None:
        start = self._channel.receive()
        assert isinstance(start, Start)
        # Only now, since importing torch takes seconds in which rank 0 may die.
        from vlserve.engine.ranks.group import connect, first_cause
        from vlserve.engine.runner.loader import load_rank

        with first_cause():
            with self._refusing():
                ranks = connect(start.settings, self._rank, self._rendezvous)
                runner = load_rank(start.settings, start.checkpoint, self._tick, ranks)
            follow(runner, iter(self._channel.receive, None))


def main(socket_fd: int, stacks_fd: int, rendezvous: int, rank: int) -> NoReturn:
    stack_dump.enable(stacks_fd)
    setup_logging()
    logging.disable(logging.INFO)  # Rank 0 says the same.
    _Process(socket.socket(fileno=socket_fd), rank, rendezvous).run_to_the_end()
