from string import Template

from tokenizers import AddedToken

from tests.support.families.qwen2 import TEXT_CONTENT, Qwen2

# As in Qwen's own tokenizers, these are single tokens but not special ones.
TOOL_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
JSON_CALL = """\
{%- set given = call.function.arguments -%}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' -}}
{{- given if given is string else given | tojson -}}
{{- '}\\n</tool_call>' -}}"""


def tool_turns(noun="call", call=JSON_CALL, opening=""):
    """`call` writes one tool call, and `opening` begins the answer."""
    return Template("""
{%- if tools -%}
{{- '<|im_start|>system\\nFunctions on offer:\\n' -}}
{%- for tool in tools -%}{{- tool | tojson -}}{{- '\\n' -}}{%- endfor -%}
{{- 'Put each $noun between <tool_call> and </tool_call>.<|im_end|>\\n' -}}
{%- endif -%}
{%- for turn in messages -%}
{%- if turn.role == 'tool' -%}
{{- '<|im_start|>user\\n<tool_response>\\n' + show(turn.content) + '\\n</tool_response>' -}}
{%- else -%}
{{- '<|im_start|>' + turn.role + '\\n' + show(turn.content) -}}
{%- for call in turn.tool_calls or [] -%}
$call
{%- endfor -%}
{%- endif -%}
{{- '<|im_end|>\\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\\n$opening' if add_generation_prompt -}}""").substitute(
        noun=noun, call=call, opening=opening
    )


class Qwen3(Qwen2):
    template = TEXT_CONTENT + tool_turns()
    tied = False
    qkv_bias = False
    qk_norm = True

    def add_tokens(self, tokenizer):
        special = super().add_tokens(tokenizer)
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in TOOL_TOKENS])
        return special

    def text_config(self):
        return super().text_config() | {"head_dim": 32}


TINY = Qwen3("qwen3", seed=2)
