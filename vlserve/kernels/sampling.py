"""The sampler's arithmetic in numpy and torch: the reference, and what a CPU runs.

The rule of a draw is one: temperature, then min_p, top_k and top_p, then the token at which the
running sum in id order passes a uniform number. The lowest id wins every tie. Captures depend on
every rounding here. No vocabulary is sorted, which would cost half of a small model's step.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Upload = Callable[[NDArray[Any]], Tensor]

# A token's count holds both whether the prompt has it, and how often the output does.
IN_PROMPT, PER_USE = 1, 2
ID_BITS = 22
ID_MASK = (1 << ID_BITS) - 1
RUN = 256  # the run of this many ids is found first, then the id within it


def penalize(
    logits: Tensor,
    counts: Tensor,
    token_ids: Tensor,
    rows: NDArray[np.int32],
    amounts: NDArray[np.float64],
    upload: Upload,
) -> None:
    """Repetition counts the prompt, as in transformers. The others do not, as at OpenAI."""
    inputs = token_ids.cpu().numpy()
    places, factors, penalties = [], [], []
    for (row, slot, start, stop), (factor, presence, frequency) in zip(
        rows.tolist(), amounts.tolist(), strict=True
    ):
        known, latest = counts[slot].cpu().numpy(), inputs[start:stop]
        seen = known != 0
        seen[latest] = True
        ids = np.flatnonzero(seen)
        uses = known[ids] // PER_USE + np.bincount(ids.searchsorted(latest), minlength=len(ids))
        places.append(ids + row * logits.shape[1])
        factors.append(np.full(len(ids), factor, np.float32))
        penalties.append(((presence + frequency * uses) * (uses > 0)).astype(np.float32))
    where, by, less = (upload(np.concatenate(parts)) for parts in (places, factors, penalties))
    values = logits.take(where)
    logits.put_(where, torch.where(values > 0, values / by, values * by) - less)


def mask(logits: Tensor, rows: NDArray[np.int32], masks: NDArray[np.uint8], upload: Upload) -> None:
    for row, bits in zip(rows.tolist(), masks, strict=True):
        banned = np.unpackbits(~bits, count=logits.shape[1], bitorder="little").view(np.bool_)
        logits[row].masked_fill_(upload(banned), -torch.inf)


def draw(logits: Tensor, knobs: NDArray[np.float64], upload: Upload) -> Tensor:
    if not (logits.is_cpu or knobs[:, 0].any()):
        return logits.argmax(1)
    with np.errstate(all="ignore"):
        rows = zip(logits.cpu().numpy(), knobs.tolist(), strict=True)
        return upload(np.array([_draw(row, *own) for row, own in rows]))


def _draw(
    logits: NDArray[np.float32],
    temperature: float,
    min_p: float,
    top_k: float,
    top_p: float,
    number: float,
) -> int:
    best = int(logits.argmax())
    if temperature == 0 or not np.isfinite(logits[best]):
        return best
    weights = logits - logits[best]
    weights /= temperature
    np.exp(weights, out=weights)
    if not (min_p or 0 < top_k < len(weights) or top_p < 1):
        return _pick(weights, number)
    ids = _kept(weights, min_p, int(top_k), top_p)
    return int(ids[_pick(weights[ids], number)])


def _kept(
    weights: NDArray[np.float32], min_p: float, top_k: int, top_p: float
) -> NDArray[np.int64]:
    """The ids that pass the filters, in order. The largest weight is 1."""
    floor, total = min_p, None
    if 0 < top_k < len(weights):
        floor = max(floor, np.partition(weights, -top_k)[-top_k])
    elif not floor:
        total = float(weights.sum())
        # All of the tokens under this floor together hold less than 1 - top_p.
        floor = min(1, (1 - top_p) * total / len(weights))
    ids = np.flatnonzero(weights >= floor)
    if 0 < top_k < len(ids) or top_p < 1:
        # Positive floats order as their bits do, so one key sorts by falling weight, then by id.
        keys = (-weights[ids].view(np.int32).astype(np.int64) << ID_BITS) + ids
        ids = np.sort(keys)[: top_k or None] & ID_MASK
        totals = weights[ids].cumsum(dtype=np.float64)
        ids = np.sort(ids[: 1 + totals.searchsorted(top_p * (total or totals[-1]))])
    return ids


def _pick(weights: NDArray[np.float32], number: float) -> int:
    runs = np.add.reduceat(weights, np.arange(0, len(weights), RUN))
    run, number = _locate(runs, number)
    return run * RUN + _locate(weights[run * RUN : (run + 1) * RUN], number)[0]


def _locate(weights: NDArray[np.float32], number: float) -> tuple[int, float]:
    """The entry, never an empty one, at this fraction of the sum, and the fraction within it."""
    totals = weights.cumsum(dtype=np.float64)
    target = min(number, 1 - 2**-53) * float(totals[-1])
    index = int(totals.searchsorted(target, "right"))
    before = float(totals[index - 1]) if index else 0.0
    return index, (target - before) / float(weights[index])
