"""What a model is asked, and what is made of its answer."""

import pytest

from vlserve.convert.tasks import flaw, task_for, to_markdown

DOCLING = task_for("ibm-granite/granite-docling-258M")
BOX = "<loc_1><loc_2><loc_30><loc_40>"


@pytest.mark.parametrize(
    ("model", "start"),
    [
        ("/models/granite-docling-258M-bf16.gguf", "Convert this page to docling."),
        ("zai-org/GLM-OCR", "Text Recognition:"),
        ("PaddlePaddle/PaddleOCR-VL-1.5", "OCR:"),
        ("Qwen/Qwen3-VL-4B-Instruct", "Transcribe this page"),
    ],
)
def test_a_model_gets_its_usual_prompt_unless_another_is_given(model, start):
    assert task_for(model, prompt=None).prompt.startswith(start)
    assert task_for(model, prompt="Mine").prompt == "Mine"


def test_doctags_become_markdown():
    table = "<ched>Region<ched>Q1<nl><fcel>North<fcel>12<nl>"
    tags = (
        f"<doctag><section_header_level_1>{BOX}Sales</section_header_level_1>\n"
        f"<text>{BOX}Up from last year.</text>\n<otsl>{BOX}{table}</otsl>\n</doctag>"
    )
    expected = "## Sales Up from last year. | Region | Q1 | |||  | North | 12 |"
    assert to_markdown(tags, DOCLING).replace("-", "").split() == expected.split()
    assert flaw(tags, "stop", DOCLING) is None


def test_a_fence_around_the_whole_page_is_taken_off():
    task = task_for("any")
    assert to_markdown("```markdown\n# Title\n```\n", task) == "# Title"
    assert to_markdown("```python\npass\n```", task) == "```python\npass\n```"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"<doctag><text>{BOX}It stops", "cut off"),
        ("Region Q1North12", "not in DocTags"),
        ("".join(f"<text><loc_{y}>The same line</text>\n" for y in range(30)), "repeated"),
    ],
)
def test_an_answer_that_ended_by_itself_may_still_not_be_whole(text, cause):
    assert cause in flaw(text, "stop", DOCLING)


def test_a_forms_empty_rows_are_no_loop():
    assert flaw("| Name | Date |\n" + "|  |  |\n" * 40, "stop", task_for("any")) is None
