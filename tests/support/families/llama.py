from tokenizers import processors

from tests.support.families.base import Tiny

SPECIALS = [
    *("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>"),
    "<|eot_id|>",
]
TEMPLATE = """\
{{- bos_token -}}
{%- for turn in messages -%}
{{- '<|start_header_id|>' + turn.role + '<|end_header_id|>\\n\\n' + turn.content + '<|eot_id|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' -}}
{%- endif -%}"""


class Llama(Tiny):
    template = TEMPLATE

    def add_tokens(self, tokenizer):
        tokenizer.add_special_tokens(SPECIALS)
        bos = SPECIALS[0]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
        return {"bos_token": bos, "eos_token": "<|eot_id|>"}

    def text_config(self):
        scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
        scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        return super().text_config() | {"rope_scaling": scaling}


TINY = Llama("llama", seed=0)
