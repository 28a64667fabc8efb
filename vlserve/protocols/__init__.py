"""The wire formats that clients speak, and their translation to requests and from events."""

from functools import partial

from vlserve.errors import ApiError
from vlserve.protocols.anthropic import replies as anthropic
from vlserve.protocols.anthropic.requests import COUNT_TOKENS, MESSAGES
from vlserve.protocols.openai.replies import ChatTranslator, CompletionTranslator, Tokenize
from vlserve.protocols.openai.schema import CHAT, COMPLETIONS, TOKENIZE
from vlserve.protocols.responses.replies import InputTokens, ResponsesTranslator
from vlserve.protocols.responses.requests import INPUT_TOKENS, RESPONSES
from vlserve.serving.request import Json
from vlserve.serving.store import ResponseStore
from vlserve.serving.translator import Translators


def translators(store: ResponseStore) -> Translators:
    return {
        CHAT: ChatTranslator,
        COMPLETIONS: CompletionTranslator,
        TOKENIZE: Tokenize,
        RESPONSES: partial(ResponsesTranslator, store),
        INPUT_TOKENS: partial(InputTokens, store),
        MESSAGES: anthropic.MessagesTranslator,
        COUNT_TOKENS: anthropic.CountTokens,
    }


def error_body(path: str, error: ApiError) -> Json:
    """In the shape that the clients of this path read."""
    return anthropic.error_body(error) if path.startswith(MESSAGES) else error.body()
