"""Whether a stream that a fault has cut can be continued, and the request that continues it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from vlserve.serving.events import Delta
from vlserve.serving.request import Chat, Json, Request

LIMITS = ("max_tokens", "max_completion_tokens", "min_tokens")
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
# Each starts over, or counts anew, in a continued answer.
_RESTARTING = (
    *("structured_outputs", "structural_tag", "ebnf", "grammar", "use_beam_search"),
    *("echo", "suffix", "truncate_prompt_tokens", "n_predict"),
)


@dataclass
class Delivered:
    """What has gone into a client's stream, and cannot be taken back."""

    pieces: list[str] = field(default_factory=list)
    plain: bool = True  # nothing but text
    finished: set[int] = field(default_factory=set)  # choices
    prompt_tokens: int = 0

    def __bool__(self) -> bool:
        return bool(self.pieces or self.finished or not self.plain)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, delta: Delta) -> None:
        if delta.text or delta.tokens or delta.scores:
            self.pieces.append(delta.text)
        if delta.reasoning or delta.calls:
            self.plain = False


def obstacle(
    request: Request, choices: int, delivered: Delivered, placeholders: Sequence[str]
) -> str | None:
    """What the stream has that keeps it from being continued."""
    given, text = request.input, delivered.text
    if choices > 1:
        return "several choices"
    if not (delivered.plain and request.reasoning.include):
        return "reasoning or a tool call"
    if request.format or (request.tools and request.tools.required):
        return "a required format"
    if any(placeholder in text for placeholder in placeholders):
        return "an image placeholder"
    if isinstance(given, Chat):
        if given.continue_final_message and _begun(request.body) is None:
            return "a start in several parts"
    elif request.logprobs is not None or not isinstance(given.prompts[0], str):
        return "token ids or logprobs"
    elif request.sampling.max_tokens is None:  # the engine's own limit would start over
        return "no max_tokens"
    return next((name for name in _RESTARTING if request.body.get(name)), None)


def continued(request: Request, body: Json, text: str, tokens: int) -> tuple[Json, str]:
    """The body that asks for the rest, and the start of the answer that the body holds."""
    limits = {k: max(0, body[k] - tokens) for k in LIMITS if isinstance(body.get(k), int)}
    if not isinstance(request.input, Chat):
        return body | limits | {"prompt": f"{request.input.prompts[0]}{text}"}, ""
    messages, last = body["messages"], {"role": "assistant"}
    if request.input.continue_final_message:
        *messages, last = messages
        text = f"{_begun(body)}{text}"
    return body | limits | {"messages": [*messages, last | {"content": text}], **CONTINUE}, text


def _begun(body: Json) -> str | None:
    """The client's own start of the answer, as a string: SGLang continues nothing else."""
    match body["messages"][-1].get("content") or "":
        case str(text) | [{"text": str(text)}]:
            return text
    return None
