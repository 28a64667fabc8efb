"""From a body of chat or completions to a `Request`."""

from typing import Any

from vlserve.errors import invalid
from vlserve.protocols.openai import schema
from vlserve.protocols.openai.schema import ChatRequest, CompletionRequest, Generate, NamedTool
from vlserve.serving.body import convert
from vlserve.serving.request import Chat, Format, Function, Json, Prompts, Request, Tools

_ANY_OBJECT: Json = {"type": "object"}


def read(endpoint: str, body: Json) -> Request:
    """Raises `ApiError` for whatever is wrong with the body on any model."""
    wire = (
        convert(body, ChatRequest) if endpoint == schema.CHAT else convert(body, CompletionRequest)
    )
    if not -(1 << 63) <= wire.seed < 1 << 64:
        raise invalid("seed must fit in 64 bits.", "seed")
    wire.max_tokens = wire.max_completion_tokens or wire.max_tokens
    tools = _tools(wire) if isinstance(wire, ChatRequest) else None
    return Request(
        input=_chat(wire, body["tools"] if tools else None)
        if isinstance(wire, ChatRequest)
        else _prompts(wire),
        sampling=wire,
        format=_format(wire),
        tools=tools,
        logprobs=_alternatives(wire),
        stream=wire.stream,
        unsupported=schema.unsupported(body, wire),
        endpoint=endpoint,
        body=body,
    )


def _chat(wire: ChatRequest, tools: list[Json] | None) -> Chat:
    if wire.continue_final_message and wire.add_generation_prompt:
        message = "continue_final_message needs add_generation_prompt to be false or absent."
        raise invalid(message, "add_generation_prompt")
    continues = wire.continue_final_message
    return Chat(
        messages=wire.messages,
        tools=tools,
        add_generation_prompt=wire.add_generation_prompt is not False and not continues,
        continue_final_message=continues,
        template_kwargs=wire.chat_template_kwargs,
        processor_kwargs=wire.mm_processor_kwargs,
    )


def _prompts(wire: CompletionRequest) -> Prompts:
    given: Any = [wire.prompt] if isinstance(wire.prompt, str) else wire.prompt
    ids = sum(isinstance(item, int) for item in given)
    if not given or 0 < ids < len(given):
        raise invalid("prompt must be a text, a list of token ids, or a list of either.", "prompt")
    prompts = [given] if ids else given
    if len(prompts) * wire.n > schema.MAX_CHOICES:
        raise invalid(f"Prompts times n is over {schema.MAX_CHOICES}, the limit.", "prompt")
    return Prompts(prompts=prompts, add_special_tokens=wire.add_special_tokens, echo=wire.echo)


def _tools(wire: ChatRequest) -> Tools | None:
    functions: dict[str, Function] = {}
    for index, tool in enumerate(wire.tools):
        function, param = tool.function, f"tools[{index}].function"
        if functions.setdefault(function.name, function) is not function:
            raise invalid(f"Two tools are named {function.name}.", f"{param}.name")
        if (function.parameters or {}).get("type", "object") != "object":
            raise invalid("A function's parameters must be of type object.", f"{param}.parameters")
    choice = wire.tool_choice
    if isinstance(choice, NamedTool):
        if choice.function.name not in functions:
            raise invalid(f"tools has no function named {choice.function.name}.", "tool_choice")
        return Tools(functions=[functions[choice.function.name]], required=True, parallel=False)
    if choice == "required" and not functions:
        raise invalid("tool_choice is required, but there are no tools.", "tool_choice")
    if choice == "none" or not functions:
        return None
    required, parallel = choice == "required", wire.parallel_tool_calls
    return Tools(functions=list(functions.values()), required=required, parallel=parallel)


def _format(wire: Generate) -> Format | None:
    wanted, outputs = wire.response_format, wire.structured_outputs
    if wanted is not None and wanted.type != "text":
        if outputs:
            message = "Set response_format or structured_outputs, not both."
            raise invalid(message, "structured_outputs")
        given = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        if given is None and wanted.type == "json_schema":
            param = "response_format.json_schema.schema"
            raise invalid(f"{param} is required.", param, "missing_required_parameter")
        return Format("json", _ANY_OBJECT if given is None else given, "response_format")
    if outputs is None:
        return None
    kinds: tuple[Any, ...] = outputs.__struct_fields__
    chosen = [kind for kind in kinds if getattr(outputs, kind) not in (None, False)]
    if len(chosen) != 1:
        message = f"structured_outputs takes exactly one of {', '.join(kinds)}."
        raise invalid(message, "structured_outputs")
    kind, param = chosen[0], f"structured_outputs.{chosen[0]}"
    if kind == "json_object":
        return Format("json", _ANY_OBJECT, param)
    return Format(kind, getattr(outputs, kind), param)


def _alternatives(wire: ChatRequest | CompletionRequest) -> int | None:
    if isinstance(wire, CompletionRequest):
        return None if wire.logprobs is False else int(wire.logprobs)
    if wire.top_logprobs and not wire.logprobs:
        raise invalid("top_logprobs needs logprobs to be true.", "top_logprobs")
    return wire.top_logprobs if wire.logprobs else None
