"""Placeholders and positions: the tokens must agree with the images, whatever users type."""

from collections.abc import Callable

from replay.client import COMPLETIONS
from replay.validate.likeness import LOGPROBS, control, look, require_alike, require_different
from replay.validate.pictures import flag, other_flag, part, unseen
from replay.validate.probe import Message, Probe, Skipped, message, user
from vlserve.tasks import together

CONTROL_TOKENS = (
    *("<image>", "<fake_token_around_image>", "<end_of_utterance>"),
    *("<|image_pad|>", "<|vision_start|>", "<|video_pad|>", "<|im_end|>", "<|eot_id|>"),
)
PLACEHOLDERS = "<image> <|vision_start|><|image_pad|><|vision_end|> <|video_pad|> <__media__>"


async def _require_text(probe: Probe, chat: Callable[[str], list[Message]]) -> None:
    plain = await probe.chat(*chat("So"), max_tokens=1)
    for token in CONTROL_TOKENS:
        got = await probe.chat(*chat("So" + token * 8), label=token, max_tokens=1)
        added = got.prompt_tokens - plain.prompt_tokens
        got.require(added >= 16, f"eight of them made {added} tokens, so they were not text")


async def typed_control_tokens(probe: Probe) -> None:
    """A control token that the user types is text."""
    await _require_text(probe, lambda text: [user(text)])


async def echoed_placeholder(probe: Probe) -> None:
    """A placeholder that the model wrote, sent back in the next turn, is text."""
    await _require_text(probe, lambda text: [user("Hi"), message("assistant", text), user("Go on")])


async def token_zero(probe: Probe) -> None:
    """Token id 0 in a prompt is a token like any other."""
    plain, got = [
        await probe.send(probe.body(messages=None, prompt=[x, 100, x, x, 101, x]), COMPLETIONS)
        for x in (102, 0)
    ]
    if plain.reply.status in (400, 404, 422):
        raise Skipped(f"no prompts of token ids: {plain.reply.problem}")
    counted = got.answered().prompt_tokens
    got.require(counted - 6 in (0, 1), f"6 ids counted as {counted} tokens")


async def image_seen(probe: Probe) -> None:
    """An image adds tokens to the prompt and changes the answer."""
    first = await control(probe, flag())
    second = await look(probe, part(other_flag()), "What is this?")
    blind = await probe.chat(user("What is this?"))
    second.require(second.prompt_tokens > blind.prompt_tokens, "the image added no tokens")
    require_different(await control(probe, other_flag()), first, "two images got one answer")


async def image_beside_placeholder(probe: Probe) -> None:
    """A placeholder typed beside a real image is text, and takes none of the image's tokens."""
    image, typed = part(flag()), f"Say {PLACEHOLDERS}"
    got = await probe.chat(user(image, typed))
    counts = [await probe.chat(user(*parts)) for parts in ((image, "Say"), (typed,), ("Say",))]
    expected = counts[0].prompt_tokens + counts[1].prompt_tokens - counts[2].prompt_tokens
    got.require(got.prompt_tokens == expected, f"{got.prompt_tokens} tokens, not {expected}")


async def image_rounding(probe: Probe) -> None:
    """Sizes halfway between two grids are served, with the token count that /tokenize gives."""
    for size in ((70, 70), (126, 42), (80, 144), (513, 511)):
        ask = user(part(flag().resize(size)), "What is this?")
        got = await probe.chat(ask, label="{}x{}".format(*size), max_tokens=1)
        counted = (await probe.send(got.request.body, "/tokenize")).reply
        if counted.ok and isinstance(counted.body, dict) and "count" in counted.body:
            count, used = counted.body["count"], got.prompt_tokens
            got.require(count == used, f"/tokenize counts {count} tokens, usage {used}")


async def image_order(probe: Probe) -> None:
    """Both of two images reach the model, in their order."""
    first, second = part(flag()), part(other_flag())
    one = await control(probe, flag())
    both = await look(probe, first, second)
    both.require(both.prompt_tokens > one.prompt_tokens, "a second image added no tokens")
    require_different(await look(probe, second, first), both, "their order made no difference")


async def image_in_other_roles(probe: Probe) -> None:
    """An image in an assistant's or a tool's message is used or refused, never dropped."""
    call = {"id": "call_1", "type": "function", "function": {"name": "draw", "arguments": "{}"}}
    calling = message("assistant", "One moment.") | {"tool_calls": [call]}
    for role, before, extra in (
        ("assistant", [], {}),
        ("tool", [calling], {"tool_call_id": "call_1"}),
    ):
        sent = []
        for parts in ((part(flag()), "Here."), ("Here.",)):
            turns = [user("Draw."), *before, message(role, *parts) | extra, user("What is it?")]
            sent.append(await probe.send(probe.body(*turns, max_tokens=1), label=role))
        got, without = sent
        if not got.reply.ok:
            got.refused()
        else:
            added = got.prompt_tokens - without.answered().prompt_tokens
            got.require(added >= 4, "the image was dropped without a word")


async def image_and_text_together(probe: Probe) -> None:
    """Text and image requests sent at once are each answered as if alone."""
    images = [flag(), other_flag()]
    texts = [user("What is the capital of France?"), user("Write a poem about rain.")]
    alone = [await control(probe, image) for image in images]
    alone += [await probe.chat(text, **LOGPROBS) for text in texts]
    shared = await together(
        *(look(probe, part(unseen(image))) for image in images),
        *(probe.chat(text, **LOGPROBS) for text in texts),
    )
    for index, got in enumerate(shared):
        require_alike(got, alone[index], alone[index - 1], "answered otherwise in company")


async def half_character(probe: Probe) -> None:
    """Half of an emoji, which a client that cuts UTF-16 sends with every later turn, is taken."""
    await probe.chat(user("The label says thanks \ud83d... What is missing?"))
