"""What all vision towers share. A tower runs one layer at a time, so an image can pause.

Patches are kept in token order: the merge_size x merge_size patches of one token are neighbours.
Attention does not care about the order, and merging becomes a reshape.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from vlserve.kernels.interface import Heads, Linear, Norm, Rotation
from vlserve.layers.attention import Runs, VisionAttention
from vlserve.layers.fused import as_fused
from vlserve.layers.layer import Layer, run_layers
from vlserve.layers.ranks import SINGLE
from vlserve.layers.weights import Weights
from vlserve.spec import Checkpoint
from vlserve.types import Grid, Pixels


@dataclass
class Encoding:
    """An image part of the way through a tower, or several end to end."""

    grid: Grid
    hidden: Tensor  # [patches, width]
    starts: list[int]  # attention stays within each run: one slice of the time axis
    rotation: Rotation | None = None
    stage: int = 0  # the next layer
    taps: list[Tensor] = field(default_factory=list)  # DeepStack features so far
    parts: list["Encoding"] = field(default_factory=list)  # the images, if there are several


class Tower(ABC):
    """A family fills in `patch_embedding` and `layers`, and says how patches become tokens."""

    patch_embedding: Linear
    layers: list[Layer[Runs]]
    # What a layer's parts are called in the checkpoint.
    norm_names: tuple[str, ...]
    attention_names: tuple[str, ...]  # the queries, keys and values, as one or three; the output
    mlp_names: tuple[str, ...]  # any gate; up; down
    layer_norm = True  # or RMSNorm

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        assert checkpoint.vision is not None
        self.spec = spec = checkpoint.vision
        self.kernels = kernels = weights.kernels
        self.outputs = checkpoint.text.hidden_size
        mean, std = (torch.tensor(x)[:, None] for x in (spec.image_mean, spec.image_std))
        self._scale = (1 / (255 * std)).to(kernels.device)
        self._shift = (-mean / std).to(kernels.device)

    def load_layers(self, weights: Weights, root: str) -> list[Layer[Runs]]:
        spec, width, layers = self.spec, self.spec.hidden_size, []
        heads, inner = weights.shard.split_tower(root, spec, self.attention_names, self.mlp_names)
        ranks, own = weights.ranks if heads < spec.heads else SINGLE, width // spec.heads * heads
        for name in (f"{root}.{index}" for index in range(spec.layers)):
            *qkv, out = (f"{name}.{part}" for part in self.attention_names)
            attention = VisionAttention(
                self.kernels,
                weights.linear(dict.fromkeys(qkv, 3 * own // len(qkv)), width, bias=True),
                replace(self.load_heads(weights, name), queries=heads, kv=heads),
                weights.linear({out: width}, own, bias=True),
            )
            names = [f"{name}.{part}" for part in self.mlp_names]
            mlp = weights.mlp(names, (width, inner, width), spec.activation, bias=True)
            first, second = (self.load_norm(weights, f"{name}.{n}", width) for n in self.norm_names)
            layers.append(Layer(first, attention, second, mlp, ranks))
        return layers

    def load_heads(self, weights: Weights, layer: str) -> Heads:
        return Heads(self.spec.heads, self.spec.heads, self.spec.hidden_size // self.spec.heads)

    def load_norm(self, weights: Weights, name: str, size: int) -> Norm:
        return weights.norm(name, size, self.spec.norm_eps, bias=self.layer_norm)

    def begin(self, pixels: Pixels, grid: Grid) -> Encoding:
        hidden = self.kernels.linear(self._patches(pixels, grid), self.patch_embedding)
        return Encoding(grid, hidden, list(range(0, len(hidden) + 1, len(hidden) // grid.t)))

    def join(self, parts: list[Encoding]) -> Encoding:
        """Images at the first stage, as one: each layer is then launched once for them all."""
        if len(parts) == 1:
            return parts[0]
        rotations = [part.rotation for part in parts if part.rotation is not None]
        joint = Encoding(
            Grid(1, 1, sum(part.grid.tokens for part in parts)),
            torch.cat([part.hidden for part in parts]),
            [],
            parts=parts,
        )
        if rotations:
            cos, sin = [r.cos for r in rotations], [r.sin for r in rotations]
            joint.rotation = Rotation(torch.cat(cos), torch.cat(sin))
        return joint

    def split(self, joint: Encoding) -> list[Encoding]:
        """The images that were joined, each as far as they have come together."""
        if not joint.parts:
            return [joint]
        tokens = [part.grid.tokens for part in joint.parts]
        hiddens = joint.hidden.split_with_sizes([len(part.hidden) for part in joint.parts])
        taps = [tap.split_with_sizes(tokens) for tap in joint.taps]
        for index, part in enumerate(joint.parts):
            part.hidden, part.stage = hiddens[index], joint.stage
            part.taps = [pieces[index] for pieces in taps]
        return joint.parts

    def advance(self, encoding: Encoding) -> None:
        """Run the next layer."""
        layer, runs = self.layers[encoding.stage], Runs(self._all_runs(encoding), encoding.rotation)
        if (plain := as_fused(layer)) and (fused := self.kernels.fuse_vision(plain)):
            encoding.hidden = fused(encoding.hidden, *runs)
        else:
            encoding.hidden = run_layers(self.kernels, [layer], encoding.hidden, runs)
        if encoding.hidden.dtype == torch.float16:
            # Qwen2.5-VL's last layer overflows on large images, and a norm makes infinity NaN.
            largest = torch.finfo(torch.float16).max
            encoding.hidden.clamp_(-largest, largest)
        encoding.stage += 1

    def runs(self, encoding: Encoding) -> list[int]:
        """Where the next layer's runs of attention start."""
        return encoding.starts

    @abstractmethod
    def merge(self, encoding: Encoding) -> Tensor:
        """After the last layer, the tokens' embeddings: [tokens, the decoder's hidden size]."""

    def finish(self, encoding: Encoding) -> Tensor:
        """[1 + DeepStack levels, tokens, the decoder's hidden size]."""
        return torch.stack([self.merge(encoding), *encoding.taps])

    def in_token_order(self, table: Tensor) -> Tensor:
        """From [rows, columns, features] of patches to [patches, features]."""
        merge = self.spec.merge_size
        rows, columns, features = table.shape
        squares = table.reshape(rows // merge, merge, columns // merge, merge, features)
        return squares.transpose(1, 2).reshape(-1, features)

    def _all_runs(self, encoding: Encoding) -> list[int]:
        starts = [0]
        for part in encoding.parts or [encoding]:
            part.stage, offset = encoding.stage, starts[-1]
            starts += [offset + start for start in self.runs(part)[1:]]
        return starts

    def _patches(self, pixels: Pixels, grid: Grid) -> Tensor:
        """Normalised, each laid out like the convolution's weight: colour, frame, row, column."""
        spec = self.spec
        depth, merge, patch = spec.temporal_patch_size, spec.merge_size, spec.patch_size
        expected = (grid.t, grid.h * merge * patch, grid.w * merge * patch)
        if (-(-pixels.frames // depth), pixels.height, pixels.width) != expected:
            raise ValueError(f"{pixels} does not match {grid}")
        frames = self.kernels.upload(np.frombuffer(pixels.data, np.uint8))
        frames = frames.view(pixels.frames, -1)
        if missing := grid.t * depth - pixels.frames:
            frames = torch.cat([frames, frames[-1:].expand(missing, -1)])
        cut = frames.view(grid.t, depth, grid.h, merge, patch, grid.w, merge, patch, 3)
        patches = cut.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3, depth * patch * patch)
        patches = patches.float().mul_(self._scale).add_(self._shift)
        return patches.flatten(1).to(self.kernels.dtype).contiguous()
