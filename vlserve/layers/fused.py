"""Layers as a back end's fused loop takes them. It knows these very classes, and no subclass."""

from dataclasses import replace
from typing import Any

from vlserve.kernels.interface import DeltaRule, FusedLayer, Heads
from vlserve.layers.attention import Attention, GatedAttention, VisionAttention
from vlserve.layers.experts import Experts
from vlserve.layers.layer import Layer
from vlserve.layers.mlp import Mlp
from vlserve.layers.recurrent import GatedDeltaNet

KNOWN = {Attention, GatedAttention, VisionAttention, GatedDeltaNet, Mlp, Experts}


def as_fused(layer: Layer[Any]) -> FusedLayer | None:
    mixer, mlp = layer.mixer, layer.mlp
    if layer.ranks.size > 1 or not {type(layer), type(mixer), type(mlp)} <= {Layer, *KNOWN}:
        return None
    assert isinstance(mixer, Attention | VisionAttention | GatedDeltaNet)
    assert isinstance(mlp, Mlp | Experts)
    heads: Heads | DeltaRule = mixer.rule if isinstance(mixer, GatedDeltaNet) else mixer.heads
    mixing = (layer.mixer_norm, mixer.qkv, heads, mixer.out)
    gate = mixer.gate if isinstance(mixer, GatedAttention) else None
    fused = FusedLayer(*mixing, layer.mlp_norm, mlp.up, "silu", mlp.down, gate)
    if isinstance(mlp, Experts):
        return None if layer.result_norms else replace(fused, router=mlp.router)
    return replace(fused, activation=mlp.activation, result_norms=layer.result_norms)
