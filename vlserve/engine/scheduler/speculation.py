"""Adds drafts to a planned step, as far as they are expected to give more tokens a second.

A draft changes no token: the runner draws after each guess as it would have without it, and keeps
the draws up to the first that differs from its guess.
"""

from collections import Counter
from itertools import takewhile

from msgspec import structs

from vlserve.engine.scheduler.cache_manager import CacheManager
from vlserve.engine.scheduler.drafter import LONGEST_DRAFT, Draft
from vlserve.engine.scheduler.sequence import Sequence
from vlserve.messages import Capacity, Chunk, Sample

# What lookahead saves, as a share of a step with one row. No step can be planned behind a draft.
LOOKAHEAD_WORTH = 0.2


class Speculation:
    def __init__(
        self, capacity: Capacity, cache: CacheManager, sequences: dict[int, Sequence]
    ) -> None:
        self._capacity = capacity
        self._cache = cache
        self._sequences = sequences
        # The drafts in flight. Until they are judged, no one knows where their sequences go on.
        self.pending: dict[int, Draft] = {}
        self.drafts = self.drafted = self.accepted = 0

    def extend(self, chunks: list[Chunk], tokens: int) -> list[Chunk]:
        """The chunks with their drafts, which take at most `tokens` of the step's budget."""
        room = min(tokens, self._capacity.draft_rows - len(chunks))
        if room <= 0:
            return chunks
        seqs = [self._sequences[chunk.seq] for chunk in chunks if self._decodes(chunk)]
        if not seqs or (self._capacity.lookahead and len(seqs) < len(chunks)):
            return chunks  # Launching a prompt's work is what lookahead hides best.
        least = self._capacity.row_cost * len(seqs) / self._time(len(seqs))
        drafts = {seq.id: _draft(seq, least) for seq in seqs}
        for seq_id, depth in self._depths(drafts, room).items():
            seq, draft = self._sequences[seq_id], drafts[seq_id]
            if depth := self._cache.reserve(seq, seq.planned + depth) - seq.planned:
                self.pending[seq_id] = draft._replace(tokens=draft.tokens[:depth])
        return [self._with_draft(c) if c.seq in self.pending else c for c in chunks]

    def judge(self, chunk: Chunk, samples: list[Sample]) -> list[Sample]:
        """Count how a chunk's draft fared. A prediction's counts go into the samples."""
        if samples[0].error == "non_finite":
            # A guess may have spoilt the rows beside it, so the chunk comes again with none.
            self._sequences[chunk.seq].speculates = False
            return []
        right = len(samples) - 1
        self.drafts += 1
        self.drafted += len(chunk.draft)
        self.accepted += right
        if not self.pending[chunk.seq].predicted:
            return samples
        last = structs.replace(samples[-1], rejected=len(chunk.draft) - right)
        return [*(structs.replace(sample, accepted=True) for sample in samples[:-1]), last]

    def close(self, chunks: tuple[Chunk, ...]) -> None:
        """The step of these chunks is over, or undone."""
        if self.pending and any(chunk.draft for chunk in chunks):
            self.pending.clear()

    def _decodes(self, chunk: Chunk) -> bool:
        seq = self._sequences[chunk.seq]
        return chunk.sample and chunk.count == 1 and chunk.start >= seq.prompt_length

    def _time(self, rows: int) -> float:
        return 1 + self._capacity.row_cost * (rows - 1)

    def _depths(self, drafts: dict[int, Draft], room: int) -> Counter[int]:
        """Guesses are taken, the likeliest first, while each raises the step's tokens a second."""
        guesses = [(chance, seq) for seq, draft in drafts.items() for chance in draft.chances]
        depths: Counter[int] = Counter()
        rows, expected = len(drafts), float(len(drafts))
        plain = expected / self._time(rows)
        for chance, seq in sorted(guesses, reverse=True)[:room]:
            if chance * self._time(rows) <= self._capacity.row_cost * expected:
                break
            depths[seq] += 1
            rows, expected = rows + 1, expected + chance
        lost = LOOKAHEAD_WORTH * self._capacity.lookahead
        return depths if expected / (self._time(rows) + lost) > plain else Counter()

    def _with_draft(self, chunk: Chunk) -> Chunk:
        _, blocks = self._sequences[chunk.seq].announce_blocks()
        draft = tuple(self.pending[chunk.seq].tokens)
        return structs.replace(chunk, blocks=chunk.blocks + blocks, draft=draft)


def _draft(seq: Sequence, least: float) -> Draft:
    """For a sequence whose next chunk is planned."""
    if not seq.speculates:
        return Draft()
    draft = seq.drafter.draft(seq.tokens, least)
    forced = seq.forced[:LONGEST_DRAFT]
    if forced and tuple(draft.tokens[: len(forced)]) != forced:
        draft = Draft(forced, [1.0] * len(forced))
    # With lookahead, the first guess stands for a token that an earlier step is still drawing.
    start = seq.drawing - 1
    going_on = len([*takewhile(lambda token: token not in seq.stop_tokens, draft.tokens)])
    cut = slice(start, min(going_on, start + seq.limit - seq.length))
    return Draft(draft.tokens[cut], draft.chances[cut], draft.predicted)
