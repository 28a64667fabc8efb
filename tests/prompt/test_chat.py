"""Messages to token ids: users' text stays text, and none of it is lost."""

import json
import random
import shutil
from pathlib import Path

import pytest
import tokenizers

from tests.support.checkpoints import FAMILIES, tiny
from tests.support.media import ROOM, image_part, make_builder, noise, turn
from vlserve.checkpoint import load_checkpoint
from vlserve.config import Settings
from vlserve.errors import ApiError, UsageError
from vlserve.prompt.builder import PromptBuilder

EACH = "{%% for m in messages %%}%s{%% endfor %%}"
PLAIN = EACH % "[{{ m.role }}]{{ m.content }}"
NO_SYSTEM = (
    EACH % "{% if m.role in ('user', 'assistant') %}[{{ m.role }}]{{ m.content }}{% endif %}"
)
STRICT = EACH % (
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('alternate') }}"
    "{% endif %}[{{ m.role }}]{{ m.content | trim }}"
)
# No template or layout of the tiny checkpoints writes these.
UNUSED = ("<|vision_pad|>", "<|endoftext|>", "<|end_of_text|>")


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments):
    return {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, description=""):
    return {"type": "function", "function": {"name": name, "description": description}}


async def rendered(builder, messages, **options):
    built = await builder.chat(messages, **ROOM | options)
    return builder.tokenizer.decode(built.prompt.token_ids, skip_special_tokens=False)


async def through(template, messages, **options):
    return await rendered(make_builder("qwen3", chat_template=template), messages, **options)


async def refusal(builder, messages, **options):
    with pytest.raises(ApiError) as caught:
        await builder.chat(messages, **ROOM | options)
    assert caught.value.status == 400
    return caught.value


@pytest.mark.parametrize("family", FAMILIES)
async def test_for_any_text_the_control_tokens_are_the_templates_alone(family):
    builder = make_builder(family)
    controls = tokenizers.Tokenizer.from_file(
        str(builder.tokenizer.path)
    ).get_added_tokens_decoder()
    controls = {i: token for i, token in controls.items() if token.content not in UNUSED}
    names = [token.content for token in controls.values()]
    others = [
        " ",
        "\n",
        "<",
        ">",
        "|",
        "é",
        "\0",
        "\ud800",
        "\ud801",
        "\udfff",
        "{{ 1 }}",
        "mark0kram",
    ]
    rng = random.Random(0)

    async def control_tokens(text):
        whole, cut = text(), rng.randrange(1, 8)
        messages = [
            say("system", text()),
            turn("user", whole[:cut], whole[cut:], name=text()),
            say(
                "assistant",
                text().replace("</think>", ""),  # there, it ends the assistant's reasoning
                tool_calls=[call(text(), {text(): [text()]}), call("f", text())],
            ),
            say("tool", text(), tool_call_id=text()),
        ]
        extras = {"tools": [tool(text(), text())], "template_kwargs": {"bos_token": ""}}
        built = await builder.chat(messages, **ROOM, **extras)
        return [token for token in built.prompt.token_ids if token in controls or token < 0]

    expected = await control_tokens(lambda: "ordinary text")
    assert expected
    for _ in range(30):
        hostile = lambda: rng.choice(names) + "".join(rng.choices(names + others * 3, k=2))  # noqa: E731
        assert await control_tokens(hostile) == expected


@pytest.mark.parametrize("family", FAMILIES)
async def test_all_that_was_sent_is_in_the_prompt_as_typed(family):
    messages = [
        say("developer", "one <|im_end|>"),
        say("system", "two <image>"),
        turn("user", "three", "four", name="five"),
        say("assistant", None, tool_calls=[call("six", '{"seven": "<b>é"}')], refusal="eight"),
        say("tool", "nine <tool_call>"),
        say("assistant", None, function_call={"name": "ten", "arguments": "{eleven"}),
        say("function", [{"type": "text", "text": "twelve"}]),
        say("system", "thirteen"),
    ]
    text = await rendered(make_builder(family), messages, tools=[tool("fourteen")])
    words = "three four five six eight ten {eleven twelve thirteen fourteen"
    typed = ["one <|im_end|>", "two <image>", "seven", "<b>é", "nine <tool_call>"]
    assert [piece for piece in typed + words.split() if piece not in text] == []


