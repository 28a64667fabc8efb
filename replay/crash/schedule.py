"""Give a bundle's requests to a fresh engine, scheduler and all, as they came to the recorded one.

Time is counted in steps, so a run does not depend on the machine's speed.
"""

from collections import deque
from collections.abc import Callable

from msgspec import Struct, structs

from replay.crash.script import submission
from vlserve.engine.core import Engine
from vlserve.engine.interface import Runner
from vlserve.journal import bundle as stored
from vlserve.messages import Abort, Capacity, Fault, FromEngine, Rejoin, Step, Stepped, Submit
from vlserve.supervisor.watchdog import Watchdog

# The watchdog's timeout, in turns of the engine's loop. The simulation holds a sound one to this.
PATIENCE = 25

Message = Submit | Abort | Rejoin


class Schedule(Struct, tag=True):
    capacity: Capacity
    prefix_caching: bool
    messages: list[tuple[int, Message]]  # each with the step after which it is given
    last_step: int


def write_schedule(bundle: stored.Bundle, capacity: Capacity) -> Schedule:
    capacity = _as_recorded(bundle.manifest.limits, capacity)
    first, last = (bundle.steps[0].index, bundle.steps[-1].index) if bundle.steps else (1, 0)
    work: dict[int, list[stored.Step]] = {seq: [] for seq in bundle.sequences}
    for step in bundle.steps:
        for seq in step.seqs:
            work[seq].append(step)
    early: list[Submit] = []
    messages: list[tuple[int, Submit | Abort | Rejoin]] = []
    for seq, sequence in sorted(bundle.sequences.items()):
        submit, steps = _on_arrival(bundle, sequence, work[seq]), work[seq]
        joined, left = sequence.joined, sequence.left
        if joined is None:
            joined = steps[0].index - 1 if steps else last
        if not _fits(submit, capacity) or (left is not None and left < first - 1):
            continue
        if joined < first - 1:
            early.append(submit)
        else:
            messages.append((joined, submit))
        if submit.isolated and (shared := [step for step in steps if len(step.seqs) > 1]):
            messages.append((shared[0].index - 1, Rejoin(seq)))
        if left is not None:
            messages.append((left, Abort(seq)))
    start = first - 1 - sum(_steps_to_compute(submit, capacity) for submit in early)
    ordered = sorted([*((start, submit) for submit in early), *messages], key=lambda item: item[0])
    caching = bundle.manifest.settings.get("enable_prefix_caching") is not False
    return Schedule(capacity, caching, ordered, max([last, *(step for step, _ in ordered)]))


def _as_recorded(limits: stored.Capacity, here: Capacity) -> Capacity:
    """The recorded limits, as far as this runner allows."""
    sizes = {
        name: min(size, getattr(here, name))
        for name, size in structs.asdict(limits).items()
        if size is not None and name not in ("encoder_stages", "lookahead")
    }
    sizes["max_model_len"] = min(sizes["max_model_len"], sizes["num_blocks"] * here.block_size)
    lookahead = here.lookahead if limits.lookahead is None else limits.lookahead
    return structs.replace(here, **sizes, lookahead=lookahead)


def _on_arrival(
    bundle: stored.Bundle, sequence: stored.Sequence, steps: list[stored.Step]
) -> Submit:
    """With the tokens that it had before these steps. The later ones are drawn again."""
    submit = submission(bundle, sequence)
    draws = (c for step in steps for c in step.chunks if c.seq == sequence.seq and c.sample)
    if (draw := next(draws, None)) is None:
        return submit
    return structs.replace(submit, output=submit.output[: draw.end - len(sequence.token_ids)])


def _fits(submit: Submit, capacity: Capacity) -> bool:
    """The server submits no other."""
    room = min(submit.params.max_tokens, capacity.max_model_len - len(submit.prompt.token_ids))
    longest = max((span.length for span in submit.prompt.spans), default=0)
    return len(submit.output) < room and longest <= capacity.encoder_cache_tokens


def _steps_to_compute(submit: Submit, capacity: Capacity) -> int:
    """At most, for what a sequence had computed before the first recorded step."""
    tokens = len(submit.prompt.token_ids) + len(submit.output)
    stages = len(submit.prompt.spans) * capacity.encoder_stages
    return -(-tokens // capacity.max_num_batched_tokens) + stages


class Playback:
    """`reached` is told the number of each step before it runs."""

    def __init__(self, runner: Runner, schedule: Schedule, reached: Callable[[int], None]) -> None:
        runner.capacity = schedule.capacity  # no more than it has
        self.engine = Engine(runner, self._hear, schedule.prefix_caching)
        self._reached = reached
        self._watchdog = Watchdog(PATIENCE)
        self._messages = deque(schedule.messages)
        self._last_step = schedule.last_step
        self._now = self._messages[0][0] if self._messages else 0

    def run(self) -> Fault | None:
        """A stall or a starvation, if there is one. Otherwise the runner is left empty."""
        while self._now < self._last_step + 3 * PATIENCE:
            while self._messages and self._messages[0][0] <= self._now:
                self._give(self._messages.popleft()[1])
            if not self.engine.step():
                if self._messages:
                    self._now = self._messages[0][0]
                elif not self.engine.scheduler.sequences:
                    break
            self._watchdog.heard()
            if fault := self._watchdog.advance(1):
                what = "a request was passed over" if fault.seqs else "no request advanced"
                return structs.replace(fault, detail=f"{what} for {PATIENCE} turns of the loop")
        for seq in list(self.engine.scheduler.sequences):
            self._give(Abort(seq))
        while self.engine.step():
            pass
        return None

    def _give(self, message: Message) -> None:
        if isinstance(message, Submit):
            self._watchdog.watch(message)
        elif isinstance(message, Abort):
            self._watchdog.forget(message.seq)
        self.engine.handle(message)

    def _hear(self, message: FromEngine) -> None:
        if isinstance(message, Step):
            self._now += 1
            self._reached(self._now)
            self._watchdog.planned(message)
        elif isinstance(message, Stepped):
            self._watchdog.stepped()
            failed = (sample.seq for sample in message.samples if sample.error)
            for seq in (*failed, *(seq for seq, _ in message.finished)):
                self._watchdog.forget(seq)
