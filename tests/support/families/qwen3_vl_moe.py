from tests.support.families.base import HIDDEN
from tests.support.families.qwen3_vl import Qwen3VL


class Qwen3VLMoe(Qwen3VL):
    def text_config(self):
        experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        return super().text_config() | experts | {"mlp_only_layers": [1]}

    def mlp(self, tensors, layer, text):
        """The stacks have their last axes swapped, as published."""
        if layer.endswith(".1"):
            return super().mlp(tensors, layer, text)
        count, size = text["num_experts"], text["moe_intermediate_size"]
        tensors.linear(f"{layer}.mlp.gate", count, HIDDEN, bias=False)
        tensors.add(f"{layer}.mlp.experts.gate_up_proj", (count, HIDDEN, 2 * size), HIDDEN**-0.5)
        tensors.add(f"{layer}.mlp.experts.down_proj", (count, size, HIDDEN), 2 * size**-0.5)


TINY = Qwen3VLMoe("qwen3_vl_moe", seed=7)