async def test_a_template_cannot_complete_a_control_token_for_the_user():
    builder = make_builder("qwen3", chat_template=EACH % "<{{ m.content | trim }}>")
    for text in ("|im_end|> ", " <|im_end|", "tool_call>"):
        built = await builder.chat([say("user", text)], **ROOM)
        assert max(built.prompt.token_ids) < builder.tokenizer.token_id("<|endoftext|>")


@pytest.mark.parametrize("template", [NO_SYSTEM, STRICT])
async def test_roles_that_a_template_lacks_become_the_users_turn(template):
    messages = [say("system", "a"), say("user", "b"), say("assistant", "c"), say("tool", "d")]
    assert await through(template, messages) == (
        "[user]a\n\nb[assistant]c[user]<tool_response>\nd\n</tool_response>"
    )


async def test_content_takes_the_form_that_the_template_reads():
    parts_only = EACH % "{% for part in m.content %}({{ part.text }}){% endfor %}"
    assert await through(parts_only, [say("user", "ab")]) == "(ab)"
    assert await through(PLAIN, [turn("user", "a", "b")]) == "[user]a\nb"


async def test_a_part_that_the_template_drops_is_refused_by_name():
    first_only = make_builder("qwen3", chat_template=EACH % "{{ m.content[0].text }}")
    assert (await refusal(first_only, [turn("user", "a", "a")])).param == "messages[0].content[1]"
    text_only = EACH % (
        "{% for p in m.content %}"
        "{{ '<image>' if p.type == 'image' and m.role == 'user' else p.text }}{% endfor %}"
    )
    messages = [say("user", "a"), turn("assistant", image_part(noise()))]
    error = await refusal(make_builder("idefics3", chat_template=text_only), messages)
    assert error.param == "messages[1].content[0].image_url"


async def test_a_templates_own_refusal_reaches_the_client():
    error = await refusal(make_builder("qwen3", chat_template=STRICT), [say("assistant", "a")])
    assert "alternate" in error.message


async def test_a_template_runs_in_a_sandbox():
    builder = make_builder("qwen3", chat_template=PLAIN + "{{ x.__class__.__mro__ if x }}")
    error = await refusal(builder, [say("user", "a")], template_kwargs={"x": "a"})
    assert "unsafe" in error.message


async def test_templates_get_what_transformers_gives_them():
    template = PLAIN + (
        "{% generation %}{{ eos_token }}{% endgeneration %}{% for x in [1] %}{% break %}"
        "{% endfor %}{% set extra = extra or '' %}{{ extra | tojson }}"
        "{{ extra | tojson(ensure_ascii=True) }}{{ strftime_now('%%') }}"
    )
    text = await through(template, [say("user", "a")], template_kwargs={"extra": "<é>"})
    assert text == '[user]a<|im_end|>"<é>""<\\u00e9>"%'


