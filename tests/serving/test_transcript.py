from vlserve.protocols.blocks import Transcript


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
