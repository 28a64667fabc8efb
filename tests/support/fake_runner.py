"""A model without torch whose next token is a hash of everything that the sequence can see.

It keeps a real paged cache and real state slots, so a wrong block table, a stale cache hit or
state, or a missing image changes the tokens or raises. As a server's runner it takes directions
from the prompt's text:

    [[say:TEXT]]    answer TEXT, then stop (the last one in the prompt counts)
    [[slow:0.05]]   each step with this request takes that many seconds

Otherwise it writes lower-case ASCII and never stops by itself. With a temperature, the text
depends on the seed. It knows nothing of grammars, penalties or `logit_bias`.
"""

import re
import time
import zlib
from array import array
from collections import deque
from pathlib import Path

from vlserve.messages import Capacity, PromptScores, Sample


def mix(*values):
    return zlib.crc32(repr(values).encode())


def inputs_of(prompt):
    """What the decoder is given at each position: a token id, or a row of an image."""
    inputs = list(prompt.token_ids)
    for span in prompt.spans:
        inputs[span.offset : span.end] = [(span.digest, i) for i in range(span.length)]
    return inputs


def draw(state, params, index, alphabet):
    return alphabet[mix(state, params.seed if params.temperature else 0, index) % len(alphabet)]


def calm_output(prompt, params, alphabet, max_model_len):
    """What the fake model answers, worked out with no cache and no scheduler."""
    state, output = 0, []
    for value in inputs_of(prompt):
        state = mix(state, value)
    while len(output) < min(params.max_tokens, max_model_len - len(prompt.token_ids)):
        output.append(draw(state, params, len(output), alphabet))
        if output[-1] in params.stop_token_ids:
            break
        state = mix(state, output[-1])
    return output


def prompt_scores(prompt, count):
    """Each token scores -2 and comes second. The alternatives are ids 0, 1 and so on."""
    ids = array("i", (id_ for token in prompt.token_ids[1:] for id_ in (token, *range(count))))
    rows = len(prompt.token_ids) - 1
    logprobs = array("f", [-2, *(-1 - 2 * rank for rank in range(count))] * rows)
    return PromptScores(1 + count, bytes(ids), bytes(logprobs), bytes(array("i", [2] * rows)))


class FakeRunner:
    def __init__(self, capacity, alphabet):
        self.capacity = capacity
        self.alphabet = alphabet
        self.sequences = {}
        self.tables = {}  # by sequence
        self.slots = {}  # (the state before, the state after) for each written slot
        self.states = {-1: 0}  # by state slot
        self.images = {}  # digest: (stages done, tokens)
        self.results = deque()

    def add(self, seq, prompt, params, output):
        assert seq not in self.sequences
        self.sequences[seq] = (prompt, params, inputs_of(prompt) + list(output))

    def remove(self, seq):
        del self.sequences[seq]
        self.tables.pop(seq, None)

    def launch(self, step):
        capacity = self.capacity
        drafted = sum(len(chunk.draft) for chunk in step.chunks)
        assert drafted + sum(c.count for c in step.chunks) <= capacity.max_num_batched_tokens
        assert not drafted or drafted + len(step.chunks) <= capacity.draft_rows
        self.learn_blocks(step)
        assert len(step.chunks) <= capacity.max_num_seqs
        used = [chunk.state for chunk in step.chunks if capacity.state_slots]
        for state in used:
            assert 0 <= state.target < capacity.state_slots
            assert sum(state.target in (other.source, other.target) for other in used) == 1
        for digest in step.evict:
            self.images.pop(digest, None)
        for work in step.encodes:
            span = next(s for s in self.sequences[work.seq][0].spans if s.digest == work.digest)
            assert work.start == 0 or self.images[work.digest][0] == work.start
            self.images[work.digest] = (work.stop, span.length)
            assert (
                sum(tokens for _, tokens in self.images.values()) <= capacity.encoder_cache_tokens
            )
            assert sum(done < capacity.encoder_stages for done, _ in self.images.values()) <= 1
        self.results.append([sample for chunk in step.chunks for sample in self.run(chunk)])

    def learn_blocks(self, step):
        for chunk in step.chunks:
            known = self.tables.get(chunk.seq, ())
            assert chunk.kept <= len(known)
            self.tables[chunk.seq] = known[: chunk.kept] + chunk.blocks

    def collect(self):
        return self.results.popleft()

    def slot(self, chunk, position):
        block, offset = divmod(position, self.capacity.block_size)
        assert self.tables[chunk.seq][block] < self.capacity.num_blocks
        return self.tables[chunk.seq][block], offset

    def run(self, chunk):
        inputs = self.sequences[chunk.seq][2]
        state = 0
        # Every block's ends are read, as attention would read them.
        size = self.capacity.block_size
        for first in range(0, chunk.start, size):
            before = self.slots[self.slot(chunk, first)][0]
            after = self.slots[self.slot(chunk, min(first + size, chunk.start) - 1)][1]
            state = after if before == state else mix("corrupt", state, after)
        if chunk.state is not None and self.states[chunk.state.source] != state:
            state = mix("stale", state)
        stop = chunk.start + chunk.count
        for position in range(chunk.start, stop):
            value = inputs[position]
            if isinstance(value, tuple):
                assert self.images[value[0]][0] == self.capacity.encoder_stages
            before, state = state, mix(state, value)
            self.slots[self.slot(chunk, position)] = (before, state)
        if chunk.state is not None:
            self.states[chunk.state.target] = state
        if not chunk.sample:
            return []
        samples, right = [self.sample(chunk.seq, state, stop)], True
        for position, guess in enumerate(chunk.draft, stop):
            before, state = state, mix(state, guess)
            self.slots[self.slot(chunk, position)] = (before, state)
            if right := right and samples[-1].token == guess:
                samples.append(self.sample(chunk.seq, state, position + 1))
        return samples

    def sample(self, seq, state, position):
        prompt, params, inputs = self.sequences[seq]
        token = self.choose(seq, state, params, position - len(prompt.token_ids))
        if position == len(inputs):
            inputs.append(token)
        scores = None
        if params.prompt_logprobs is not None and position == len(prompt.token_ids):
            scores = prompt_scores(prompt, params.prompt_logprobs)
        if params.logprobs is None:
            return Sample(seq, token, prompt_scores=scores)
        best = -0.1 - state % 1000 / 2000
        others = [other for other in self.alphabet if other != token]
        top = [(token, best), *((other, best - 3 - i) for i, other in enumerate(others))]
        return Sample(seq, token, best, tuple(top[: params.logprobs]), prompt_scores=scores)

    def choose(self, seq, state, params, index):
        return draw(state, params, index, self.alphabet)


