"""From logits to tokens: biases, penalties, masks, the draw and log-probabilities."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlserve.engine.sampling.draw import Upload, draw_on_device, draw_on_host, uniform
from vlserve.engine.sampling.grammar import Grammars
from vlserve.engine.sequence import SequenceState
from vlserve.messages import RowError, Sample

# Always this many: which of two equal alternatives is listed must not depend on other rows.
ALTERNATIVES = 20
# A repetition penalty is held within this factor of 1, so that no logit overflows.
PENALTY_LIMIT = 1e20
MINUS_INFINITY_BITS = np.float32(-np.inf).view(np.uint32)


@dataclass
class Row:
    """A sequence that draws its output token number `index`."""

    seq: int
    state: SequenceState
    index: int
    error: RowError | None = None


class Drawn(NamedTuple):
    """A step's results, still on the device."""

    tokens: Tensor  # [rows]
    sums: Tensor  # [rows]: finite when the row's logits are
    # For the rows that asked, [rows, 1 + alternatives]: the drawn token, then the likeliest.
    ids: Tensor
    logprobs: Tensor


class Sampler:
    def __init__(self, grammars: Grammars, upload: Upload) -> None:
        self._grammars = grammars
        self._upload = upload

    def draw(self, logits: Tensor, rows: Sequence[Row]) -> Drawn:
        """Never waits for the device. Overwrites `logits`, and may set a row's `error`."""
        sums = logits.sum(1)
        asked = [i for i, row in enumerate(rows) if row.state.params.logprobs is not None]
        logprobs = self._select(logits, asked).log_softmax(1) if asked else None
        self._discourage_repeats(logits, rows)
        self._add_biases(logits, rows)
        self._mask(logits, rows)
        tokens = self._choose(logits, rows)
        if logprobs is None:
            return Drawn(tokens, sums, tokens[:0], sums[:0])
        likeliest = logprobs.topk(min(ALTERNATIVES, logits.shape[1])).indices
        ids = torch.cat([self._select(tokens, asked)[:, None], likeliest], dim=1)
        return Drawn(tokens, sums, ids, logprobs.gather(1, ids))

    def _select(self, tensor: Tensor, rows: list[int]) -> Tensor:
        if len(rows) == len(tensor):
            return tensor
        return tensor.index_select(0, self._upload(np.array(rows)))

    def _choose(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        params = [row.state.params for row in rows]
        numbers = [uniform(row.state.params.seed, row.index) for row in rows]
        if not logits.is_cpu:
            return draw_on_device(logits, params, numbers, self._upload)
        with np.errstate(all="ignore"):
            tokens = list(map(draw_on_host, logits.numpy(), params, numbers))
        return torch.from_numpy(np.array(tokens))

    def _discourage_repeats(self, logits: Tensor, rows: Sequence[Row]) -> None:
        """The prompt's tokens count too, as in transformers."""
        places, factors = [], []
        for number, row in enumerate(rows):
            if (factor := row.state.params.repetition_penalty) != 1:
                said = np.array(row.state.output(row.index), np.int64)
                seen = np.concatenate([row.state.distinct_prompt_tokens, said])
                places.append(seen + number * logits.shape[1])
                factor = min(max(factor, 1 / PENALTY_LIMIT), PENALTY_LIMIT)
                factors.append(np.full(len(seen), factor, np.float32))
        if places:
            where, by = self._upload(np.concatenate(places)), self._upload(np.concatenate(factors))
            values = logits.take(where)
            # A token that is listed twice is given the same value twice.
            logits.put_(where, torch.where(values > 0, values / by, values * by))

    def _add_biases(self, logits: Tensor, rows: Sequence[Row]) -> None:
        biases = {
            number * logits.shape[1] + token: bias
            for number, row in enumerate(rows)
            for token, bias in _biases(row).items()
        }
        if biases:
            where = self._upload(np.array(list(biases)))
            amounts = self._upload(np.array(list(biases.values()), np.float32))
            logits.put_(where, logits.take(where) + amounts)

    def _mask(self, logits: Tensor, rows: Sequence[Row]) -> None:
        for number, row in enumerate(rows):
            if row.state.params.grammar is None:
                continue
            allowed = self._grammars.allowed(row.state, row.index)
            if allowed is None:
                row.error = "grammar"
            elif logits.is_cpu:  # masked_fill_ goes an entry at a time there, and wakes threads
                bias = (~allowed * MINUS_INFINITY_BITS).view(np.float32)
                with np.errstate(invalid="ignore"):  # a row that is not finite fails anyway
                    logits.numpy()[number] += bias
            else:
                logits[number].masked_fill_(self._upload(~allowed), -torch.inf)


def read_samples(drawn: Drawn, rows: Sequence[Row]) -> list[Sample]:
    """One for each row. `drawn` is on the host by now."""
    finite = np.isfinite(drawn.sums.numpy()).tolist()
    reports = zip(drawn.ids.tolist(), drawn.logprobs.tolist(), strict=True)
    samples = []
    for row, token, sound in zip(rows, drawn.tokens.tolist(), finite, strict=True):
        count = row.state.params.logprobs
        pairs = [] if count is None else list(zip(*next(reports), strict=True))
        if error := (row.error if sound else "non_finite"):
            samples.append(Sample(row.seq, 0, error=error))
        elif count is None:
            samples.append(Sample(row.seq, token))
        else:
            top = sorted(pairs[1:], key=lambda pair: (-pair[1], pair[0]))[:count]
            samples.append(Sample(row.seq, token, pairs[0][1], tuple(top)))
    return samples


def _biases(row: Row) -> dict[int, float]:
    """Presence and frequency count the output alone, as at OpenAI."""
    params = row.state.params
    biases = dict(params.logit_bias)
    if params.presence_penalty or params.frequency_penalty:
        for token, count in Counter(row.state.output(row.index)).items():
            penalty = params.presence_penalty + params.frequency_penalty * count
            biases[token] = biases.get(token, 0) - penalty
    if row.index < params.min_tokens:
        biases |= dict.fromkeys(params.stop_token_ids, -np.inf)
    return biases
