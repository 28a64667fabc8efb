"""A wrapper that breaks a runner when a prompt holds `[[fault:KIND]]` or `[[fault:KIND@N]]`.

With `@N` it strikes as output token N is drawn; without, in the request's first step.

    raise, thread   an exception in the step, or in a helper thread
    segv, kill      a native crash; SIGKILL, as the OOM killer sends it
    hang            a step that never returns
    intake          an exception while the engine takes the request in
    commit          an exception in the scheduler, as it takes the request's first token
    spin            the engine's loop runs and plans nothing
    starve          the scheduler passes this request over
    nan             the row reports non-finite logits
    grammar         the row reports that its grammar cannot go on
    grammar_busy    the row reports that its grammar cannot begin yet
    oom, oom_big    out of memory always, or in steps of over 8 tokens
    pair            an exception when two such requests share a step

While the file named by VLSERVE_TEST_BROKEN exists, every step raises. If it lists features, as in
`images logprobs+temperature`, only the steps of requests with one of them do.
"""

import ctypes
import os
import re
import signal
import threading
import time
from collections import deque
from pathlib import Path

from tests.support import fake_runner
from vlserve.engine.scheduler.scheduler import Scheduler
from vlserve.engine.scheduler.sequence import Sequence
from vlserve.messages import Sample
from vlserve.supervisor.features import features_of


def planted():
    raise RuntimeError("a planted fault")


def broken_features():
    try:
        listed = Path(os.environ["VLSERVE_TEST_BROKEN"]).read_text().split()
    except (KeyError, FileNotFoundError):
        return []
    return [set(entry.split("+")) for entry in listed] or [set()]


class Faulty:
    def __init__(self, runner, checkpoint):
        self.runner = runner
        self.capacity = runner.capacity
        self.tokenizer = fake_runner.load_tokenizer(checkpoint)
        self.faults = {}  # seq: (kind, the position from which it strikes)
        self.features = {}
        self.spoilt = deque()
        self.spinning = False
        self.starved = set()
        self.patch_scheduler()

    def patch_scheduler(self):
        plan, fill = Scheduler.plan, Scheduler._fill
        Scheduler.plan = lambda scheduler: None if self.spinning else plan(scheduler)
        Scheduler._fill = lambda scheduler, group: fill(
            scheduler, [seq for seq in group if seq.id not in self.starved]
        )
        add = Scheduler.add

        def add_and_look(scheduler, submit):
            kind, _ = self.directive(submit.prompt)
            self.spinning |= kind == "spin"
            if kind == "intake":
                planted()
            if kind == "starve":
                self.starved.add(submit.seq)
            add(scheduler, submit)

        Scheduler.add = add_and_look
        append = Sequence.append
        Sequence.append = lambda seq, sample: (
            planted() if self.faults[seq.id][0] == "commit" else append(seq, sample)
        )

    def directive(self, prompt):
        found = re.search(
            r"\[\[fault:(\w+)(?:@(\d+))?\]\]", self.tokenizer.decode(list(prompt.token_ids))
        )
        if found is None:
            return None, 0
        return found[1], len(prompt.token_ids) + int(found[2]) if found[2] else 0

    def add(self, seq, prompt, params, output):
        self.faults[seq] = self.directive(prompt)
        self.features[seq] = features_of(prompt, params)
        self.runner.add(seq, prompt, params, output)

    def remove(self, seq):
        del self.faults[seq], self.features[seq]
        self.runner.remove(seq)

    def launch(self, step):
        for broken in broken_features():
            if any(broken <= self.features[seq] for seq in step.seqs):
                planted()
        reach = {work.seq: 0 for work in step.encodes}
        reach |= {chunk.seq: chunk.start + chunk.count for chunk in step.chunks}
        due = {seq: self.faults[seq][0] for seq in reach if reach[seq] >= self.faults[seq][1]}
        kinds = list(due.values())
        if "raise" in kinds or kinds.count("pair") > 1:
            planted()
        if "thread" in kinds:
            thread = threading.Thread(target=planted)
            thread.start()
            thread.join()
        if "segv" in kinds:
            ctypes.string_at(0)
        if "kill" in kinds:
            os.kill(os.getpid(), signal.SIGKILL)
        if "hang" in kinds:
            time.sleep(3600)
        if "oom" in kinds or ("oom_big" in kinds and sum(c.count for c in step.chunks) > 8):
            raise MemoryError("a planted shortage")
        self.runner.launch(step)
        errors = {"nan": "non_finite", "grammar": "grammar", "grammar_busy": "grammar_busy"}
        self.spoilt.append(
            {c.seq: errors[due[c.seq]] for c in step.chunks if due.get(c.seq) in errors}
        )

    def collect(self):
        spoilt = self.spoilt.popleft()
        samples = [sample for sample in self.runner.collect() if sample.seq not in spoilt]
        return samples + [Sample(seq, 0, error=error) for seq, error in spoilt.items()]


def load_fake(settings, checkpoint, tick):
    return Faulty(fake_runner.load(settings, checkpoint, tick), checkpoint)


def load_real(settings, checkpoint, tick):
    from vlserve.engine.runner.loader import load

    return Faulty(load(settings, checkpoint, tick), checkpoint)
