"""The engine's loop body: take messages, plan a step, run it, report."""

from collections import deque
from collections.abc import Callable

from vlserve.engine.interface import Runner
from vlserve.engine.scheduler.scheduler import Scheduler
from vlserve.messages import (
    Abort,
    Aborted,
    FromEngine,
    Heartbeat,
    Idle,
    Ping,
    Rejoin,
    Step,
    Stepped,
    Submit,
    Taken,
    Taking,
    ToEngine,
)
from vlserve.types import Prompt


class Engine:
    def __init__(
        self, runner: Runner, send: Callable[[FromEngine], None], prefix_caching: bool = True
    ) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.capacity, prefix_caching)
        self._send = send
        self._launched: deque[Step] = deque()
        # The runner learns of a sequence within its first step, where a fault can be blamed on it.
        self._unseen: dict[int, Submit] = {}
        self._latest: Prompt | None = None
        self._idle = True

    def handle(self, message: ToEngine) -> None:
        match message:
            case Submit():
                self._send(Taking(message.seq))
                message = message.sharing(self._latest)
                self._latest = message.prompt
                self.scheduler.add(message)
                self._unseen[message.seq] = message
                self._idle = False
                self._send(Taken(message.seq))
            case Abort(seq):
                if seq in self.scheduler.sequences:
                    self.scheduler.abort(seq)
                    if self._unseen.pop(seq, None) is None:
                        self.runner.remove(seq)
                self._send(Aborted(seq))
            case Rejoin(seq):
                self.scheduler.rejoin(seq)
            case Ping():
                self._send(Heartbeat())

    def step(self) -> bool:
        """Do one round of work. False when there is none until a message comes."""
        step = self.scheduler.plan()
        if step is not None:
            self._launch(step)
            ahead = self.runner.capacity.lookahead and not self.scheduler.isolating
            if len(self._launched) > ahead:
                self._collect()
            return True
        if self._launched:
            self._collect()
            return True
        if not self._idle and not self.scheduler.sequences:
            self._idle, self._latest = True, None
            self.scheduler.check()
            self._send(Idle(self.scheduler.load()))
        return False

    def _launch(self, step: Step) -> None:
        self._send(step)  # first: a step that hangs or dies reports nothing afterwards
        if self._unseen:
            for seq in sorted(step.seqs & self._unseen.keys()):
                submit = self._unseen.pop(seq)
                self.runner.add(seq, submit.prompt, submit.params, submit.output)
        try:
            self.runner.launch(step)
        except MemoryError:
            while self._launched:
                self._collect()
            if not self.scheduler.undo(step):
                raise
            self._send(Stepped(step.index, load=self.scheduler.load(), out_of_memory=True))
        else:
            self._launched.append(step)

    def _collect(self) -> None:
        result = self.scheduler.commit(self._launched.popleft(), self.runner.collect())
        self._send(result)
        for seq in {sample.seq for sample in result.samples} - self.scheduler.sequences.keys():
            self.runner.remove(seq)
