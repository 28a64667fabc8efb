"""From logits to tokens: penalties, biases, masks, the draw and log-probabilities."""

import hashlib
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import structs
from torch import Tensor, cat, empty

from vlserve.engine.sampling.bans import Bans, Mask, all_tokens
from vlserve.engine.sampling.grammar import Grammars
from vlserve.engine.sampling.penalties import Penalties
from vlserve.engine.sampling.turn import Turn
from vlserve.engine.sequence import SequenceState
from vlserve.kernels.reference import Kernels
from vlserve.messages import Sample

# Always this many: which of two equal alternatives is listed must not depend on other rows.
ALTERNATIVES = 20
GREEDY = (0.0, 0.0, 0.0, 1.0, 0.0)
_NOTHING = empty(0)


class Drawn(NamedTuple):
    """A step's results, still on the device."""

    tokens: Tensor  # [rows]
    sums: Tensor  # [rows]: finite when the row's logits are
    # For the rows that asked, [rows, 1 + alternatives]: the drawn token, then the likeliest.
    ids: Tensor
    logprobs: Tensor


def uniform(seed: int, index: int) -> float:
    """The random number in [0, 1) for one token of one request."""
    digest = hashlib.blake2b(b"%d %d" % (seed, index), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


class Sampler:
    """A row is treated as it would be if its draft were the output so far."""

    def __init__(self, kernels: Kernels, grammars: Grammars, seqs: int, vocabulary: int) -> None:
        self._kernels = kernels
        self._grammars = grammars
        self._penalties = Penalties(kernels, seqs, vocabulary)
        self._everything = all_tokens(vocabulary)
        self._bans = weakref.WeakKeyDictionary[SequenceState, Bans]()

    def draw(self, logits: Tensor, turns: Sequence[Turn], token_ids: Tensor) -> Drawn:
        """Never waits for the device. Overwrites `logits`. `token_ids` are the step's inputs."""
        sums = self._kernels.row_sums(logits)
        restricted = [turn for turn in turns if turn.state.restricted]
        masks = self._masks(restricted) if restricted else {}
        asked = [row for t in turns if t.state.params.logprobs is not None for row in _rows(t)]
        logprobs = self._select(logits, asked).log_softmax(1) if asked else None
        if penalized := [turn for turn in turns if turn.state.penalized]:
            self._penalties.apply(logits, penalized, token_ids)
        if biased := [turn for turn in turns if turn.state.params.logit_bias]:
            self._add_biases(logits, biased)
        if masks:
            self._kernels.mask(logits, np.array([*masks], np.int32), np.array([*masks.values()]))
        tokens = self._kernels.draw(logits, _knobs(turns, len(logits)))
        if logprobs is None:
            return Drawn(tokens, sums, _NOTHING, _NOTHING)
        likeliest = logprobs.topk(min(ALTERNATIVES, logits.shape[1])).indices
        ids = cat([self._select(tokens, asked)[:, None], likeliest], dim=1)
        return Drawn(tokens, sums, ids, logprobs.gather(1, ids))

    def _select(self, tensor: Tensor, rows: list[int]) -> Tensor:
        if len(rows) == len(tensor):
            return tensor
        return tensor.index_select(0, self._kernels.upload(np.array(rows)))

    def _add_biases(self, logits: Tensor, turns: Sequence[Turn]) -> None:
        rows = [(row * logits.shape[1], *turn.state.bias) for turn in turns for row in _rows(turn)]
        where = self._kernels.upload(np.concatenate([start + ids for start, ids, _ in rows]))
        amounts = self._kernels.upload(np.concatenate([amounts for _, _, amounts in rows]))
        logits.put_(where, logits.take(where) + amounts)

    def _masks(self, turns: Sequence[Turn]) -> dict[int, Mask]:
        """By row, for the rows in which something is forbidden."""
        parsed = [turn for turn in turns if turn.state.params.grammar is not None]
        answers = iter(self._grammars.masks([(t.state, t.index, t.draft) for t in parsed]))
        rows: dict[int, Mask] = {}
        for turn in turns:
            state = turn.state
            grammar = None if state.params.grammar is None else next(answers)
            if isinstance(grammar, str):
                turn.draft, turn.error = (), grammar
                continue
            if (bans := self._bans.get(state)) is None:
                bans = self._bans[state] = Bans(state, self._everything)
            masks = bans.masks(state, turn.index, turn.draft, grammar.bits if grammar else None)
            turn.draft = turn.draft[: max(len(masks) - 1, 0)]
            if not masks:
                turn.error = "grammar"
            elif grammar and len(masks) == len(grammar.bits):
                turn.forced = tuple(grammar.forced)
            rows |= {row: m for row, m in enumerate(masks, turn.row) if m is not self._everything}
        return rows


def read_samples(drawn: Drawn, turns: Sequence[Turn]) -> list[list[Sample]]:
    """For each turn, its draws up to the first that is not its draft's. `drawn` is on the host.

    A later row that is not finite is left out too: the next step meets it, if it is real.
    """
    tokens, finite = drawn.tokens.tolist(), np.isfinite(drawn.sums.numpy()).tolist()
    scored = list(zip(drawn.ids.tolist(), drawn.logprobs.tolist(), strict=True))
    results, reported = [], 0
    for turn in turns:
        row, count = turn.row, turn.state.params.logprobs
        samples = [Sample(turn.seq, tokens[row])]
        for guess in turn.draft:
            if guess != tokens[row] or not finite[row + 1]:
                break
            row += 1
            samples.append(Sample(turn.seq, tokens[row]))
        if turn.forced and len(samples) > len(turn.draft) and turn.forced[0] == tokens[row]:
            samples[-1] = structs.replace(samples[-1], forced=turn.forced[1:])
        if count is not None:
            samples = [_scored(s, *scored[at], count) for at, s in enumerate(samples, reported)]
            reported += 1 + len(turn.draft)
        error = turn.error if finite[turn.row] else "non_finite"
        results.append([Sample(turn.seq, 0, error=error)] if error else samples)
    return results


def _scored(sample: Sample, ids: list[int], logprobs: list[float], count: int) -> Sample:
    top = sorted(zip(ids[1:], logprobs[1:], strict=True), key=lambda pair: (-pair[1], pair[0]))
    return structs.replace(sample, logprob=logprobs[0], top=tuple(top[:count]))


def _rows(turn: Turn) -> range:
    return range(turn.row, turn.row + 1 + len(turn.draft))


def _knobs(turns: Sequence[Turn], rows: int) -> np.ndarray:
    knobs, width = list(GREEDY * rows), len(GREEDY)
    for turn in turns:
        p = turn.state.params
        if p.temperature and p.top_k != 1:
            for depth in range(1 + len(turn.draft)):
                at, number = (turn.row + depth) * width, uniform(p.seed, turn.index + depth)
                knobs[at : at + width] = p.temperature, p.min_p, p.top_k, p.top_p, number
    return np.array(knobs).reshape(rows, width)
