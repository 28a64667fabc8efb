"""Qwen3.5's decoder: Gated DeltaNet in most layers, and gated attention in the rest."""

import torch

from vlserve.kernels.interface import Batch, DeltaRule, Norm
from vlserve.layers.attention import GatedAttention
from vlserve.layers.layer import Mixer
from vlserve.layers.recurrent import GatedDeltaNet
from vlserve.layers.weights import Weights
from vlserve.models.qwen3_vl.model import Qwen3Tower
from vlserve.models.transformer import Transformer, layer_number
from vlserve.spec import Checkpoint, RecurrentSpec


class Qwen35(Transformer):
    def load_norm(self, weights: Weights, name: str, size: int) -> Norm:
        """It scales by 1 + weight, which 16 bits would round."""
        return Norm(1 + weights.take(f"{name}.weight", size).float(), None, self.spec.norm_eps)

    def load_mixer(self, weights: Weights, layer: str) -> Mixer[Batch]:
        recurrent = self.spec.recurrent
        if recurrent is not None and layer_number(layer) in recurrent.layers:
            return self._recurrent(weights, f"{layer}.linear_attn", recurrent)
        return self._attention(weights, f"{layer}.self_attn")

    def _recurrent(self, weights: Weights, name: str, spec: RecurrentSpec) -> GatedDeltaNet:
        width, heads = self.spec.hidden_size, spec.value_heads
        sizes = {"qkv": spec.channels, "z": heads * spec.value_dim, "b": heads, "a": heads}
        taps = weights.take(f"{name}.conv1d.weight", spec.channels, 1, spec.taps)
        rule = DeltaRule(
            spec,
            taps[:, 0].T.float().contiguous(),
            weights.take(f"{name}.A_log", heads).float().exp(),
            weights.take(f"{name}.dt_bias", heads).float(),
            weights.norm(f"{name}.norm", spec.value_dim, self.spec.norm_eps),
        )
        qkv = weights.linear(
            {f"{name}.in_proj_{x}": n for x, n in sizes.items()}, width, bias=False
        )
        out = weights.linear({f"{name}.out_proj": width}, sizes["z"], bias=False)
        return GatedDeltaNet(self.kernels, qkv, rule, out)

    def _attention(self, weights: Weights, name: str) -> GatedAttention:
        """Each head of `q_proj` is its query, and then its gate."""
        spec, kernels = self.spec, self.kernels
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        q, k, v = (
            weights.matrix(f"{name}.{x}_proj", rows, spec.hidden_size, bias=spec.qkv_bias)
            for x, rows in (("q", 2 * queries), ("k", keys), ("v", keys))
        )
        q_rows, gate_rows = torch.arange(2 * queries).view(spec.heads, 2, -1).unbind(1)
        return GatedAttention(
            kernels,
            self.pack_qkv(q.select("outputs", q_rows.flatten()), k, v),
            self.load_heads(weights, name),
            weights.linear({f"{name}.o_proj": spec.hidden_size}, queries, bias=spec.out_bias),
            q.select("outputs", gate_rows.flatten()).pack(kernels),
        )


def build(checkpoint: Checkpoint, weights: Weights) -> Transformer:
    weights.skip("mtp.")  # a layer that drafts tokens
    return Qwen35(checkpoint.text, weights, Qwen3Tower(checkpoint, weights))
