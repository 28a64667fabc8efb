import pytest

from vlserve.protocols.anthropic.replies import MessagesTranslator
from vlserve.protocols.blocks import Transcript
from vlserve.serving.events import Call, Delta


def test_a_model_s_blocks_are_joined_into_its_own_turn():
    transcript = Transcript({})
    transcript.assistant("", reasoning="Let ")
    transcript.assistant("", reasoning="me see.", text="One, ")
    transcript.call("", "1", "count", "{}")
    transcript.assistant("", text="two.")
    transcript.add("user", "More.", "")
    transcript.assistant("", text="Three.")
    first, user, last = transcript.messages
    assert (first["reasoning_content"], first["content"]) == ("Let me see.", "One, two.")
    assert [call["id"] for call in first["tool_calls"]] == ["1"]
    assert (user["content"], last) == ("More.", {"role": "assistant", "content": "Three."})


@pytest.mark.parametrize(
    ("arguments", "finish", "reason"),
    [("{}", "stop", "tool_use"), ('{"a"', "stop", "end_turn"), ("{}", "length", "max_tokens")],
)
async def test_whole_calls_are_tool_use_though_the_engine_says_stop(arguments, finish, reason):
    """vLLM says so when the request names the function."""
    translator = MessagesTranslator("any")
    translator.add(Delta(0, calls=[Call(0, "f", arguments)], finish=finish))
    assert (await translator.whole())["stop_reason"] == reason
