"""The `Model` of every family so far: embeddings, layers, a norm and a head, beside any tower."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vlserve.errors import UsageError
from vlserve.kernels.interface import (
    Batch,
    FusedDecoder,
    Heads,
    LayerCache,
    LayerState,
    Linear,
    Norm,
)
from vlserve.layers.attention import Attention
from vlserve.layers.experts import load_experts
from vlserve.layers.fused import as_fused
from vlserve.layers.layer import CacheSize, FeedForward, Footprint, Layer, Mixer, run_layers
from vlserve.layers.linear import Matrix
from vlserve.layers.recurrent import GatedDeltaNet
from vlserve.layers.rotary import head_order, text_rotary
from vlserve.layers.weights import Weights
from vlserve.models.interface import ImageRows, Output
from vlserve.models.tower import Tower
from vlserve.spec import TextSpec


class Transformer:
    """Llama's decoder, as a `TextSpec` varies it. Other decoders override the `load_` methods."""

    def __init__(self, spec: TextSpec, weights: Weights, tower: Tower | None = None) -> None:
        root = weights.root("model.language_model", "model.text_model", "model")
        self.spec, self.tower = weights.shard.split_decoder(root, spec), tower
        self.ranks = weights.ranks
        self.kernels = kernels = weights.kernels
        self.rotary = text_rotary(spec, kernels.device)
        self._levels = len(tower.spec.deepstack_layers) if tower else 0
        if self._levels > spec.layers:
            raise UsageError("config.json has more deepstack_visual_indexes than decoder layers")
        self._tokens = tokens = weights.shard.vocabulary(spec.vocab_size)
        table = weights.take(f"{root}.embed_tokens.weight", tokens.own, spec.hidden_size)
        # A table that is stored narrower than the activations is widened row by row.
        self.embeddings = table if table.itemsize < kernels.dtype.itemsize else kernels.place(table)
        names = (f"{root}.layers.{index}" for index in range(spec.layers))
        self.layers = [replace(self.load_layer(weights, name), ranks=self.ranks) for name in names]
        self.norm = self.load_norm(weights, f"{root}.norm", spec.hidden_size)
        if spec.tied_embeddings and not weights.has_matrix("lm_head"):
            self.head = kernels.pack(self.embeddings)
        else:
            self.head = weights.linear({"lm_head": tokens.own}, spec.hidden_size, bias=False)
        mixers = [layer.mixer for layer in self.layers]
        self.parameters = sum(layer.parameters for layer in self.layers)
        footprints = [mixer.footprint for mixer in mixers]
        self.footprint = Footprint(*map(sum, zip(*footprints, strict=True)))
        self.caches: list[LayerCache] = []
        self.states: list[LayerState] = []
        self._paged = [mixer for mixer in mixers if isinstance(mixer, Attention)]
        self._fused: FusedDecoder | None = None

    def load_layer(self, weights: Weights, name: str) -> Layer[Batch]:
        width = self.spec.hidden_size
        return Layer(
            self.load_norm(weights, f"{name}.input_layernorm", width),
            self.load_mixer(weights, name),
            self.load_norm(weights, f"{name}.post_attention_layernorm", width),
            self.load_mlp(weights, name),
        )

    def load_mixer(self, weights: Weights, layer: str) -> Mixer[Batch]:
        spec, name = self.spec, f"{layer}.self_attn"
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        q, k, v = (
            weights.matrix(f"{name}.{x}_proj", rows, spec.hidden_size, bias=spec.qkv_bias)
            for x, rows in (("q", queries), ("k", keys), ("v", keys))
        )
        return Attention(
            self.kernels,
            self.pack_qkv(q, k, v),
            self.load_heads(weights, name),
            weights.linear({f"{name}.o_proj": spec.hidden_size}, queries, bias=spec.out_bias),
        )

    def pack_qkv(self, q: Matrix, k: Matrix, v: Matrix) -> Linear:
        spec = self.spec
        if (order := head_order(spec)) is not None:
            rows = torch.arange(spec.heads)[:, None] * spec.head_dim + order
            q = q.select("outputs", rows.flatten())
            k = k.select("outputs", rows[: spec.kv_heads].flatten())
        return q.join([k, v]).pack(self.kernels)

    def load_heads(self, weights: Weights, name: str) -> Heads:
        spec = self.spec
        parts = "qk" if spec.qk_norm else ""
        norms = [self.load_norm(weights, f"{name}.{part}_norm", spec.head_dim) for part in parts]
        if (order := head_order(spec)) is not None:
            norms = [replace(norm, weight=norm.weight[order]) for norm in norms]
        return Heads(spec.heads, spec.kv_heads, spec.head_dim, *norms)

    def load_mlp(self, weights: Weights, layer: str) -> FeedForward:
        spec = self.spec
        if spec.experts is not None and layer_number(layer) in spec.experts.layers:
            return load_experts(weights, f"{layer}.mlp", spec.hidden_size, spec.experts)
        names = [f"{layer}.mlp.{part}_proj" for part in ("gate", "up", "down")]
        sizes = (spec.hidden_size, spec.intermediate_size, spec.hidden_size)
        return weights.mlp(names, sizes, "silu", bias=spec.mlp_bias)

    def load_norm(self, weights: Weights, name: str, size: int) -> Norm:
        return weights.norm(name, size, self.spec.norm_eps)

    def allocate(self, size: CacheSize) -> None:
        self.caches, self.states, self._fused = [], [], None
        mixers = [layer.mixer for layer in self.layers]
        for mixer in mixers:
            mixer.allocate(size)
        self.caches = [mixer.cache for mixer in self._paged]
        self.states = [mixer.state for mixer in mixers if isinstance(mixer, GatedDeltaNet)]
        fusable = [plain for plain in map(as_fused, self.layers) if plain]
        if len(fusable) == len(self.layers):
            caches, states = iter(self.caches), iter(self.states)
            kept = [
                next(states) if mixer.footprint.state_bytes else next(caches) for mixer in mixers
            ]
            self._fused = self.kernels.fuse_decoder(fusable, kept)

    def prepare(self, batch: Batch) -> None:
        self.kernels.prepare(batch, self._paged[0].heads, self.caches[0])

    def forward(
        self,
        token_ids: Tensor,
        batch: Batch,
        sampled: Tensor | None = None,
        images: Sequence[ImageRows] = (),
    ) -> Output:
        kernels = self.kernels
        hidden = self.ranks.look_up(self.embeddings, self._tokens.start, token_ids, kernels.dtype)
        for rows, features in images:
            hidden[rows] = features[0]
        self.prepare(batch)
        # The layers are cut here with or without images: text must round the same either way.
        for layer in range(self._levels):
            hidden = self._run(hidden, batch, layer, layer + 1)
            for rows, features in images:
                hidden[rows] += features[layer + 1]
        if self._levels < len(self.layers):
            hidden = self._run(hidden, batch, self._levels, len(self.layers))
        sums = kernels.row_sums(hidden)
        wanted = hidden if sampled is None else hidden.index_select(0, sampled)
        return Output(self.logits(wanted), sums, hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        if not len(hidden):
            return hidden.new_empty(0, self.spec.vocab_size, dtype=torch.float32)
        own = self.kernels.logits(self.kernels.norm(hidden, self.norm), self.head)
        return self.ranks.join(own, self.spec.vocab_size)

    def _run(self, hidden: Tensor, batch: Batch, start: int, stop: int) -> Tensor:
        if self._fused is not None:
            return self._fused(hidden, batch, start, stop)
        return run_layers(self.kernels, self.layers[start:stop], hidden, batch)


def layer_number(name: str) -> int:
    return int(name.rpartition(".")[2])
