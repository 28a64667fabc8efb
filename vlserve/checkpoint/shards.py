"""Which part of each tensor one rank of a tensor-parallel engine holds.

A rank is a narrower model: it has some of each layer's heads and some of each MLP's inner units.
The products that lead into them are cut along their outputs. The product that leads out of them is
cut along its inputs, so it gives a partial result, and the ranks add those up.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import structs

from vlserve.errors import UsageError
from vlserve.spec import RecurrentSpec, TextSpec, VisionSpec

# Inner units are dealt out in the largest of these runs that leaves no rank without one. Quantised
# checkpoints have one scale for 128 inputs, or for a divisor of that.
RUNS = (128, 64, 32, 1)
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Share(NamedTuple):
    """Of `whole` heads or units, those in [start, stop)."""

    start: int
    stop: int
    whole: int

    @property
    def own(self) -> int:
        return self.stop - self.start

    def times(self, rows: int) -> "Share":
        return Share(self.start * rows, self.stop * rows, self.whole * rows)


class Cut(NamedTuple):
    """A share of each of the runs that lie end to end along an axis, as in a joined layer."""

    axis: Literal["outputs", "inputs"]
    shares: Sequence[Share]

    def locate(self, own: int) -> tuple[int, list[slice]]:
        """The axis's whole length, and where in it are the `own` rows or columns of this rank."""
        rows = own // sum(share.own for share in self.shares)
        whole, parts = 0, []
        for share in (share.times(rows) for share in self.shares):
            parts.append(slice(whole + share.start, whole + share.stop))
            whole += share.whole
        return whole, parts


def check_size(spec: TextSpec, size: int) -> None:
    sizes = [n for n in range(1, spec.heads + 1) if _divides(spec, n)]
    if size in sizes:
        return
    heads = f"{spec.heads} attention heads and {spec.kv_heads} key heads"
    if (recurrent := spec.recurrent) is not None:
        heads += (
            f", or its recurrent layers' {recurrent.value_heads} value heads and "
            f"{recurrent.key_heads} key heads"
        )
    *others, last = map(str, sizes)
    raise UsageError(
        f"--tensor-parallel-size {size} cannot divide this model's {heads}; "
        f"use {', '.join(others)}{' or ' if others else ''}{last}"
    )


def _divides(spec: TextSpec, size: int) -> bool:
    """Ranks that outnumber the key heads each hold a copy of the one that their heads use."""
    pairs = [(spec.heads, spec.kv_heads)]
    if spec.recurrent is not None:
        pairs.append((spec.recurrent.value_heads, spec.recurrent.key_heads))
    return all(heads % size == 0 and 0 in (keys % size, size % keys) for heads, keys in pairs)


class Shard:
    """`split_decoder` and `split_tower` give a rank's sizes, and note the cuts that make them."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self._rank, self._size = rank, size
        self._cuts: dict[str, Cut] = {}

    def cut(self, name: str) -> Cut | None:
        """For a linear layer or another tensor, by its name. None if each rank holds all of it."""
        return self._cuts.get(_NUMBER.sub("*", name)) if self._size > 1 else None

    def vocabulary(self, tokens: int) -> Share:
        """Equal shares, but for a last one that may be shorter."""
        each = -(-tokens // self._size)
        return Share(self._rank * each, min((self._rank + 1) * each, tokens), tokens)

    def split_decoder(self, root: str, spec: TextSpec) -> TextSpec:
        """Its `vocab_size` stays whole, as the logits do."""
        for name in (f"{root}.embed_tokens.weight", "lm_head"):
            self._cuts[name] = Cut("outputs", [self.vocabulary(spec.vocab_size)])
        layer = f"{root}.layers.*"
        heads, keys = self._heads(spec.heads), self._heads(spec.kv_heads)
        self._note(f"{layer}.self_attn", "o_proj", q_proj=[heads], k_proj=[keys], v_proj=[keys])
        if (experts := spec.experts) is not None:
            experts = structs.replace(
                experts,
                size=self._split_mlp(f"{layer}.mlp.experts.*", experts.size),
                shared_size=self._split_mlp(f"{layer}.mlp.shared_expert", experts.shared_size),
            )
        recurrent = spec.recurrent and self._split_recurrent(f"{layer}.linear_attn", spec.recurrent)
        return structs.replace(
            spec,
            heads=heads.own,
            kv_heads=keys.own,
            intermediate_size=self._split_mlp(f"{layer}.mlp", spec.intermediate_size),
            experts=experts,
            recurrent=recurrent,
        )

    def split_tower(
        self, root: str, spec: VisionSpec, attention: Sequence[str], mlp: Sequence[str]
    ) -> tuple[int, int]:
        """A layer's heads and inner units. If the heads do not divide, each rank runs it all."""
        if spec.heads % self._size:
            return spec.heads, spec.intermediate_size
        heads, units = self._heads(spec.heads), self._units(spec.intermediate_size)
        qkv = (heads,) * (3 // len(attention[:-1]))
        self._note(f"{root}.*", attention[-1], **dict.fromkeys(attention[:-1], qkv))
        self._note(f"{root}.*", mlp[-1], **dict.fromkeys(mlp[:-1], (units,)))
        return heads.own, units.own

    def _split_mlp(self, name: str, inner: int) -> int:
        units = [self._units(inner)]
        self._note(name, "down_proj", gate_proj=units, up_proj=units, gate_up_proj=2 * units)
        return units[0].own

    def _split_recurrent(self, name: str, spec: RecurrentSpec) -> RecurrentSpec:
        values, keys = self._heads(spec.value_heads), self._heads(spec.key_heads)
        channels = (keys.times(spec.key_dim),) * 2 + (values.times(spec.value_dim),)
        by_head = ("in_proj_z", "in_proj_b", "in_proj_a", "A_log", "dt_bias")
        parts: dict[str, Sequence[Share]] = dict.fromkeys(by_head, (values,))
        parts |= dict.fromkeys(("in_proj_qkv", "conv1d.weight"), channels)
        self._note(name, "out_proj", **parts)
        return structs.replace(spec, value_heads=values.own, key_heads=keys.own)

    def _note(self, name: str, last: str, **firsts: Sequence[Share]) -> None:
        """The inputs of `last` are cut like the first run of the first of `firsts`."""
        self._cuts |= {f"{name}.{part}": Cut("outputs", own) for part, own in firsts.items()}
        self._cuts[f"{name}.{last}"] = Cut("inputs", next(iter(firsts.values()))[:1])

    def _heads(self, count: int) -> Share:
        start = self._rank * count // self._size
        return Share(start, start + max(1, count // self._size), count)

    def _units(self, count: int) -> Share:
        """Shares may differ by a run."""
        run = next((run for run in RUNS if count >= run * self._size), 1)
        runs = -(-count // run)
        start, stop = (run * (rank * runs // self._size) for rank in (self._rank, self._rank + 1))
        return Share(start, min(stop, count), count)
