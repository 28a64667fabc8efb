from tests.support.families.base import HIDDEN, NORMALISATION, StillImages
from tests.support.families.idefics3 import siglip

SPECIALS = ["</s>", "<|begin_of_sentence|>", "<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>"]
# As in the published template, content is always a list, and a turn's images come first.
TEMPLATE = """\
{{- '<|begin_of_sentence|>' -}}
{%- for turn in messages -%}
{{- {'user': 'User: ', 'assistant': 'Assistant:\\n'}.get(turn.role, '') -}}
{%- for part in turn.content if part.type == 'image' and turn.role == 'user' -%}
<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>
{%- endfor -%}
{%- for part in turn.content if part.type == 'text' and turn.role != 'tool' -%}
{{- part.text -}}
{%- endfor -%}
{{- '</s>' if turn.role == 'assistant' else '\\n' -}}
{%- endfor -%}
{{- 'Assistant:\\n' if add_generation_prompt -}}"""


class PaddleOcrVl(StillImages):
    template = TEMPLATE
    processor = "PaddleOCRVL"

    def add_tokens(self, tokenizer):
        tokenizer.add_special_tokens([*SPECIALS, "<|IMAGE_END|>"])
        return {"eos_token": "</s>", "image_token": "<|IMAGE_PLACEHOLDER|>"}

    def text_config(self):
        rope = {"rope_type": "default", "type": "default", "mrope_section": [4, 6, 6]}
        return super().text_config() | {"head_dim": 32, "use_bias": False, "rope_scaling": rope}

    def config(self, text, token_id):
        vision = {"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": 2}
        vision |= {"num_attention_heads": 2, "image_size": 90, "patch_size": 14}
        vision |= {"model_type": "paddleocr_vl", "temporal_patch_size": 2}
        return text | {"image_token_id": token_id("<|IMAGE_PLACEHOLDER|>"), "vision_config": vision}

    def preprocessors(self):
        image = {"min_pixels": 4 * 28 * 28, "max_pixels": 512 * 28 * 28, "temporal_patch_size": 1}
        return {"preprocessor_config.json": NORMALISATION | image}

    def tower(self, tensors, vision):
        root, width = "visual.vision_model", vision["hidden_size"]
        siglip(tensors, root, vision)
        tensors.add(f"{root}.embeddings.packing_position_embedding.weight", (64, width), 0.5)
        tensors.add(f"{root}.head.probe", (1, 1, width), 0.5)
        tensors.norm("mlp_AR.pre_norm", width, bias=True)
        tensors.linear("mlp_AR.linear_1", 4 * width, 4 * width)
        tensors.linear("mlp_AR.linear_2", HIDDEN, 4 * width)


TINY = PaddleOcrVl("paddleocr_vl", seed=11)
