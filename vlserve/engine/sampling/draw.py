"""Drawing a token from each row of logits, with the same result whatever rows are beside it.

The rule is one: temperature, then min_p, top_k and top_p, then the token at which the running sum
in id order passes a uniform number. The lowest id wins every tie. A CPU applies it row by row in
numpy, without sorting the vocabulary, which would cost half of a small model's step. A GPU applies
it to all rows at once, without waiting for the device.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlserve.types import SamplingParams

Upload = Callable[[NDArray[Any]], Tensor]

WEIGHT_BITS = 40  # on a GPU, a token less likely than 2^-40 is never drawn
ID_BITS = 22
ID_MASK = (1 << ID_BITS) - 1
RUN = 256  # a CPU finds the run of this many ids first, then the id within it


def uniform(seed: int, index: int) -> float:
    """The random number in [0, 1) for one token of one request."""
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature == 0 or params.top_k == 1


def draw_on_host(logits: NDArray[np.float32], params: SamplingParams, number: float) -> int:
    """One row. If it is not finite, the result is some valid id."""
    best = int(logits.argmax())
    if is_greedy(params) or not np.isfinite(logits[best]):
        return best
    weights = logits - logits[best]
    weights /= params.temperature
    np.exp(weights, out=weights)
    if not (params.min_p or _truncates(params, len(weights))):
        return _pick(weights, number)
    ids = _kept(weights, params)
    return int(ids[_pick(weights[ids], number)])


def _truncates(params: SamplingParams, vocabulary: int) -> bool:
    return 0 < params.top_k < vocabulary or params.top_p < 1


def _kept(weights: NDArray[np.float32], params: SamplingParams) -> NDArray[np.int64]:
    """The ids that pass the filters, in order. The largest weight is 1."""
    floor, total = params.min_p, None
    if 0 < params.top_k < len(weights):
        floor = max(floor, np.partition(weights, -params.top_k)[-params.top_k])
    elif not floor:
        total = float(weights.sum())
        # All of the tokens under this floor together hold less than 1 - top_p.
        floor = min(1, (1 - params.top_p) * total / len(weights))
    ids = np.flatnonzero(weights >= floor)
    if _truncates(params, len(ids)):
        # Positive floats order as their bits do, so one key sorts by falling weight, then by id.
        keys = (-weights[ids].view(np.int32).astype(np.int64) << ID_BITS) + ids
        ids = np.sort(keys)[: params.top_k or None] & ID_MASK
        totals = weights[ids].cumsum(dtype=np.float64)
        ids = np.sort(ids[: 1 + totals.searchsorted(params.top_p * (total or totals[-1]))])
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


def draw_on_device(
    logits: Tensor, params: Sequence[SamplingParams], numbers: Sequence[float], upload: Upload
) -> Tensor:
    """Probabilities become integers before they are summed, so no sum depends on its order."""
    tokens, vocabulary = logits.argmax(1), logits.shape[1]
    random = [row for row, p in enumerate(params) if not is_greedy(p)]
    if not random:
        return tokens
    rows, params = upload(np.array(random)), [params[row] for row in random]
    knobs = upload(np.array([(p.temperature, p.min_p) for p in params], np.float32))
    scaled = logits.index_select(0, rows)
    scaled.sub_(scaled.amax(1, keepdim=True)).div_(knobs[:, :1])
    chances = scaled.softmax(1).nan_to_num_(0)
    if any(p.min_p for p in params):
        chances *= chances >= chances.amax(1, keepdim=True) * knobs[:, 1:]
    weights = chances.mul_(1 << WEIGHT_BITS).long()
    if cut := [row for row, p in enumerate(params) if _truncates(p, vocabulary)]:
        places = upload(np.array(cut))
        weights[places] = _truncate(weights[places], [params[row] for row in cut], upload)
    totals = weights.cumsum_(1)
    targets = totals[:, -1:] * upload(np.array([[numbers[row]] for row in random], np.float64))
    drawn = torch.searchsorted(totals, targets.long(), right=True)[:, 0]
    return tokens.index_copy_(0, rows, drawn.clamp_(max=vocabulary - 1))


def _truncate(weights: Tensor, params: Sequence[SamplingParams], upload: Upload) -> Tensor:
    """Zero all but the top k, then all but the fewest of those that hold top_p of their sum."""
    vocabulary = weights.shape[1]
    counts = [min(p.top_k or vocabulary, vocabulary) for p in params]
    limits = upload(np.array([counts, [p.top_p for p in params]], np.float64))[..., None]
    ranks = torch.arange(vocabulary, device=weights.device)
    ids = ((weights << ID_BITS) - ranks).topk(max(counts)).indices
    ranked = weights.gather(1, ids) * (ranks[: max(counts)] < limits[0])
    totals = ranked.cumsum(1)
    ranked[:, 1:] *= totals[:, :-1] < totals[:, -1:] * limits[1]
    return weights.zero_().scatter_(1, ids, ranked)
