from tests.support.families.base import HIDDEN
from tests.support.families.qwen3_5 import Qwen35


class Qwen35Moe(Qwen35):
    def text_config(self):
        text = super().text_config()
        del text["intermediate_size"]
        experts = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        return text | experts | {"shared_expert_intermediate_size": 40}

    def mlp(self, tensors, layer, text):
        count, size = text["num_experts"], text["moe_intermediate_size"]
        shared, name = text["shared_expert_intermediate_size"], f"{layer}.mlp"
        tensors.linear(f"{name}.gate", count, HIDDEN, bias=False)
        tensors.add(f"{name}.experts.gate_up_proj", (count, 2 * size, HIDDEN), HIDDEN**-0.5)
        tensors.add(f"{name}.experts.down_proj", (count, HIDDEN, size), 2 * size**-0.5)
        tensors.linear(f"{name}.shared_expert_gate", 1, HIDDEN, bias=False)
        tensors.linear(f"{name}.shared_expert.gate_proj", shared, HIDDEN, bias=False)
        tensors.linear(f"{name}.shared_expert.up_proj", shared, HIDDEN, bias=False)
        tensors.linear(f"{name}.shared_expert.down_proj", HIDDEN, shared, bias=False)


TINY = Qwen35Moe("qwen3_5_moe", seed=9)
