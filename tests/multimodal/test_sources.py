import base64
import os
import random
import textwrap
from urllib.parse import quote

import pytest

from vlserve.multimodal import formats, sources
from vlserve.multimodal.jobs import BadMedia

DATA = b"\xff\xd8\xff" + random.Random(0).randbytes(400)
TEXT = base64.b64encode(DATA).decode()
PREFIX = "data:image/jpeg;base64,"
SPELLINGS = {
    "plain": PREFIX + TEXT,
    "bare": TEXT,
    "unpadded": PREFIX + TEXT.rstrip("="),
    "wrapped": PREFIX + "\r\n".join(textwrap.wrap(TEXT, 76)) + "\n",
    "url-safe": PREFIX + base64.urlsafe_b64encode(DATA).decode(),
    "percent-encoded": PREFIX + quote(TEXT, safe=""),
    "no media type": "data:;base64," + TEXT,
    "parameters": " DATA:image/jpeg;name=a.jpg;charset=utf-8;BASE64, " + TEXT,
    "prefix twice": PREFIX + PREFIX + TEXT,
    "not base64": "data:image/jpeg," + quote(DATA),
}


@pytest.mark.parametrize("url", SPELLINGS.values(), ids=SPELLINGS)
async def test_every_spelling_gives_the_same_bytes_wherever_slices_fall(url, monkeypatch):
    for size in (3, 4, 5, 77, 1 << 18):
        monkeypatch.setattr(sources, "_SLICE", size)
        assert await sources.decode_inline(url) == DATA


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (PREFIX + "AAAAA", "cut short"),
        (PREFIX + "AAAA...AAAA", "not valid base64"),
        (PREFIX + "AA==AAAA", "not valid base64"),
        (PREFIX + "AAé=", "not valid base64"),
        (f"{PREFIX}{TEXT.encode()}", "bytes literal"),
        ("data:image/png;base64", "has the form"),
        ("/home/me/cat.png", "send a file of your own as a data URL"),
    ],
    ids=lambda value: value[-24:],
)
async def test_what_is_not_base64_is_refused(url, cause):
    with pytest.raises(BadMedia, match=cause):
        await sources.decode_inline(url)


@pytest.fixture
def root(tmp_path):
    root = tmp_path.resolve() / "media"
    for folder in (root, tmp_path / "media-private"):
        folder.mkdir()
        (folder / "a cat.png").write_bytes(DATA)
    (root / "inward").symlink_to(root / "a cat.png")
    (root / "outward").symlink_to(tmp_path / "media-private")
    os.mkfifo(root / "pipe")
    return root


@pytest.mark.parametrize("path", ["a cat.png", "a%20cat.png", "inward", "../media/inward"])
def test_a_file_under_the_allowed_folder_is_read(root, path):
    assert sources.read_local(f"file://{root}/{path}", root, 1000) == DATA


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/../media-private/a cat.png", "outside"),
        ("/%2e%2e/media-private/a cat.png", "outside"),
        ("-private/a cat.png", "outside"),
        ("-private/absent.png", "outside"),
        ("/outward/a cat.png", "outside"),
        ("/pipe", "regular file"),
        ("", "directory"),
        ("/absent.png", "No such file"),
        ("/a%00b", "not valid"),
    ],
)
def test_any_other_path_is_refused(root, path, cause):
    with pytest.raises(BadMedia, match=cause):
        sources.read_local(f"file://{root}{path}", root, 1000)


def test_file_urls_need_the_flag_and_keep_to_the_byte_limit(root):
    with pytest.raises(BadMedia, match="--allowed-local-media-path"):
        sources.read_local(f"file://{root}/inward", None, 1000)
    with pytest.raises(sources.TooLarge):
        sources.read_local(f"file://{root}/inward", root, len(DATA) - 1)


@pytest.mark.parametrize("size", [401, 402, 403])
async def test_only_the_usual_spelling_is_taken_for_the_files_own_data_url(size):
    usual = formats.data_url(data := DATA[:size])
    digits = usual.removeprefix(PREFIX)
    bare, padding = digits.rstrip("="), digits.count("=")
    others = [digits.replace("+", "-", 1), digits.replace("/", "_", 1), digits + "\n", bare]
    others += ["\n" * padding + bare, bare.replace("+", "%2B", 1), PREFIX + digits]
    for url in [usual, digits, f"data:image/heic;base64,{digits}", *(PREFIX + o for o in others)]:
        assert await sources.decode_inline(url) == data
        assert formats.is_data_url(url, data) == (url == usual)
