"""The real dispatcher, blame, watchdog, engine loop and scheduler around the hashing fake model.

One seed fixes the capacity, the requests, and every arrival, cancel, delay and fault. A stormy
phase is followed by a calm one, in which everything must finish. In some seeds, a feature breaks
the engine for a while.
"""

import itertools
import random
from collections import Counter, deque
from types import SimpleNamespace

from msgspec import structs

from tests.support.fake_runner import FakeRunner, calm_output
from vlserve.engine.core import Engine
from vlserve.errors import ApiError
from vlserve.messages import (
    Aborted,
    Capacity,
    Fault,
    Heartbeat,
    Ping,
    Sample,
    Step,
    Stepped,
    Taken,
    Taking,
)
from vlserve.supervisor.canary import canary_params, canary_prompt
from vlserve.supervisor.dispatcher import Dispatcher
from vlserve.supervisor.features import features_of, find_broken
from vlserve.supervisor.generation import Generation, Origin
from vlserve.supervisor.outages import Outage, Outages
from vlserve.types import Grid, ImageSpan, Pixels, Prompt, SamplingParams

ALPHABET = list(range(12))
STORM_ROUNDS = 80
CALM_ROUNDS = 20_000
WATCHDOG_ROUNDS = 25
POISONS = ("step", "outside_step", "nan", "oom", "pair")
FEATURE_FAULTS = ("images", "temperature", "prediction", "images temperature", "prompt_logprobs")
VISION = SimpleNamespace(patch_size=1, merge_size=1, tile_size=None, temporal_patch_size=1)
FIRST_CANARY = 10_000
PIXELS = Pixels(1, 1, 1, bytes(3))


class Planted(Exception):
    pass


class StormyRunner(FakeRunner):
    def __init__(self, world):
        super().__init__(world.capacity, ALPHABET)
        self.world = world

    def launch(self, step):
        world = self.world
        due = {c.seq: world.poison_due(c.seq, c.start + c.count) for c in step.chunks}
        kinds = list(due.values())
        if "step" in kinds or kinds.count("pair") > 1 or world.feature_strikes(step):
            raise Planted
        size = sum(chunk.count for chunk in step.chunks) + len(step.encodes)
        if "oom" in kinds or (size > 1 and world.chance(0.02)):
            self.learn_blocks(step)
            self.spoil(step.chunks)
            if step.index % 2:  # it failed before it had read the step
                self.tables |= {chunk.seq: () for chunk in step.chunks}
            raise MemoryError
        super().launch(step)
        if spoilt := [chunk for chunk in step.chunks if due[chunk.seq] == "nan"]:
            self.spoil(spoilt)
            samples = [sample for sample in self.results[-1] if due[sample.seq] != "nan"]
            self.results[-1] = samples + [Sample(c.seq, 0, error="non_finite") for c in spoilt]

    def spoil(self, chunks):
        """What a failed step wrote is rubbish."""
        for chunk in chunks:
            for position in range(chunk.start, chunk.start + chunk.count + len(chunk.draft)):
                self.slots[self.slot(chunk, position)] = ("nan", "nan")
            if chunk.state is not None:
                self.states[chunk.state.target] = "nan"


