from tests.support.families.base import HIDDEN, NORMALISATION, StillImages

SPECIALS = [
    *("<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>"),
    *("<|begin_of_image|>", "<|image|>", "<|end_of_image|>"),
]
TEMPLATE = """\
[gMASK]<sop>
{%- for turn in messages if turn.role != 'tool' -%}
{{- '<|' + turn.role + '|>\\n' -}}
{%- if turn.content is string -%}{{- turn.content -}}{%- else -%}
{%- for part in turn.content -%}
{{- '<|begin_of_image|><|image|><|end_of_image|>' if part.type == 'image' else part.text -}}
{%- endfor -%}
{%- endif -%}
{%- endfor -%}
{{- '<|assistant|>\\n' if add_generation_prompt -}}"""


class GlmOcr(StillImages):
    template = TEMPLATE
    processor = "Glm46V"
    root = "model.language_model"

    def add_tokens(self, tokenizer):
        tokenizer.add_special_tokens(SPECIALS)
        return {"eos_token": "<|endoftext|>"}

    def text_config(self):
        text = super().text_config()
        rope = {"rope_type": "default", "rope_theta": text.pop("rope_theta")}
        rope |= {"mrope_section": [4, 6, 6], "partial_rotary_factor": 1.0}
        return text | {"head_dim": 32, "rope_parameters": rope}

    def config(self, text, token_id):
        vision = {"hidden_size": 48, "intermediate_size": 112, "depth": 2, "num_heads": 2}
        vision |= {"out_hidden_size": HIDDEN, "hidden_act": "silu"}
        top = {"image_token_id": token_id("<|image|>")}
        return top | {"text_config": text, "vision_config": vision}

    def preprocessors(self):
        size = {"shortest_edge": 2 * 4 * 28 * 28, "longest_edge": 2 * 512 * 28 * 28}
        return {"preprocessor_config.json": NORMALISATION | {"size": size}}

    def mlp(self, tensors, layer, text):
        inner = text["intermediate_size"]
        tensors.linear(f"{layer}.mlp.gate_up_proj", 2 * inner, HIDDEN, bias=False)
        tensors.linear(f"{layer}.mlp.down_proj", HIDDEN, inner, bias=False)
        tensors.norm(f"{layer}.post_self_attn_layernorm", HIDDEN)
        tensors.norm(f"{layer}.post_mlp_layernorm", HIDDEN)

    def tower(self, tensors, vision):
        root, width = "model.visual", vision["hidden_size"]

        def gated(name, outer, inner, bias):
            tensors.linear(f"{name}.gate_proj", inner, outer, bias=bias)
            tensors.linear(f"{name}.up_proj", inner, outer, bias=bias)
            tensors.linear(f"{name}.down_proj", outer, inner, bias=bias)

        tensors.linear(f"{root}.patch_embed.proj", width, 3, 2, 14, 14)
        for block in (f"{root}.blocks.{index}" for index in range(vision["depth"])):
            tensors.norm(f"{block}.norm1", width)
            tensors.norm(f"{block}.norm2", width)
            tensors.norm(f"{block}.attn.q_norm", width // vision["num_heads"])
            tensors.norm(f"{block}.attn.k_norm", width // vision["num_heads"])
            tensors.linear(f"{block}.attn.qkv", 3 * width, width)
            tensors.linear(f"{block}.attn.proj", width, width)
            gated(f"{block}.mlp", width, vision["intermediate_size"], True)
        tensors.norm(f"{root}.post_layernorm", width)
        tensors.linear(f"{root}.downsample", HIDDEN, width, 2, 2)
        tensors.linear(f"{root}.merger.proj", HIDDEN, HIDDEN, bias=False)
        tensors.norm(f"{root}.merger.post_projection_norm", HIDDEN, bias=True)
        gated(f"{root}.merger", HIDDEN, 3 * HIDDEN, False)


TINY = GlmOcr("glm_ocr", seed=12)
