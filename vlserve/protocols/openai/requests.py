"""From a body of chat or completions to a `Request`."""

from typing import Any

from vlserve.errors import invalid
from vlserve.protocols.openai import schema
from vlserve.protocols.openai.schema import ChatRequest, CompletionRequest, Generate
from vlserve.protocols.openai.spellings import respell
from vlserve.serving.body import convert
from vlserve.serving.request import Chat, Format, Function, Json, Prompts, Reasoning, Request, Tools
from vlserve.types import NoRepeat

# The templates of the models that we serve know no levels, so a level is a budget of tokens.
EFFORT_TOKENS = {"minimal": 256, "low": 1024, "medium": 8192}

_ANY_OBJECT: Json = {"type": "object"}
_FORMAT_FIELDS: dict[str, Any] = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
}


def read(endpoint: str, body: Json) -> Request:
    """Raises `ApiError` for whatever is wrong with the body on any model."""
    fields, unsupported = respell(endpoint, body)
    request = _chat(fields, body) if endpoint == schema.CHAT else _completion(fields, body)
    wire = request.sampling
    assert isinstance(wire, Generate)
    if not -(1 << 63) <= wire.seed < 1 << 64:
        raise invalid("seed must fit in 64 bits.", "seed")
    wire.max_tokens = wire.max_completion_tokens or wire.max_tokens
    request.stream, request.unsupported = wire.stream, unsupported
    request.format, request.no_repeat = _format(wire), _no_repeat(wire)
    if wire.thinking_token_budget >= 0:
        request.reasoning.budget = wire.thinking_token_budget
    if wire.prompt_logprobs is not False:
        if wire.stream:
            raise invalid("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        request.prompt_logprobs = max(int(wire.prompt_logprobs), request.prompt_logprobs or 0)
    if wire.prediction:
        parts = wire.prediction.content
        request.prediction = parts if isinstance(parts, str) else "".join(p.text for p in parts)
    return request


def _chat(fields: Json, body: Json) -> Request:
    wire = convert(fields, ChatRequest)
    continues = wire.continue_final_message or wire.messages[-1].get("prefix") is True
    if continues and wire.add_generation_prompt:
        message = "continue_final_message needs add_generation_prompt to be false or absent."
        raise invalid(message, "add_generation_prompt")
    if wire.top_logprobs and not wire.logprobs:
        raise invalid("top_logprobs needs logprobs to be true.", "top_logprobs")
    tools, (reasoning, variables) = _tools(wire), _reasoning(wire)
    chat = Chat(
        messages=wire.messages,
        tools=body["tools"] if tools else None,
        add_generation_prompt=wire.add_generation_prompt is not False and not continues,
        continue_final_message=continues,
        template_kwargs=variables,
        processor_kwargs=wire.mm_processor_kwargs,
    )
    return Request(
        input=chat,
        sampling=wire,
        tools=tools,
        reasoning=reasoning,
        logprobs=wire.top_logprobs if wire.logprobs else None,
        endpoint=schema.CHAT,
        body=body,
    )


def _completion(fields: Json, body: Json) -> Request:
    only_echo = fields.get("echo") is True and fields.get("max_tokens") == 0
    # The engine reads a prompt only on its way to a token.
    wire = convert(fields | {"max_tokens": 1} if only_echo else fields, CompletionRequest)
    logprobs = None if wire.logprobs is False else int(wire.logprobs)
    prompts = Prompts(
        prompts=_prompts(wire),
        add_special_tokens=wire.add_special_tokens,
        echo=wire.echo,
        only_echo=only_echo,
        media={kind: items for kind, items in wire.multi_modal_data.items() if items},
        processor_kwargs=wire.mm_processor_kwargs,
    )
    if prompts.media and not isinstance(wire.prompt, str):
        raise invalid("With multi_modal_data, the prompt must be one text.", "prompt")
    return Request(
        input=prompts,
        sampling=wire,
        logprobs=logprobs,
        prompt_logprobs=logprobs if wire.echo else None,
        endpoint=schema.COMPLETIONS,
        body=body,
    )


def _prompts(wire: CompletionRequest) -> list[str | list[int]]:
    given: Any = [wire.prompt] if isinstance(wire.prompt, str) else wire.prompt
    ids = sum(isinstance(item, int) for item in given)
    if not given or 0 < ids < len(given):
        raise invalid("prompt must be a text, a list of token ids, or a list of either.", "prompt")
    prompts: list[str | list[int]] = [given] if ids else given
    if len(prompts) * wire.n > schema.MAX_CHOICES:
        raise invalid(f"Prompts times n is over {schema.MAX_CHOICES}, the limit.", "prompt")
    return prompts


def _tools(wire: ChatRequest) -> Tools | None:
    functions: dict[str, Function] = {}
    for index, tool in enumerate(wire.tools):
        function, param = tool.function, f"tools[{index}].function"
        if functions.setdefault(function.name, function) is not function:
            raise invalid(f"Two tools are named {function.name}.", f"{param}.name")
        if (function.parameters or {}).get("type", "object") != "object":
            raise invalid("A function's parameters must be of type object.", f"{param}.parameters")
    choice, names, parallel = wire.tool_choice, list(functions), wire.parallel_tool_calls
    if isinstance(choice, str):
        mode = choice
    elif choice.function:
        mode, names, parallel = "required", [choice.function.name], False
    elif allowed := choice.allowed_tools:
        mode, names = allowed.mode, [tool.function.name for tool in allowed.tools]
    else:
        param = "tool_choice.function"
        raise invalid(f"{param} is required.", param, "missing_required_parameter")
    for name in set(names) - functions.keys():
        raise invalid(f"tools has no function named {name}.", "tool_choice")
    if mode == "required" and not names:
        raise invalid("tool_choice is required, but there are no tools.", "tool_choice")
    if mode == "none" or not names:
        return None
    offered = [function for name, function in functions.items() if name in names]
    return Tools(functions=offered, required=mode == "required", parallel=parallel)


def _reasoning(wire: ChatRequest) -> tuple[Reasoning, Json]:
    """With the template's variables, among which the client's own win."""
    options, thinking = wire.reasoning or schema.ReasoningOptions(), wire.thinking
    effort = wire.reasoning_effort or options.effort
    given = wire.chat_template_kwargs or {}
    switches = (
        given.get("enable_thinking"),
        wire.enable_thinking,
        thinking and thinking.type != "disabled",
        options.enabled,
        effort and effort != "none",
    )
    wanted = next((bool(switch) for switch in switches if switch is not None), None)
    budgets = (
        0 if wanted is False else None,  # a template may open the reasoning whatever it is told
        thinking.budget_tokens if thinking else None,
        options.max_tokens,
        EFFORT_TOKENS.get(effort or ""),
    )
    reasoning = Reasoning(
        wanted=wanted,
        budget=next((budget for budget in budgets if budget is not None), None),
        separate=wire.separate_reasoning,
        include=wire.include_reasoning and not options.exclude,
    )
    ours = {"enable_thinking": wanted, "reasoning_effort": effort}
    return reasoning, {name: value for name, value in ours.items() if value is not None} | given


def _format(wire: Generate) -> Format | None:
    formats = [
        Format(kind, value, name)
        for name, kind in _FORMAT_FIELDS.items()
        if (value := getattr(wire, name)) is not None
    ]
    if wire.structured_outputs:
        formats.append(_structured_outputs(wire.structured_outputs))
    if (wanted := wire.response_format) and wanted.type != "text":
        given = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        if given is None and wanted.type == "json_schema":
            param = "response_format.json_schema.schema"
            raise invalid(f"{param} is required.", param, "missing_required_parameter")
        formats.append(Format("json", _ANY_OBJECT if given is None else given, "response_format"))
    if len(formats) > 1:
        first, second = (each.param.partition(".")[0] for each in formats[:2])
        raise invalid(f"Set {second} or {first}, not both.", first)
    return formats[0] if formats else None


def _structured_outputs(outputs: schema.StructuredOutputs) -> Format:
    kinds: tuple[Any, ...] = outputs.__struct_fields__
    chosen = [kind for kind in kinds if getattr(outputs, kind) not in (None, False)]
    if len(chosen) != 1:
        message = f"structured_outputs takes exactly one of {', '.join(kinds)}."
        raise invalid(message, "structured_outputs")
    kind, param = chosen[0], f"structured_outputs.{chosen[0]}"
    if kind == "json_object":
        return Format("json", _ANY_OBJECT, param)
    return Format(kind, getattr(outputs, kind), param)


def _no_repeat(wire: Generate) -> NoRepeat | None:
    given = wire.vllm_xargs or schema.Xargs()
    size = given.no_repeat_ngram_size or given.ngram_size or wire.no_repeat_ngram_size
    whitelist = tuple(given.whitelist_token_ids or ())
    return NoRepeat(size, given.window_size or 0, whitelist) if size else None
