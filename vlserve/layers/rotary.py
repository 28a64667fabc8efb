"""Rotary angles: plain, with Llama 3's scaling, and over several axes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vlserve.kernels.interface import Rotation
from vlserve.spec import Llama3Scaling, TextSpec


class Rotary:
    """Each frequency turns with the position along one axis."""

    def __init__(self, frequencies: Tensor, axes: list[int], device: torch.device) -> None:
        self._frequencies = frequencies.to(device)
        self._axes = torch.tensor(axes, device=device)

    def __call__(self, positions: Tensor) -> Rotation:
        """positions: [axes, tokens], integers."""
        angles = positions.T.index_select(1, self._axes) * self._frequencies
        # The angle is float32, as in training. Its cosine is rounded from float64, so that it
        # does not depend on which vector lane or library routine a token happened to meet.
        angles = angles.double()
        return Rotation(angles.cos().float(), angles.sin().float())


def text_rotary(spec: TextSpec, device: torch.device) -> Rotary:
    """What does not rotate has the frequency zero, and its place is as `head_order` gives it."""
    frequencies = _frequencies(spec.rope_theta, spec.rotary_dim or spec.head_dim)
    if spec.rope_scaling is not None:
        frequencies = _stretch(frequencies, spec.rope_scaling)
    count = len(frequencies)
    section = spec.mrope_section or (count, 0, 0)
    if spec.mrope_interleaved:
        axes = [i % 3 if i < 3 * section[i % 3] else 0 for i in range(count)]
    else:
        axes = [axis for axis, length in enumerate(section) for _ in range(length)]
    still = spec.head_dim // 2 - count
    return Rotary(F.pad(frequencies, (0, still)), axes + [0] * still, device)


def head_order(spec: TextSpec) -> Tensor | None:
    """An order for the elements of query and key heads in which the kernels rotate the right pairs.

    The kernels pair a head's halves. A model may pair neighbours, or rotate only a head's first
    part. The product of a query and a key does not depend on the order. None keeps it.
    """
    if spec.rotary_dim is None and not spec.rotates_neighbours:
        return None
    count = spec.rotary_dim or spec.head_dim
    rotated, still = torch.arange(count), torch.arange(count, spec.head_dim)
    pairs = rotated.view(-1, 2).T if spec.rotates_neighbours else rotated.view(2, -1)
    return torch.cat([pairs, still.view(2, len(still) // 2)], dim=1).flatten()


def patch_rotary(theta: float, head_dim: int, device: torch.device) -> Rotary:
    """Half of the frequencies follow a patch's row, and half its column."""
    frequencies = _frequencies(theta, head_dim // 2)
    return Rotary(frequencies.repeat(2), [0] * len(frequencies) + [1] * len(frequencies), device)


def _frequencies(theta: float, size: int) -> Tensor:
    return torch.pow(theta, torch.arange(0, size, 2, dtype=torch.float32) / size).reciprocal()


def _stretch(frequencies: Tensor, scaling: Llama3Scaling) -> Tensor:
    """Slow frequencies are divided by the factor, fast ones kept, and those between blended."""
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
