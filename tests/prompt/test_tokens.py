"""Task tokens, reasoning, and the files that name templates and tokens: transformers' ids."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers

from tests.prompt.test_chat import EACH, PLAIN, say
from tests.support.checkpoints import VOCAB_SIZE, tiny
from tests.support.media import ROOM
from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.prompt.builder import PromptBuilder

PIECES = EACH % "<|{{ m.role }}|>{{ m.content }}"
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.fixture
def copy(tmp_path):
    """A tiny checkpoint with more tokens and files. A dict is merged into its file."""

    def copy(family, files=None, special=(), plain=()):
        folder = Path(shutil.copytree(tiny(family), tmp_path / family))
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_special_tokens(list(special))
        backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in plain])
        backend.save(str(folder / "tokenizer.json"))
        for name, value in (files or {}).items():
            path = folder / name
            if isinstance(value, dict):
                value = json.dumps((json.loads(path.read_text()) if path.exists() else {}) | value)
            path.parent.mkdir(exist_ok=True)
            path.write_text(value)
        return folder

    return copy


async def ours(folder, messages, template=None, **options):
    builder = PromptBuilder(Settings(chat_template=template), load_checkpoint(str(folder)))
    return list((await builder.chat(messages, **ROOM, **options)).prompt.token_ids)


def theirs(folder, messages, template=None, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, return_dict=False, **options
    )


async def test_task_tokens_get_transformers_ids(copy):
    folder = copy("qwen2", special=["<otsl>", "<loc_1>", "<loc_12>", "[OCR]"], plain=["<a b>"])
    messages = [say("user", "<<otsl>> <loc_12><loc_1><loc_2>"), say("assistant", "<[OCR]><a b>")]
    assert await ours(folder, messages) == theirs(folder, messages)


@pytest.mark.parametrize(
    ("token", "files"),
    [
        (
            "<|user|>",
            {"chat_template.json": {"chat_template": PIECES}},
        ),
        ("<rare>", {"chat_template.json": {"chat_template": PLAIN + "{{ '<rare>' if rare }}"}}),
        ("<row_7_col_12>", {}),
        ("<tool_call>", {}),
        ("<stop>", {"special_tokens_map.json": {"eos_token": "<stop>"}}),
        (
            "<named>",
            {
                "chat_template.json": {"chat_template": PLAIN + "{{ odd_token if rare }}"},
                "tokenizer_config.json": {"odd_token": "<named>"},
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_token_that_gives_structure_stays_text_under_any_template(copy, token, files):
    folder = copy("idefics3", files, special=[token])
    token_id = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(token)
    plain, typed = [await ours(folder, [say("user", text)]) for text in ("a", f"a{token}")]
    assert typed.count(token_id) == plain.count(token_id)
    if token != "<|user|>":  # which only running the checkpoint's own template shows
        assert token_id not in await ours(folder, [say("user", token)], PLAIN)


async def test_a_stop_token_and_a_token_with_no_embedding_stay_text(copy):
    names = [f"<t{number}>" for number in range(VOCAB_SIZE)]
    folder = copy("qwen2", {"generation_config.json": {"eos_token_id": [500]}}, special=names)
    ids = await ours(folder, [say("user", "".join(names[:200]))])
    assert (499 in ids, 500 in ids, max(ids)) == (True, False, VOCAB_SIZE - 1)


# Three ways with reasoning: a field or tags, kept in the last turn; tags alone; neither.
BOTH = EACH % (
    "[{{ m.role }}]{% set why = m.reasoning_content %}{% set text = m.content %}"
    "{% if m.role == 'assistant' and why is not string and '</think>' in text %}"
    "{% set why = text.split('</think>')[0].split('<think>')[-1] %}"
    "{% set text = text.split('</think>')[-1] | trim %}{% endif %}"
    "{% if why and loop.last %}<think>{{ why }}</think>{% endif %}{{ text }}"
)
TAGS = EACH % "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"


@pytest.mark.parametrize("template", [BOTH, TAGS], ids=["both", "tags"])
async def test_earlier_reasoning_leaves_the_prompt_as_in_transformers(copy, template):
    folder = copy("qwen2", plain=["<think>", "</think>"])
    for answer in [
        say("assistant", "Long private working.\n</think>\n\n4"),
        say("assistant", "<think>\nWorking\n</think>\n\n3?</think>4"),
        say("assistant", "4", reasoning_content="Working"),
    ]:
        for later in ([], [say("user", "And 3+3?")]):
            messages = [say("user", "2+2?"), answer, *later]
            assert await ours(folder, messages, template) == theirs(folder, messages, template)


async def test_reasoning_tags_are_text_elsewhere_and_an_unread_field_is_left_out(copy):
    folder = copy("qwen2", plain=["<think>", "</think>"])
    closing = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id("</think>")
    assert closing not in await ours(folder, [say("user", "a</think>b")], BOTH)
    assert closing not in await ours(folder, [say("assistant", "a</think>b")], PLAIN)
    messages = [say("assistant", "4", reasoning_content="Working")]
    assert await ours(folder, messages, PLAIN) == theirs(folder, messages, PLAIN)


NAMES = PLAIN + "{{ bos_token }}|{{ eos_token }}|{{ image_token }}|{{ end }}|<new>picture"
LISTED = {"added_tokens_decoder": {}}
FILES = {
    "a model's own name": {"tokenizer_config.json": {"image_token": "<|eot_id|>"}},
    "named extras": {"tokenizer_config.json": {"extra_special_tokens": {"end": "<new>"}}},
    "listed extras": {"tokenizer_config.json": {"extra_special_tokens": ["<new>", "pic"]}},
    "older extras": {"tokenizer_config.json": {"additional_special_tokens": ["<new>"]}},
    "the map wins": {
        "special_tokens_map.json": {
            "bos_token": {"content": "<|start_header_id|>"},
            "image_token": "<|eot_id|>",
            "additional_special_tokens": ["<new>"],
        }
    },
    "the map is ignored": {
        "tokenizer_config.json": LISTED | {"bos_token": None},
        "special_tokens_map.json": {"bos_token": "<|eot_id|>", "image_token": "<new>"},
    },
    "added tokens": {"added_tokens.json": {"<new>": 500}},
    "a text model has no processor": {"chat_template.json": {"chat_template": PLAIN}},
}


@pytest.mark.parametrize("case", FILES)
async def test_special_tokens_come_from_the_files_that_transformers_reads(copy, case):
    folder = copy("llama", {"chat_template.jinja": NAMES} | FILES[case])
    messages = [say("user", "a")]
    assert await ours(folder, messages) == theirs(folder, messages)


async def test_tools_choose_their_own_template(copy):
    tool_use = {"additional_chat_templates/tool_use.jinja": PLAIN + "{{ tools | tojson }}"}
    folder, messages = copy("llama", {"chat_template.jinja": NAMES} | tool_use), [say("user", "a")]
    assert await ours(folder, messages, tools=TOOLS) == theirs(folder, messages, tools=TOOLS)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
async def test_a_vision_model_has_its_processors_template(copy, name):
    files = {"chat_template.jinja": PLAIN + "jinja", name: {"chat_template": PLAIN + name}}
    folder, messages = copy("idefics3", files), [say("user", "a")]
    template = transformers.AutoProcessor.from_pretrained(folder).chat_template
    assert await ours(folder, messages) == theirs(folder, messages, template)