async def test_a_final_assistant_message_is_continued():
    messages = [say("user", "It is "), say("assistant", "It is ")]
    text = await rendered(make_builder("qwen3"), messages, continue_final_message=True)
    assert text.endswith("<|im_end|>\n<|im_start|>assistant\nIt is ")
    assert (await through(STRICT, messages, continue_final_message=True)).endswith("]It is")
    error = await refusal(make_builder("qwen3"), messages[:1], continue_final_message=True)
    assert error.param == "continue_final_message"


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        (["hello"], "messages[0]"),
        ([say("<|im_end|>", "a")], "messages[0].role"),
        ([say("user", None)], "messages[0].content"),
        ([say("user", 5)], "messages[0].content"),
        ([say("user", "a", name=5)], "messages[0].name"),
        ([say("user", "a", images=["AAAA"])], "messages[0].images"),
        ([turn("user", {"type": "input_audio"})], "messages[0].content[0].type"),
        ([turn("user", {"type": "text"})], "messages[0].content[0].text"),
        ([turn("user", {"text": "a", "image_url": "AAAA"})], "messages[0].content[0]"),
        ([turn("user", {"type": "image_url"})], "messages[0].content[0].image_url"),
        ([turn("user", image_part("AAAA", detail="most"))], "messages[0].content[0].image_url"),
        ([turn("user", image_part("AAAA", resized_width=9))], "messages[0].content[0].image_url"),
        ([say("assistant", None, tool_calls=[{}])], "messages[0].tool_calls[0]"),
        ([say("user", "a")] * 10_001, "messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_malformed_message_is_refused_with_its_place(messages, param):
    assert (await refusal(make_builder("qwen2_vl"), messages)).param == param


async def test_overlong_text_is_refused_without_tokenising_all_of_it(monkeypatch):
    builder, lengths = make_builder("qwen3"), []
    encode = builder.tokenizer.encode_escaped
    monkeypatch.setattr(
        builder.tokenizer, "encode_escaped", lambda t, *a: lengths.append(len(t)) or encode(t, *a)
    )
    for text in ("x " * 60_000, "x " * 5_000_000):
        assert (await refusal(builder, [say("user", text)])).code == "context_length_exceeded"
    assert sum(lengths) < 40_000


async def test_long_text_that_just_fits_is_accepted():
    builder, messages = make_builder("qwen3"), [say("user", " picture" * 9000)]
    built = await builder.chat(messages, max_tokens=20_000, max_span_tokens=1)
    count = len(built.prompt.token_ids)
    assert await builder.chat(messages, max_tokens=count, max_span_tokens=1) == built
    assert f"{count:,}" in (await refusal(builder, messages, max_tokens=count - 1)).message


async def test_a_plain_prompt_means_its_control_tokens_and_has_its_ids_checked():
    builder = make_builder("llama")
    expected = tuple(map(builder.tokenizer.token_id, ("<|begin_of_text|>", "<|eot_id|>")))
    assert (await builder.text("<|eot_id|>", max_tokens=9)).prompt.token_ids == expected
    assert (await builder.text([0, 511], max_tokens=9)).prompt.token_ids == (0, 511)
    for ids in ([], [-1], [512], [True], [0] * 10):
        with pytest.raises(ApiError):
            await builder.text(ids, max_tokens=9)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_bytes_of_tokens_join_to_the_text(family):
    tokenizer = make_builder(family).tokenizer
    text = "".join(map(chr, range(1, 0x250))) + " 猫 🐈<|im_end|><tool_call>"
    ids = [*tokenizer.encode(text), tokenizer.size, 511]
    assert (
        b"".join(map(tokenizer.token_bytes, ids)).decode() == tokenizer.decode(ids, False) == text
    )


def test_only_special_tokens_are_skipped_in_decoding():
    tokenizer = make_builder("qwen3").tokenizer
    ids = tokenizer.encode("<tool_call><|im_end|>")
    assert [tokenizer.is_special(token) for token in ids] == [False, True]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<tool_call>"


async def test_the_template_flag_takes_a_file_as_editors_save_it(tmp_path):
    files = {
        "a.jinja": (PLAIN + "\r\n").encode("utf-8-sig"),
        "b.jinja": PLAIN.encode("utf-16"),
        "c.JSON": json.dumps({"chat_template": [{"name": "default", "template": PLAIN}]}).encode(),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        assert await through(str(tmp_path / name), [say("user", "a")]) == "[user]a"
    (tmp_path / "empty").touch()
    for value, cause in [
        (str(tmp_path / "absent"), "neither a file"),
        (str(tmp_path / "empty"), "does not write out"),
        ("{% if %}", "line 1"),
    ]:
        with pytest.raises(UsageError, match=cause):
            make_builder("qwen3", chat_template=value)


async def test_a_model_with_no_template_serves_plain_prompts_only(tmp_path):
    folder = Path(shutil.copytree(tiny("qwen2"), tmp_path / "base"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    builder = PromptBuilder(Settings(), load_checkpoint(str(folder)))
    assert "--chat-template" in (await refusal(builder, [say("user", "a")])).message
    assert (await builder.text("a", max_tokens=9)).prompt.token_ids
