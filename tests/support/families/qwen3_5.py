from tokenizers import AddedToken

from tests.support.families.base import HIDDEN
from tests.support.families.qwen2_vl import VISION_CONTENT
from tests.support.families.qwen3 import tool_turns
from tests.support.families.qwen3_vl import Qwen3VL

TAGGED_CALL = """\
{{- '<tool_call>\\n<function=' + call.function.name + '>\\n' -}}
{%- for name, value in call.function.arguments | items -%}
{{- '<parameter=' + name + '>\\n' -}}{{- value -}}{{- '\\n</parameter>\\n' -}}
{%- endfor -%}
{{- '</function>\\n</tool_call>' -}}"""
# As in the published template, only the last turn opens its reasoning.
TURNS = tool_turns("<function=NAME>", TAGGED_CALL, opening=r"<think>\n\n</think>\n\n")


class Qwen35(Qwen3VL):
    template = VISION_CONTENT + TURNS
    vision = Qwen3VL.vision | {"deepstack_visual_indexes": []}

    def add_tokens(self, tokenizer):
        special = super().add_tokens(tokenizer)
        tokenizer.add_tokens([AddedToken(x, normalized=False) for x in ("<think>", "</think>")])
        return special

    def text_config(self):
        text = super().text_config()
        rope = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
        return text | {
            "rope_parameters": rope | {"partial_rotary_factor": 0.375, "mrope_section": [2, 2, 2]},
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 24,
            "linear_conv_kernel_dim": 4,
        }

    def decoder(self, tensors, text):
        super().decoder(tensors, text)
        for name, tensor in tensors.items():
            if name.endswith("norm.weight") and "linear_attn" not in name:
                tensor -= 1

    def mixer(self, tensors, layer, text):
        if layer.endswith(".1"):
            super().mixer(tensors, layer, text)
            tensors.linear(f"{layer}.self_attn.q_proj", 2 * 4 * 32, HIDDEN, bias=False)
            return
        name, channels = f"{layer}.linear_attn", 2 * 2 * 16 + 4 * 24
        for part, rows in (("qkv", channels), ("z", 4 * 24), ("b", 4), ("a", 4)):
            tensors.linear(f"{name}.in_proj_{part}", rows, HIDDEN, bias=False)
        tensors.linear(f"{name}.conv1d", channels, 1, 4, bias=False)
        tensors.linear(f"{name}.out_proj", HIDDEN, 4 * 24, bias=False)
        tensors.norm(f"{name}.norm", 24)
        # Slow enough to forget for a state to matter dozens of tokens later.
        tensors.add(f"{name}.A_log", 4, 1.0, mean=-2.5)
        tensors.add(f"{name}.dt_bias", 4, 0.5, mean=-1.0)


TINY = Qwen35("qwen3_5", seed=8)
