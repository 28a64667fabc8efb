"""Which of a model's added tokens give a prompt its structure, and so are never a user's to write.

The rest are task tokens, such as `<otsl>` or a box's coordinate, which users type on purpose.
"""

import re
from collections.abc import Iterable

from vlserve.checkpoint.special_tokens import STANDARD
from vlserve.multimodal.jobs import Header
from vlserve.multimodal.layout import Budget, Geometry
from vlserve.multimodal.options import Options
from vlserve.prompt.tokenizer import Tokenizer

# What `adapt` writes, and the frames that a vocabulary keeps from a related model's template.
_COMMON = """
<think></think> <tools></tools> <tool_call></tool_call> <tool_response></tool_response>
<|vision_start|><|image_pad|><|video_pad|><|vision_end|>
<fake_token_around_image><image><end_of_utterance>
"""
_NUMBER = re.compile(r"\d+")


def task_tokens(
    tokenizer: Tokenizer, templates: Iterable[str], geometry: Geometry | None
) -> list[str]:
    """`templates` are sources, and what they were seen to write: some build a token from pieces."""
    written = "\0".join([_COMMON, *templates])
    named = {t for name, t in tokenizer.named_tokens.items() if name in STANDARD or name in written}
    # A layout numbers its tiles, so one `<row_1_col_1>` stands for them all.
    laid_out = _NUMBER.sub("0", _sample_layouts(geometry)) if geometry else ""
    return [
        token
        for token in tokenizer.control_tokens
        if token not in written and token not in named and _NUMBER.sub("0", token) not in laid_out
    ]


def _sample_layouts(geometry: Geometry) -> str:
    budget, options = Budget(1 << 20, 1 << 20), Options(do_image_splitting=True)
    texts = [*geometry.placeholders.values(), *geometry.fillers.values()]
    texts.append(geometry.image(Header(2048, 2048), options, budget).text)
    if "video" in geometry.placeholders:
        texts.append(geometry.video(Header(256, 256, 4), Options(), budget).text)
    return "\0".join(texts)
