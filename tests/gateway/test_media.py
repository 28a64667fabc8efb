"""What the engine gets of a request's files, and what it never gets."""

import base64
import io
import uuid
from pathlib import Path

import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from replay.images import encode
from replay.validate.pictures import flag
from tests.gateway.asking import CHAT, chat
from tests.support.media import data_url
from vlserve.config import Settings
from vlserve.gateway.media import MediaScreen
from vlserve.multimodal import jobs

CASES = Path(__file__).parents[1] / "multimodal" / "cases"


def image(data, **more):
    return {"type": "image_url", "image_url": {"url": data_url(data), **more}}


def sent(calm, *parts):
    """The parts as the engine got them."""
    mark = uuid.uuid4().hex
    reply = calm.http.post(CHAT, json=chat(mark, *parts, max_tokens=1))
    assert reply.status_code == 200, reply.text
    return calm.engine.bodies(mark)[0]["messages"][0]["content"][1:]


def shown(part):
    assert part["image_url"]["url"].startswith("data:image/png;base64,")
    return Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))


def refused(calm, *parts, path=CHAT):
    mark = uuid.uuid4().hex
    reply = calm.http.post(path, json=chat(mark, *parts))
    assert reply.status_code == 400 and not calm.engine.bodies(mark)
    return reply.json()["error"]


def test_an_ordinary_jpeg_or_png_goes_on_byte_for_byte(calm):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", "A screenshot tool")
    files = [
        (encode(flag(), "JPEG"), "image/jpeg"),
        (encode(flag(), "JPEG", icc_profile=srgb, progressive=True), "image/jpeg"),
        (encode(flag().convert("RGBA"), pnginfo=notes, dpi=(144, 144)), "image/png"),
        (encode(flag().quantize(4)), "image/png"),
    ]
    for _ in ("new", "remembered"):
        parts = sent(calm, *(image(data, detail="low", max_dynamic_patch=2) for data, _ in files))
        options = {"detail": "low", "max_dynamic_patch": 2}
        assert [part["image_url"] for part in parts] == [
            {"url": data_url(*file), **options} for file in files
        ]


async def test_a_plain_jpeg_takes_one_job_unless_the_request_may_have_too_many_pixels(monkeypatch):
    screen, asked = MediaScreen(Settings(), print), []
    run = (pool := screen._loader.pool).run
    monkeypatch.setattr(pool, "run", lambda job, *rest: asked.append(job) or run(job, *rest))

    async def jobs_for(picture, copies=1):
        asked.clear()
        async with screen.screened(chat(*[image(encode(picture, "JPEG"))] * copies), {}, False):
            return {(type(job), getattr(job, "check_plain", False)) for job in asked}

    try:
        assert await jobs_for(flag()) == {(jobs.ProbeImage, True)}
        assert (jobs.ExportImage, False) in await jobs_for(Image.new("RGB", (900, 1)))
        assert (jobs.ExportImage, False) in await jobs_for(flag().convert("CMYK"))
        many = await jobs_for(Image.new("RGB", (8, 8)), 17)
        assert many == {(jobs.ProbeImage, False), (jobs.ExportImage, False)}
    finally:
        await screen.close()


def test_any_other_image_goes_on_as_a_png_of_what_a_viewer_shows(calm):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = encode(flag().transpose(Image.Transpose.ROTATE_90), exif=exif)
    (path := calm.folder / "flag.webp").write_bytes(encode(flag(), "WebP", lossless=True))
    clear = encode(Image.new("RGBA", (8, 8)))
    local = {"type": "image_url", "image_url": path.as_uri()}
    *flags, white, line = sent(
        calm, image(sideways), local, image(clear), image(encode(Image.new("RGB", (900, 1))))
    )
    assert [shown(part).tobytes() for part in flags] == [flag().tobytes()] * 2
    assert shown(white).getcolors() == [(64, (255, 255, 255))]
    assert sorted(shown(line).getcolors()) == [(900, (0, 0, 0)), (3600, (255, 255, 255))]


def test_a_documents_pages_become_images(calm):
    pages = [Image.new("RGB", (72 * width, 72), "white") for width in (1, 2, 3)]
    pdf = encode(pages[0], "PDF", save_all=True, append_images=pages[1:])
    stored = calm.client.files.create(file=("three.pdf", pdf), purpose="user_data")
    for source in ({"file_data": data_url(pdf, "application/pdf")}, {"file_id": stored.id}):
        file = {**source, "filename": "three.pdf", "pages": "3,1", "dpi": 36}
        parts = sent(calm, {"type": "file", "file": file})
        assert [shown(part).size for part in parts] == [(108, 36), (36, 36)]
        assert parts[0]["image_url"].keys() == {"url"}
    whole = {"type": "file", "file": {"file_id": stored.id}}
    assert "limit of 4" in refused(calm, whole, whole)["message"]


def test_videos_and_sounds_are_read_under_our_rules(calm):
    video = (CASES / "mirrored.mp4").read_bytes()
    (calm.folder / "clip").write_bytes(video)
    for field in ("video_url", "audio_url"):
        (part,) = sent(calm, {"type": field, field: {"url": (calm.folder / "clip").as_uri()}})
        assert part == {"type": field, field: {"url": data_url(video, "video/mp4")}}
        outside = {"type": field, field: {"url": (CASES / "mirrored.mp4").as_uri()}}
        assert "outside" in refused(calm, outside)["message"]
    frames = data_url(jpeg := encode(flag(), "JPEG"), "video/jpeg")
    frames += f",{base64.b64encode(jpeg).decode()}"
    listed = {
        "type": "video_url",
        "video_url": {"url": frames},
    }
    assert sent(calm, listed) == [listed]


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_a_broken_file_never_reaches_the_engine(calm, path):
    noise = Image.effect_noise((256, 192), 64)
    jpeg, png = encode(noise, "JPEG"), encode(noise)
    bad_table = jpeg.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff")
    for data in (b"", b"text", jpeg[:9000], bad_table, png[:50] + bytes(40) + png[90:]):
        error = refused(calm, image(data), path=path)
        assert error["code"] == "invalid_image"
        assert error["param"] == "messages[0].content[1].image_url"
    own = {"type": "image_url", "image_url": {"url": f"{calm.engine.url}/health"}}
    assert refused(calm, own, path=path)["code"] == "invalid_image"


def test_a_typed_placeholder_is_pointed_at(calm):
    error = refused(calm, image(encode(flag())), "See <|image_pad|>")
    assert error["param"] == "messages[0].content[2].text"
    assert "<|image_pad|> at character 4" in error["message"]
    assert refused(calm, "<|vision", "_start|>")["param"] == "messages[0].content"
    reply = calm.http.post("/v1/responses", json={"input": "<|image_pad|>"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "input")
    assert sent(calm, "<image> is another model's")