class World:
    def __init__(self, seed, recurrent, drafts):
        self.random = rng = random.Random(seed)
        # Drafts have a generator of their own, so that they do not shift a seed's other choices.
        self.guesser = random.Random(seed) if drafts else None
        block_size = rng.choice([1, 2, 4, 8])
        blocks = rng.randint(24, 120) // block_size
        self.capacity = Capacity(
            num_blocks=blocks,
            block_size=block_size,
            max_model_len=min(48, blocks * block_size),
            max_num_seqs=rng.randint(1, 8),
            max_num_batched_tokens=rng.choice([1, 3, 8, 32]),
            encoder_cache_tokens=rng.choice([6, 9, 30]),
            encoder_stages=rng.randint(1, 3),
            encoder_budget=rng.choice([1, 6, 40]),
            lookahead=rng.random() < 0.5,
        )
        if recurrent:
            slots = self.capacity.max_num_seqs + rng.choice([0, 1, 2, 8])
            self.capacity = structs.replace(self.capacity, state_slots=slots)
        elif guesser := self.guesser:
            rows, cost = guesser.choice([0, 3, 12, 12]), guesser.choice([0.0, 0.05, 0.3])
            self.capacity = structs.replace(self.capacity, draft_rows=rows, row_cost=cost)
        self.prefix_caching = rng.random() < 0.85
        self.stormy = True
        self.now = 0
        self.dispatcher = Dispatcher(WATCHDOG_ROUNDS, self)
        self.generations, self.poisons = [], {}
        self.cancelled, self.ends, self.counts = set(), Counter(), Counter()
        self.killed_alone = Counter()
        # As for drafts, a generator of its own.
        fate = random.Random(-seed - 1)
        self.broken = frozenset(fate.choice(FEATURE_FAULTS).split())
        breaks = fate.randrange(STORM_ROUNDS) if fate.random() < 0.3 else CALM_ROUNDS
        self.broken_rounds = range(breaks, breaks + fate.choice([5, 40, 400]))
        self.outages, self.features = Outages(), {}
        self.canaries, self.testing = itertools.count(FIRST_CANARY), None
        self.start_engine()
        self.dispatcher.resume()

    def submitted(self, submit, generation):
        self.features[submit.seq] = features_of(submit.prompt, submit.params)

    def released(self, generation):
        self.ends[generation.seq] += 1

    def chance(self, probability):
        return self.stormy and self.random.random() < probability

    def poison_due(self, seq, position):
        kind, start = self.poisons.get(seq, (None, 0))
        if kind == "outside_step":
            kind = "intake" if seq % 2 else "plan"
        return kind if position >= start else None

    def feature_strikes(self, step):
        broken = self.now in self.broken_rounds
        return broken and any(self.broken <= self.features[seq] for seq in step.seqs)

    def start_engine(self):
        self.to_engine, self.from_engine = deque(), deque()
        self.engine = Engine(StormyRunner(self), self.engine_says, self.prefix_caching)
        self.dispatcher.attach(self.to_engine.append)

    def engine_says(self, message):
        self.from_engine.append(message)
        if isinstance(message, Taking) and self.poison_due(message.seq, 99) == "intake":
            raise Planted

    def new_prompt(self):
        """Often a continuation of an earlier one, or its text around another image."""
        rng, room = self.random, self.capacity.max_model_len - 1
        tokens, spans = [], []
        if self.generations and rng.random() < 0.6:
            earlier = rng.choice(self.generations)
            tokens = [*earlier.prompt.token_ids, *earlier.output][: rng.randint(1, room)]
            spans = [span for span in earlier.prompt.spans if span.end <= len(tokens)]
            if spans and rng.random() < 0.3:
                spans[-1] = self.new_span(spans[-1].offset, spans[-1].length)
        for _ in range(rng.randint(0 if tokens else 1, 3)):
            length = rng.randint(1, 6)
            if len(tokens) + length > room:
                break
            if rng.random() < 0.4:
                spans.append(self.new_span(len(tokens), length))
                tokens += [0] * length
            else:
                tokens += rng.choices(ALPHABET[:3], k=length)
        return Prompt(tuple(tokens), tuple(spans), {span.digest: PIXELS for span in spans})

    def new_span(self, offset, length):
        return ImageSpan(offset, length, Grid(1, 1, length), f"{length}:{self.random.randrange(3)}")

    def foretell(self, prompt, params):
        """The answer and what would follow it, with tokens changed, dropped and added."""
        rng, errors = self.guesser, self.guesser.choice([0, 0.1, 0.3, 1])
        endless = structs.replace(params, max_tokens=params.max_tokens + 5, stop_token_ids=())
        return tuple(
            guess
            for token in calm_output(prompt, endless, ALPHABET, 60)
            for guess in (
                rng.choices(ALPHABET, k=rng.randrange(3)) if rng.random() < errors else [token]
            )
        )

    def arrive(self):
        rng, seq, prompt = self.random, len(self.generations) + 1, self.new_prompt()
        params = SamplingParams(
            max_tokens=rng.choice([1, 4, 12, 40]),
            seed=seq,
            temperature=rng.choice([0.0, 1.0]),
            stop_token_ids=rng.choice([(), (11,)]),
        )
        if self.guesser and self.guesser.random() < 0.5:
            params = structs.replace(params, prediction=self.foretell(prompt, params))
        if self.guesser and self.guesser.random() < 0.2:
            prompt = structs.replace(prompt, text_layer=self.foretell(prompt, params))
        if self.guesser and self.guesser.random() < 0.1:
            params = structs.replace(params, prompt_logprobs=0)
        if rng.random() < 0.12:
            self.poisons[seq] = (rng.choice(POISONS), rng.randint(1, len(prompt.token_ids)))
        generation = Generation(
            seq,
            Origin(str(seq), "simulation", arrival=0),
            prompt,
            params,
            rng.random() < 0.25,
            lambda generation: self.dispatcher.end(generation, None),
        )
        self.generations.append(generation)
        self.dispatcher.add(generation)
        self.turn_away()

    def turn_away(self):
        for generation in list(self.dispatcher.open.values()):
            refusal = self.outages.refusal(generation.prompt, generation.params, self.now)
            if refusal and generation.seq < FIRST_CANARY:
                self.dispatcher.end(generation, refusal)

    def send_canary(self, features):
        prompt = canary_prompt(features, VISION, self.capacity.max_model_len)
        canary = Generation(
            next(self.canaries),
            Origin("canary", "canary", arrival=0),
            prompt,
            canary_params(features),
            False,
            lambda generation: self.dispatcher.end(generation, None),
        )
        self.dispatcher.try_canary(canary)
        return canary

    async def breaks(self, features):
        """A canary in an engine that has nothing else, and meets no storm."""
        stormy, self.stormy = self.stormy, False
        canary = self.send_canary(features)
        try:
            while not canary.ended:
                self.run_engine()
                self.read_engine()
        except Planted:
            self.read_engine()
            self.replace_engine("Planted", canary)
        self.stormy = stormy
        return canary.outcome is None

    def retry_canary(self):
        """A canary beside the requests, once an outage's pause is over."""
        if self.testing and self.testing[1].ended:
            outage, canary = self.testing
            self.testing = None
            if isinstance(canary.outcome, str):
                self.counts["features restored"] += 1
                self.outages.end(outage)
            else:
                outage.back_off(self.now, 0)
        elif not self.testing and (outage := self.outages.due(self.now)):
            self.testing = outage, self.send_canary(outage.features)

    def run_engine(self):
        while self.to_engine and not self.chance(0.2):
            self.engine.handle(self.to_engine.popleft())
        if any(self.poison_due(seq, 99) == "plan" for seq in self.engine.scheduler.sequences):
            raise Planted
        self.engine.step()
        self.engine.scheduler.check()
        assert self.engine.runner.sequences.keys() <= self.engine.scheduler.sequences.keys()

    def read_engine(self, lagging=True):
        while self.from_engine and not (lagging and self.chance(0.2)):
            match message := self.from_engine.popleft():
                case Step():
                    self.counts["steps"] += 1
                    self.dispatcher.planned(message, self.now)
                case Stepped():
                    self.counts["out of memory"] += message.out_of_memory
                    for generation, _ in self.dispatcher.stepped(message):
                        self.dispatcher.end(generation, ApiError(500, "engine_fault", "nan"))
                case Taking(seq):
                    self.dispatcher.taking(seq)
                case Taken(seq):
                    self.dispatcher.taken(seq)
                case Aborted(seq):
                    self.dispatcher.aborted(seq)
                case Heartbeat():
                    self.dispatcher.watchdog.heard()

    def replace_engine(self, cause, canary, outside=False):
        self.counts["restarts"] += 1
        self.tally()
        fault = Fault(kind="exception", detail=cause)
        verdict = self.dispatcher.fail(fault, cause, self.now, outside=outside)
        if outside and len(verdict.fault.seqs) == 1:
            self.killed_alone[verdict.fault.seqs[0]] += 1
        if canary in verdict.suspects:
            self.dispatcher.blame.convict(canary.seq)
        if canary is not None:
            canary.cancel()
        self.start_engine()
        return verdict.accused

    def restart(self, cause, outside=False):
        if accused := self.replace_engine(cause, self.testing and self.testing[1], outside):
            broken = at_once(find_broken(self.features[accused.seq], self.breaks))
            self.dispatcher.blame.convict(accused.seq)
            if broken is None:
                self.counts["convictions"] += 1
                self.dispatcher.end(accused, ApiError(500, "engine_fault", cause))
            else:
                assert broken == self.broken, f"{set(broken)} works, and was refused"
                self.counts["features refused"] += 1
                self.outages.begin(outage := Outage(broken, "exception", None))
                outage.back_off(self.now, 0)
                self.turn_away()
        self.dispatcher.resume()

    def tally(self):
        load = self.engine.scheduler.load()
        self.counts["preemptions"] += load.preemptions
        self.counts["prefix hits"] += load.prefix_hits
        self.counts["image hits"] += load.image_hits
        self.counts["drafts accepted"] += load.drafts_accepted
        self.counts["drafts rejected"] += load.drafted - load.drafts_accepted

    def round(self):
        self.now += 1
        if self.chance(0.2):
            self.arrive()
        if self.dispatcher.open and self.chance(0.03):
            generation = self.random.choice(list(self.dispatcher.open.values()))
            self.cancelled.add(generation.seq)
            generation.cancel()
        self.retry_canary()
        self.to_engine.append(Ping())
        try:
            self.run_engine()
        except (Planted, MemoryError) as error:
            self.read_engine(lagging=False)
            self.restart(type(error).__name__)
        self.read_engine()
        if self.chance(0.01):
            self.restart("SIGKILL", outside=True)
        fault = self.dispatcher.watchdog.advance(1)
        assert fault is None, f"the watchdog fired: {fault}"

    def check_outcome(self, generation):
        seq, capacity = generation.seq, self.capacity
        assert self.ends[seq] == 1, f"request {seq} ended {self.ends[seq]} times"
        right = calm_output(generation.prompt, generation.params, ALPHABET, capacity.max_model_len)
        assert generation.output == right[: len(generation.output)], f"request {seq} is wrong"
        poison = self.poisons.get(seq, ("pair",))[0]
        if isinstance(generation.outcome, ApiError) and generation.outcome.status == 503:
            assert self.broken <= features_of(generation.prompt, generation.params), (
                f"{seq} was turned away"
            )
        elif isinstance(generation.outcome, ApiError):
            # Two kills of one lone request at the same tokens look just like a fault of its own.
            assert poison != "pair" or self.killed_alone[seq] >= 2, f"innocent {seq} was failed"
        elif seq not in self.cancelled:
            assert generation.output == right, f"request {seq} was cut short"


def at_once(coroutine):
    """The result of a coroutine that never waits."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("it waits")


def simulate(seed, recurrent=False):
    """Raises if an invariant breaks. Returns counts of what happened."""
    world = World(seed, recurrent, drafts=True)
    for _ in range(STORM_ROUNDS):
        world.round()
    world.stormy = False
    while world.dispatcher.open or world.to_engine or world.testing:
        assert world.now < CALM_ROUNDS, "some requests never end"
        world.round()
    world.outages = Outages()
    for _ in range(2):
        world.round()
    assert not world.engine.scheduler.sequences and not world.engine.runner.sequences
    assert world.engine.scheduler.load().cache_usage == 0
    for generation in world.generations:
        world.check_outcome(generation)
    world.tally()
    return world.counts + Counter(requests=len(world.generations))
