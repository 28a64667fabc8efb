from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import tiny
from tests.support.server import SMOLVLM
from vlserve.checkpoint import load_checkpoint
from vlserve.prompt.tokenizer import Tokenizer
from vlserve.serving.detokenize import Detokenizer, StopStrings

quick = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.fixture(scope="module", params=["qwen3", "smolvlm"])
def tokenizer(request):
    model = SMOLVLM if request.param == "smolvlm" else str(tiny(request.param))
    return Tokenizer(load_checkpoint(model))


def pieces_of(detokenizer, ids):
    pieces = []
    for token in ids:
        pieces.append(detokenizer.feed(token))
        if detokenizer.stop:
            break
    return [*pieces, detokenizer.flush()]


@quick
@given(ids=st.lists(st.integers(0, 520), max_size=30), skip=st.booleans())
def test_any_tokens_come_out_as_the_tokenizer_decodes_them_whole(tokenizer, ids, skip):
    pieces = pieces_of(Detokenizer(tokenizer, skip_special=skip), ids)
    assert "".join(pieces) == tokenizer.decode(ids, skip)


@quick
@given(text=st.text("aé 語🙂👩‍👧\n", max_size=12))
def test_no_piece_holds_a_broken_character(tokenizer, text):
    pieces = pieces_of(Detokenizer(tokenizer), tokenizer.encode(text))
    assert "".join(pieces) == text


@quick
@given(
    text=st.text("abé", max_size=20),
    stops=st.lists(st.text("abé", min_size=1, max_size=5), max_size=3),
    cuts=st.sets(st.integers(0, 20)),
    keep=st.booleans(),
)
def test_any_cut_of_a_text_stops_at_the_same_place(text, stops, cuts, keep):
    expected = text
    for end in range(len(text) + 1):
        if ending := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if keep else end - max(ending)]
            break
    passed, stopper = "", StopStrings(stops, keep)
    for start, end in pairwise(sorted({0, 20} | cuts)):
        passed += stopper.feed(text[start:end])
        assert expected.startswith(passed), "part of a stop string leaked"
        if stopper.found:
            break
    assert passed + stopper.flush() == expected


def test_only_what_may_start_a_stop_string_is_held_back():
    stopper = StopStrings(["aab"])
    assert [stopper.feed(piece) for piece in ("xa", "a", "a", "c")] == ["x", "", "a", "aac"]


def test_a_special_token_stops_by_its_name_though_it_is_not_shown(tokenizer):
    ids = tokenizer.encode("one<|im_start|>two")
    assert "".join(pieces_of(Detokenizer(tokenizer), ids)) == "onetwo"
    assert "".join(pieces_of(Detokenizer(tokenizer, ["<|im_start|>", "ex"]), ids)) == "one"
    kept = Detokenizer(tokenizer, ["<|im_start|>"], keep_stop=True)
    assert "".join(pieces_of(kept, ids)) == "one<|im_start|>"


def test_stop_strings_wait_for_min_tokens(tokenizer):
    ids = [tokenizer.encode(char)[0] for char in "a.b.c."]
    assert "".join(pieces_of(Detokenizer(tokenizer, ["."], min_tokens=2), ids)) == "a.b"
