"""Our own engine as a backend: it prepares a request, submits its choices, and follows them."""

import asyncio
import itertools
import time
from functools import partial

from vlserve.checkpoint import checkpoint_for
from vlserve.config import Settings
from vlserve.journal.flight import FlightRecorder
from vlserve.messages import Load
from vlserve.serving.backend import Backend
from vlserve.serving.choice import Choice, prompt_scores
from vlserve.serving.events import Emit, PromptScored, Started, Usage
from vlserve.serving.prepare import Preparer
from vlserve.serving.request import Json, Request
from vlserve.spec import Checkpoint
from vlserve.supervisor.child import Launcher
from vlserve.supervisor.generation import Generation, Origin
from vlserve.supervisor.supervisor import Supervisor
from vlserve.tasks import together

# Between turns of the event loop: scores of a prompt, and of each choice's tokens.
SCORES_AT_ONCE, SAMPLES_AT_ONCE = 64, 16


class EngineBackend(Backend):
    # Once the model is found.
    supervisor: Supervisor
    _preparer: Preparer

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint | None = None,
        launcher: Launcher | None = None,
    ) -> None:
        """With no checkpoint given, `find_model` finds or downloads it."""
        super().__init__(settings)
        self._given = checkpoint
        self._created = int(time.time())
        self._built = False
        self._launcher = launcher or Launcher()

    async def find_model(self) -> Checkpoint:
        settings = self.settings
        self._launcher.warm()  # The engine imports torch while the checkpoint is found.
        checkpoint = self._given or await asyncio.to_thread(checkpoint_for, settings)
        self._preparer = await asyncio.to_thread(
            Preparer, settings, checkpoint, lambda kind: self.metrics.faults.labels(kind).inc()
        )
        recorder = FlightRecorder(
            settings,
            checkpoint,
            decode=lambda tokens: self._preparer.tokenizer.decode(tokens, False),
            on_fault=lambda incident: self.on_fault(incident),  # which is set later
        )
        self.supervisor = Supervisor(
            settings, checkpoint, self.metrics, self.admission, self._launcher, recorder
        )
        self.given_up, self._built = self.supervisor.given_up, True
        return checkpoint

    async def start(self) -> None:
        await together(self.supervisor.start(), self._preparer.start())
        self._preparer.fit(self.supervisor.capacity)
        self.metrics.sized(self.supervisor.capacity, self.settings.enable_prefix_caching)
        self.details = self.supervisor.capacity.details

    async def stop(self) -> None:
        if self._built:
            await self.supervisor.stop()
            await self._preparer.close()
        await self._launcher.close()

    async def generate(self, request: Request, emit: Emit) -> None:
        prepared = await self._preparer.prepare(request)
        n, seed = request.sampling.n, prepared.seed
        prompts = [choice.prompt.token_ids for choice in prepared.choices[::n]]
        count, prompt_tokens = len(prepared.choices), sum(map(len, prompts))
        await emit(Started(seed=seed, choices=count, prompt_tokens=prompt_tokens, prompts=prompts))
        seeded = {**request.body, "seed": seed}
        origin = Origin(request.id, request.endpoint, seeded, request.files, request.arrival)
        usage, tokenizer = Usage(prompt_tokens=prompt_tokens), self._preparer.tokenizer
        choices = [Choice(prepared, index, tokenizer, usage) for index in range(count)]
        submit = partial(self.supervisor.submit, origin, background=request.background)
        generations: list[Generation] = []
        try:
            for choice in prepared.choices:
                generations.append(submit(choice.prompt, choice.params))
            if request.prompt_logprobs is not None:
                for index in range(count):
                    await self._score_prompt(index, generations[index - index % n], emit)
            await together(*map(partial(_follow, emit=emit), choices, generations))
        finally:
            for generation in generations:
                generation.cancel()
        usage.cached_tokens = sum(generation.cached_tokens for generation in generations[::n])
        await emit(usage)

    async def _score_prompt(self, index: int, generation: Generation, emit: Emit) -> None:
        first, rest = generation.prompt.token_ids[0], (await generation.peek()).prompt_scores
        scores = prompt_scores(self._preparer.tokenizer, first, rest or ())
        while some := list(itertools.islice(scores, SCORES_AT_ONCE)):
            await emit(PromptScored(index, some))
            await asyncio.sleep(0)

    async def tokenize(self, request: Request) -> Json:
        return await self._preparer.tokenize(request)

    async def health(self) -> Json:
        if not self._built:
            return {"status": "starting", "engine_pid": None, "restarts": 0}
        return self.supervisor.health()

    async def model_card(self) -> Json:
        return {
            "id": self.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "vlserve",
            "root": self.settings.model,
            "max_model_len": self._preparer.max_model_len,
        }

    def describe(self) -> str:
        capacity = self.supervisor.capacity
        tokens = capacity.num_blocks * capacity.block_size
        details = ", ".join(f"{name} {value}" for name, value in capacity.details.items())
        return f"cache {tokens:,} tokens, context {capacity.max_model_len:,}; {details}"

    @property
    def load(self) -> Load:
        return self.supervisor.load


async def _follow(choice: Choice, generation: Generation, emit: Emit) -> None:
    count = 0
    async for sample in generation:
        delta, count = choice.feed(sample), count + 1
        if choice.stopped:
            generation.cancel("stop")
        await emit(delta)
        if choice.stopped:
            break
        if delta.scores and count % SAMPLES_AT_ONCE == 0:  # a backlog would hold the loop
            await asyncio.sleep(0)
    delta = choice.finish(generation.finish_reason)
    if generation.scheduled_at is not None:
        delta.queued = generation.scheduled_at - generation.origin.arrival
    await emit(delta)
