"""The fields of OpenAI's, vLLM's and SGLang's that we have by another name, or do not have."""

from typing import Any

import msgspec

from vlserve.protocols.openai.schema import CHAT, COMPLETIONS
from vlserve.serving.request import Json

# Where both are given, ours wins.
_OTHER_NAMES = {
    "extra_key": "cache_salt",
    "no_stop_trim": "include_stop_str_in_output",
    "repeat_penalty": "repetition_penalty",
}

_USE_STRUCTURED = "use structured_outputs or response_format"
_USE_PROCESSOR = "use mm_processor_kwargs"
_USE_TOKENIZE = "use /tokenize"
# Those that would change the answer: the value that would not, and what to do instead.
_UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "audio": (None, ""),
    "best_of": (1, "use n"),
    "chat_template": (None, "serve with --chat-template"),
    "custom_logit_processor": (None, "use vllm_xargs for a guard against loops"),
    "custom_params": ({}, "use vllm_xargs for a guard against loops"),
    "doc_split_options": ({}, "use a file part's pages"),
    "documents": ([], "put them in a message"),
    "ebnf": (None, _USE_STRUCTURED),
    "ec_transfer_params": ({}, ""),
    "function_call": ("none", "use tool_choice"),
    "functions": ([], "use tools"),
    "grammar": ("", _USE_STRUCTURED),
    "guided_whitespace_pattern": (None, ""),
    "images_config": ({}, _USE_PROCESSOR),
    "input_ids": (None, f"send them as the prompt of {COMPLETIONS}"),
    "kv_transfer_params": ({}, ""),
    "length_penalty": (1, ""),
    "logits_processors": ([], ""),
    "logprob_token_ids": ([], "use top_logprobs, with allowed_token_ids"),
    "lora_path": (None, ""),
    "max_dynamic_patch": (None, _USE_PROCESSOR),
    "media_io_kwargs": ({}, _USE_PROCESSOR),
    "min_dynamic_patch": (None, _USE_PROCESSOR),
    "mirostat": (0, ""),
    "modalities": (["text"], ""),
    "moderation": (None, ""),
    "prompt_embeds": (None, ""),
    "return_hidden_states": (False, ""),
    "return_prompt_text": (False, _USE_TOKENIZE),
    "return_prompt_token_ids": (False, "use return_token_ids"),
    "return_routed_experts": (False, ""),
    "return_sampling_mask": (False, ""),
    "return_token_offsets": (False, ""),
    "return_tokens_as_token_ids": (False, "use return_token_ids"),
    "session_params": ({}, ""),
    "stop_regex": ([], "use stop"),
    "structural_tag": (None, _USE_STRUCTURED),
    "suffix": ("", ""),
    "task": (None, ""),
    "truncate_prompt_tokens": (None, ""),
    "typical_p": (1, ""),
    "use_audio_in_video": (False, ""),
    "use_beam_search": (False, ""),
    "verbosity": ("medium", ""),
    "video_config": ({}, _USE_PROCESSOR),
    "watermark": (None, ""),
    "watermarking": (None, ""),
    "web_search_options": (None, ""),
}
_UNSUPPORTED_AT = {
    CHAT: {**_UNSUPPORTED, "echo": (False, ""), "add_special_tokens": (False, "")},
    COMPLETIONS: {**_UNSUPPORTED, "tools": ([], f"use {CHAT}")},
}
_KNOWN_TYPES = {
    "response_format": ("text", "json_object", "json_schema"),
    "tool_choice": ("function", "allowed_tools"),
}
_OUTPUT_OPTIONS = (
    *("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"),
    "structural_tag",
)
_XARGS = ("no_repeat_ngram_size", "ngram_size", "window_size", "whitelist_token_ids", "debug")


def respell(endpoint: str, body: Json) -> tuple[Json, dict[str, str]]:
    """The body as the schema takes it, and a refusal for each field that our engine lacks."""
    refusals = {}
    fields = {name: value for name, value in body.items() if value is not None}

    def refuse(param: str, what: str = "", advice: str = "") -> None:
        refusals[param] = f"{what or param} is not supported{advice and ': '}{advice}."

    for name in sorted(_UNSUPPORTED_AT[endpoint].keys() & fields.keys()):
        neutral, advice = _UNSUPPORTED_AT[endpoint][name]
        # Functions are refused, so "auto" has none to call.
        harmless = (name, fields[name]) in (("best_of", body.get("n")), ("function_call", "auto"))
        if not (harmless or _means(fields[name], neutral)):
            refuse(name, advice=advice)
    for name, types in _KNOWN_TYPES.items():
        if kind := _other_type(fields.get(name), types):
            refuse(f"{name}.type", f"A {name} of type {kind}")
            del fields[name]
    for index, tool in enumerate(fields["tools"] if isinstance(fields.get("tools"), list) else ()):
        if kind := _other_type(tool, ("function",)):
            refuse(f"tools[{index}].type", f"A tool of type {kind}", "use a function")
            fields.pop("tools", None)
            fields.pop("tool_choice", None)
            break
    for name in filter(_members(fields, "structured_outputs").get, _OUTPUT_OPTIONS):
        refuse(f"structured_outputs.{name}")
        fields.pop("structured_outputs", None)
    for name in _members(fields, "vllm_xargs").keys() - _XARGS:
        refuse("vllm_xargs", f"vllm_xargs.{name[:64]}", f"it takes {', '.join(_XARGS[:-1])}")
    others = {ours: fields[other] for other, ours in _OTHER_NAMES.items() if other in fields}
    return others | fields, refusals


def _members(fields: Json, name: str) -> Json:
    value = fields.get(name)
    return value if isinstance(value, dict) else {}


def _other_type(value: Any, known: tuple[str, ...]) -> str | None:
    kind = value.get("type") if isinstance(value, dict) else None
    return kind[:64] if isinstance(kind, str) and kind not in known else None


def _means(value: Any, neutral: Any) -> bool:
    if neutral is None:
        return value is False
    try:
        return bool(msgspec.convert(value, type(neutral), strict=False) == neutral)
    except msgspec.ValidationError:
        return False
