"""From a request as a server's own class prints it, back to the body that the client sent."""

from typing import Any

from replay.importers.found import as_dict, as_list

# Pydantic reserves the name `schema`, so each server stores it under others.
_SCHEMA_FIELDS = ("schema_", "json_schema", "structural_tag_schema")
# SGLang prints every field. These values are its defaults, and every other server's.
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_tokens"), 0),
    **dict.fromkeys(("stream", "echo", "ignore_eos", "continue_final_message"), False),
    **dict.fromkeys(("no_stop_trim", "use_audio_in_video", "logprobs"), False),
    **dict.fromkeys(("parallel_tool_calls", "skip_special_tokens"), True),
    **dict.fromkeys(("separate_reasoning", "stream_reasoning"), True),
    **dict.fromkeys(("continuous_usage_stats", "include_internal_content", "at_least_one"), False),
    "routed_experts_start_len": 0,
    "n": 1,
}


def vllm_body(body: dict[str, Any]) -> dict[str, Any]:
    """Changes `body`. vLLM prints the fields that were set, and sets `tool_choice` itself."""
    form = as_dict(body.get("response_format"))
    for holder in map(as_dict, [form.get("json_schema"), *as_list(form.get("structures"))]):
        for name in _SCHEMA_FIELDS:
            if name in holder:
                holder["schema"] = holder.pop(name)
    if body.get("tool_choice") == ("auto" if body.get("tools") else "none"):
        del body["tool_choice"]
    return body


def sglang_body(body: dict[str, Any]) -> dict[str, Any]:
    """Changes `body`. SGLang does all that vLLM does to one, and fills in its defaults."""
    for holder in map(as_dict, (body, body.get("stream_options"), body.get("response_format"))):
        for name in [name for name, value in holder.items() if _is_default(name, value)]:
            del holder[name]
    for message in as_list(body.get("messages")):
        for part in map(as_dict, as_list(as_dict(message).get("content"))):
            if part.get("modalities") == "image":
                del part["modalities"]
    return vllm_body(body)


def _is_default(name: str, value: object) -> bool:
    if name.startswith("return_"):
        return value is name.endswith("_b64")
    # A completion's `logprobs` of 0 is not a chat's False.
    default = _DEFAULTS.get(name, ...)
    return value is default if isinstance(default, bool) else value == default
