import json
import math
import random

import pytest

from tests.support.engines import edited, tiny_checkpoint
from tests.support.media import ROOM, building, data_url, noise, turn, video, video_part
from tests.support.smolvlm import frames_and_text
from vlserve.errors import ApiError
from vlserve.models.smolvlm.geometry import SmolVlmGeometry
from vlserve.multimodal.jobs import Header
from vlserve.multimodal.layout import Budget
from vlserve.multimodal.options import Options
from vlserve.prompt.tokenizer import SLOT

ENOUGH = Budget(10**6, 10**6)


def test_any_clip_gets_the_processors_frames_and_words():
    geometry, rng = SmolVlmGeometry(tiny_checkpoint("smolvlm"), {}), random.Random(0)
    for _ in range(1500):
        fps = rng.choice([0.5, 1, 7.3, 24, 25, 30000 / 1001, 60])
        total = math.ceil(fps * math.exp(rng.uniform(-2, math.log(3600))))
        rate, most = rng.choice([(1, 64), (0.2, 5), (rng.uniform(0.1, 9), rng.randrange(2, 769))])
        options = Options() if most == 64 and rate == 1 else Options(fps=rate, max_frames=most)
        layout = geometry.video(Header(64, 48, total, fps), options, ENOUGH)
        expected = frames_and_text(total, fps, rate=rate, most=most, tokens=1)
        assert (list(layout.frames), layout.text.replace(SLOT, "<image>")) == expected


@pytest.mark.parametrize(
    ("name", "stated"),
    [
        ("preprocessor_config", {"video_sampling": {"fps": 2, "max_frames": 7}}),
        ("video_preprocessor_config", {"fps": 2, "num_frames": 7}),
        ("processor_config", {"video_processor": {"fps": 2, "num_frames": 7}}),
    ],
)
def test_the_checkpoint_states_the_rate_and_the_most_frames(name, stated, tmp_path):
    checkpoint = edited("smolvlm", tmp_path)
    (tmp_path / f"{name}.json").write_text(json.dumps(stated))
    lay_out = SmolVlmGeometry(checkpoint, {}).video
    assert [lay_out(Header(9, 9, n, 10), Options(), ENOUGH).spans for n in (20, 900)] == [4, 7]


async def test_files_and_lists_of_frames_reach_the_prompt_and_a_user_cannot_write_one():
    frames = [noise(64, 48, seed) for seed in range(30)]
    async with building("smolvlm") as builder:

        async def prompt(part, **room):
            return (await builder.chat([turn("user", part, "<video>?")], **ROOM | room)).prompt

        whole = await prompt(video_part(video(frames)))
        text = frames_and_text(30, 10, tokens=16)[1]
        assert f"User: {text}<video>?" in builder.tokenizer.decode(whole.token_ids, False)
        assert len({span.digest for span in whole.spans}) == 3
        assert len((await prompt(video_part(video(frames), nframes=5))).spans) == 5
        assert len((await prompt(video_part(video(frames), do_sample_frames=False))).spans) == 30

        listed = video_part([data_url(frame) for frame in frames], fps=0.25)
        words = builder.tokenizer.decode((await prompt(listed)).token_ids)
        assert "thirty frames from a 0:01:56 " in words
        assert "Frame from 01:56:" in words
        with pytest.raises(ApiError, match="30 frames cannot fit"):
            await prompt(listed, max_tokens=500)
