"""How a model is asked to read a page, and what is made of its answer."""

import re
from importlib.util import find_spec
from itertools import groupby
from typing import Any

from msgspec import Struct, structs

from vlserve.errors import UsageError
from vlserve.multimodal import formats, limits
from vlserve.serving.request import Json

_LONGEST_RUN = 20  # of one line
_PLACE = re.compile(r"<loc_\d+>")
_TAG = re.compile(r"<[^>]*>")
_FENCED = re.compile(r"```(?:markdown|md)\n(.*)```", re.DOTALL)


class Task(Struct, frozen=True):
    prompt: str
    doctags: bool = False  # the answer is in Docling's markup, whose tags are special tokens
    dpi: float = limits.DPI
    max_tokens: int | None = None

    def body(self, image: bytes, text_layer: str) -> Json:
        """Any server takes an image. The text layer goes with it as a draft of the answer."""
        content = [
            {"type": "image_url", "image_url": {"url": formats.data_url(image)}},
            {"type": "text", "text": self.prompt},
        ]
        body = {
            "messages": [{"role": "user", "content": content}],
            "max_tokens": self.max_tokens,
            "prediction": {"type": "content", "content": text_layer} if text_layer else None,
            "skip_special_tokens": False if self.doctags else None,
            "chat_template_kwargs": {"enable_thinking": False},
            "separate_reasoning": True,
        }
        return {name: value for name, value in body.items() if value is not None}


_ANY_MODEL = Task(
    "Transcribe this page as Markdown, in reading order. Write tables as tables and formulas in "
    "LaTeX. Reply with the page's content only."
)
_BY_NAME = {  # the prompts that these models were trained on
    "docling": Task("Convert this page to docling.", doctags=True),
    "glm-ocr": Task("Text Recognition:"),
    "paddleocr-vl": Task("OCR:"),
}


def usual_task(model: str) -> Task:
    name = model.lower().replace("_", "-")
    return next((task for part, task in _BY_NAME.items() if part in name), _ANY_MODEL)


def task_for(model: str, **chosen: Any) -> Task:
    """`chosen` has the fields that the user gave, and None for the others."""
    given = {name: value for name, value in chosen.items() if value is not None}
    task = structs.replace(usual_task(model), **given)
    if "docling" in task.prompt.lower():  # such a model may be served under any name
        task = structs.replace(task, doctags=True)
    if task.doctags and find_spec("docling_core") is None:
        raise UsageError(f"{model} writes DocTags. To read them: pip install 'vlserve[documents]'")
    return task


def flaw(text: str, finish_reason: object, task: Task) -> str | None:
    """Why an answer is not the whole page."""
    if finish_reason == "repetition" or _repeats(text):
        return "the model repeated itself"
    if finish_reason != "stop" or ("<doctag>" in text and "</doctag>" not in text):
        return "the answer was cut off"
    if "docling" in task.prompt.lower() and "<doctag>" not in text:
        return "the answer is not in DocTags (llama-server needs --special)"
    return None


def _repeats(text: str) -> bool:
    """A line over and over, perhaps at advancing places, which a guard on tokens misses."""
    lines = filter(None, map(str.strip, _PLACE.sub("", text).splitlines()))
    return any(
        sum(map(str.isalpha, _TAG.sub("", line))) > 3 and len(list(run)) > _LONGEST_RUN
        for line, run in groupby(lines)
    )


def to_markdown(text: str, task: Task) -> str:
    if task.doctags and "<doctag>" in text:
        from docling_core.types.doc.doctags import DocTagsDocument
        from docling_core.types.doc.document import DoclingDocument

        tags = DocTagsDocument.from_doctags_and_image_pairs([text], None)
        text = DoclingDocument.load_from_doctags(tags).export_to_markdown()
    fenced = _FENCED.fullmatch(text.strip())
    return (fenced[1] if fenced else text).strip()
