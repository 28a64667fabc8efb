from tokenizers import Regex, normalizers, pre_tokenizers

from tests.support.families.base import Tiny

PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIALS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"),
]
TEXT_CONTENT = "{%- macro show(content) -%}{{- content or '' -}}{%- endmacro -%}"
PLAIN_TURNS = """
{%- for turn in messages -%}
{{- '<|im_start|>' + turn.role + '\\n' + show(turn.content) + '<|im_end|>\\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\\n' if add_generation_prompt -}}"""


class Qwen2(Tiny):
    template = TEXT_CONTENT + PLAIN_TURNS
    tied = True
    qkv_bias = True

    def add_tokens(self, tokenizer):
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(PATTERN), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        tokenizer.add_special_tokens(SPECIALS)
        special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
        return special | {"tokenizer_class": "Qwen2Tokenizer"}


TINY = Qwen2("qwen2", seed=1)
