"""The wire formats that clients speak, and their translation to requests and from events."""

from vlserve.protocols.openai.replies import ChatTranslator, CompletionTranslator, Tokenize
from vlserve.protocols.openai.schema import CHAT, COMPLETIONS, TOKENIZE
from vlserve.serving.translator import Translators


def translators() -> Translators:
    return {CHAT: ChatTranslator, COMPLETIONS: CompletionTranslator, TOKENIZE: Tokenize}