class DirectedRunner(FakeRunner):
    def __init__(self, capacity, checkpoint, tick):
        self.tokenizer = load_tokenizer(checkpoint)
        letters = [self.encode(letter)[0] for letter in "abcdefghijklmnopqrstuvwxyz "]
        super().__init__(capacity, letters)
        self.stop_token = checkpoint.stop_token_ids[0]
        self.tick = tick
        self.scripts, self.delays = {}, {}

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def add(self, seq, prompt, params, output):
        super().add(seq, prompt, params, output)
        text = self.tokenizer.decode(list(prompt.token_ids), skip_special_tokens=False)
        if scripts := re.findall(r"\[\[say:(.*?)\]\](?!\])", text, re.S):
            self.scripts[seq] = [*self.encode(scripts[-1]), self.stop_token]
        if delays := re.findall(r"\[\[slow:([\d.]+)\]\]", text):
            self.delays[seq] = float(delays[-1])

    def remove(self, seq):
        super().remove(seq)
        self.scripts.pop(seq, None)
        self.delays.pop(seq, None)

    def launch(self, step):
        delay = max((self.delays.get(seq, 0) for seq in step.seqs), default=0)
        until = time.monotonic() + delay
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))
            self.tick()
        super().launch(step)

    def choose(self, seq, state, params, index):
        script = self.scripts.get(seq, ())
        return script[index] if index < len(script) else super().choose(seq, state, params, index)


def load_tokenizer(checkpoint):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(Path(checkpoint.folder) / "tokenizer.json"))


def load(settings, checkpoint, tick):
    """A token of cache costs 64 bytes."""
    context = settings.max_model_len or min(checkpoint.text.max_positions, 32768)
    tokens = (settings.kv_cache_memory_bytes or 64 * 4 * context) // 64
    blocks = -(-tokens // settings.block_size)
    capacity = Capacity(
        num_blocks=blocks,
        block_size=settings.block_size,
        max_model_len=min(context, blocks * settings.block_size),
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens or 512,
        encoder_cache_tokens=context if checkpoint.vision else 0,
        encoder_stages=2,
        encoder_budget=1024,
        draft_rows=32 if settings.speculative_decoding else 0,
        row_cost=0.2,
        details={"device": "cpu", "backend": "fake", "dtype": "none"},
    )
    return DirectedRunner(capacity, checkpoint, tick)
