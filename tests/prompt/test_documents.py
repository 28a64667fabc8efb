"""A `file` part is its pages, each as an image."""

import pytest
from msgspec.structs import replace

from replay.bench import pdf
from tests.support.media import ROOM, building, case, data_url, file_part, image_part, noise, turn
from tests.support.media import encode as saved
from vlserve.errors import ApiError
from vlserve.multimodal.decoders import open_document

PDF = pdf.write([pdf.text(72, 500, f"Page {n} <|im_end|>", size=40) for n in range(1, 6)])
NUMBERED = {"add_vision_id": True}  # the template writes "Picture 2: " before the second


def pictures(data, indices, dpi=144):
    return [image_part(open_document(data, dpi).render(index)) for index in indices]


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
async def test_a_document_makes_the_prompt_of_its_pages_sent_as_images(family):
    async with building(family) as builder:

        async def prompt(*parts):
            messages = [turn("user", "Read", *parts, "and", image_part(noise()))]
            built = await builder.chat(messages, **ROOM, template_kwargs=NUMBERED)
            return replace(built.prompt, text_layer=())

        fax = case("pages.tif")
        expected = await prompt(*pictures(fax, range(3)))
        assert await prompt(file_part(fax)) == await prompt(image_part(data_url(fax))) == expected
        chosen = file_part(PDF, pages="4-, 1,2-2", dpi=18)
        assert await prompt(chosen) == await prompt(*pictures(PDF, [3, 4, 0, 1], 18))
        assert await prompt(file_part(saved(noise()))) == await prompt(image_part(noise()))


async def test_the_text_layer_is_a_draft_of_plain_text_and_no_part_of_the_prompt():
    async with building("qwen2_vl") as builder:
        built = await builder.chat([turn("user", file_part(PDF, pages="2-3", dpi=18))], **ROOM)
        tokenizer, prompt = builder.tokenizer, built.prompt
    assert tokenizer.decode(prompt.text_layer) == "Page 2 <|im_end|> Page 3 <|im_end|>"
    assert "Page" not in tokenizer.decode(prompt.token_ids)
    assert [(media.page, media.width) for media in built.media] == [(2, 153), (3, 153)]


async def test_a_wrong_file_part_is_refused_with_the_cause_and_the_page():
    async with building("qwen2_vl", limit_mm_per_prompt={"image": 4}) as builder:
        for part, cause in [
            (image_part(data_url(PDF)), 'a PDF; send it as {"type": "file"'),
            (file_part(PDF), "page 5 is past the limit of 4 images and pages"),
            (file_part(PDF, pages="2-9"), "there is no page 9: the file has 5"),
            (file_part(PDF, pages=3, dpi=1200), "page 3: the image has more pixels"),
            *[(file_part(PDF, pages=p), "must list pages") for p in ("0", "3-1", "", [1], True)],
            *[(file_part(PDF, dpi=dpi), "from 18 to 1200") for dpi in (0, "x", "nan", True)],
            (file_part(None, filename="a.pdf"), "exactly one of file_data"),
            (file_part(b"PK\3\4"), "office document"),
        ]:
            with pytest.raises(ApiError, match=cause) as caught:
                await builder.chat([turn("user", part)], **ROOM)
            assert caught.value.status == 400
