import asyncio
import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlserve.config import Settings
from vlserve.errors import ApiError
from vlserve.serving import body

TRICKY = st.text('"\\[]{},é\n', max_size=8)
VALUES = st.recursive(
    TRICKY | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3),
    max_leaves=12,
)


def depth_of(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


@settings(derandomize=True, deadline=None, max_examples=150)
@given(VALUES, st.integers(1, 9))
def test_depth_is_exact_wherever_the_slices_fall_and_whatever_strings_hold(value, size):
    document = {"a": value}
    data = json.dumps(document).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body, "_SLICE", size)
        patch.setattr(body, "MAX_DEPTH", depth_of(document))
        assert asyncio.run(body.parse(data)) == document
        patch.setattr(body, "MAX_DEPTH", depth_of(document) - 1)
        with pytest.raises(ApiError, match="levels of nesting"):
            asyncio.run(body.parse(data))


@pytest.mark.parametrize("item", [b"0,", b"[],", b'"",', b'{"a":0},'])
async def test_too_many_values_are_refused_before_any_is_built(item, monkeypatch):
    monkeypatch.setattr(body, "_decode", None)
    with pytest.raises(ApiError, match=str(body.MAX_VALUES)):
        await body.parse(b'{"a":[' + item * (body.MAX_VALUES + 1) + b"0]}")


async def test_a_prompt_of_a_quarter_million_token_ids_is_within_the_limit():
    ids = list(range(1 << 18))
    assert (await body.parse(json.dumps({"prompt": ids}).encode()))["prompt"] == ids


async def test_the_loop_runs_while_a_large_body_is_scanned():
    parsing = asyncio.create_task(body.parse(b'{"a":"' + b"x" * (4 << 20) + b'"}'))
    turns = 0
    while not parsing.done():
        await asyncio.sleep(0)
        turns += 1
    assert turns > 30
    assert len(parsing.result()["a"]) == 4 << 20


async def test_the_loop_runs_between_the_decodes_of_bodies_that_come_together(monkeypatch):
    def decode(data):
        order.append("decode")
        asyncio.get_running_loop().call_soon(order.append, "loop")

    order = []
    monkeypatch.setattr(body, "_decode", decode)
    # Time passes only in a decode, and in the loop's turn after it.
    monkeypatch.setattr(body, "time", SimpleNamespace(monotonic=lambda: len(order)))
    monkeypatch.setattr(body, "_turns", body._Turns())
    await asyncio.gather(*(body.parse(b" " * (2 << 20)) for _ in range(3)))
    assert order == ["decode", "loop"] * 3


async def test_a_byte_order_mark_is_skipped():
    assert await body.parse('{"a": 1}'.encode("utf-8-sig")) == {"a": 1}


async def test_a_string_of_nothing_but_escapes_is_refused():
    with pytest.raises(ApiError, match="backslashes"):
        await body.parse(b'{"a":"' + b"\\n" * (body.MAX_ESCAPES + 1) + b'"}')


@pytest.mark.parametrize("ensure_ascii", [False, True])
async def test_text_has_a_limit_that_images_beside_it_do_not_count_towards(
    ensure_ascii, monkeypatch
):
    monkeypatch.setattr(body, "MAX_TEXT_BYTES", 200_000)

    def parse(*strings):
        data = json.dumps({"a": strings}, ensure_ascii=ensure_ascii).encode()
        return body.parse(data.replace(b"+", b"\\u002B"))  # as .NET writes base64

    image = "QUJD+/" * 50_000
    assert (await parse("語", image, "🙂", image))["a"][1] == image
    for strings in ([image + "🙂"], ["🙂" + "a" * 1000] * 300):
        with pytest.raises(ApiError, match="non-ASCII text"):
            await parse(*strings)


async def test_bodies_that_are_being_read_count_towards_overload():
    reader = body.BodyReader(Settings(max_queued_bytes=100), held=lambda: 0)

    async def chunks(size, meanwhile=None):
        yield b" " * size
        if meanwhile:
            await meanwhile()

    async def others():
        assert len(await reader.read(chunks(40))) == 40
        with pytest.raises(ApiError, match="queue is full"):
            await reader.read(chunks(41))

    await reader.read(chunks(60, others))
    assert reader.reading == 0
