"""The model gets what a viewer shows."""

import io
import random
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageFile

from tests.support.decoding import (
    STORED_AS,
    WHITE,
    assert_quarters,
    greys,
    orientation,
    refusal,
    row,
    seen,
    tiff,
)
from tests.support.media import (
    BLUE,
    GREEN,
    GREY,
    RED,
    case,
    encode,
    noise,
    png_chunk,
    quarters,
    raw_png,
)
from vlserve.multimodal import jobs
from vlserve.multimodal.decoders import open_document
from vlserve.multimodal.work import Work

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "JXL"]


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_read_and_its_header_without_decoding(kind, monkeypatch):
    data = encode(quarters(), kind)
    assert_quarters(data)
    monkeypatch.setattr(tifffile.TiffPage, "asarray", lambda *_, **__: pytest.fail("decoded"))
    monkeypatch.setattr(Image.Image, "load", lambda self: pytest.fail("decoded"))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    assert open_document(data).header(0) == jobs.Header(96, 64)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_every_orientation_comes_out_upright(kind):
    for value, stored in STORED_AS.items():
        assert_quarters(encode(quarters().transpose(stored), kind, exif=orientation(value)))


def test_a_compressed_tiff_comes_out_upright():
    stored = quarters().transpose(STORED_AS[6])
    assert_quarters(encode(stored, "TIFF", exif=orientation(6), compression="tiff_lzw"))


def test_a_png_may_give_its_orientation_after_its_pixels():
    data = encode(quarters().transpose(STORED_AS[6]))
    assert_quarters(data[:-12] + png_chunk(b"eXIf", orientation(6)[6:]) + data[-12:])


@pytest.mark.parametrize("exif", [orientation(0), orientation(9), b"Exif\0\0MM\0*\xff\xff\xff"])
def test_damaged_exif_is_ignored(exif):
    assert_quarters(encode(quarters(), "JPEG", exif=exif))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "TIFF", "AVIF", "HEIF"])
def test_transparency_is_laid_on_white(kind):
    image = quarters().convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 48, 32))
    assert_quarters(encode(image, kind), (WHITE, GREEN, BLUE, GREY))


@pytest.mark.parametrize(
    ("depth", "colour_type", "samples", "key", "second"),
    [
        (1, 0, b"\x80", b"\0\1", 0),
        (2, 0, b"\x60", b"\0\1", 170),
        (4, 0, b"\x1a", b"\0\1", 170),
        (8, 0, b"\x01\xaa", b"\0\1", 170),
        (16, 0, b"\x01\x02\xaa\xaa", b"\1\2", 170),
        (8, 2, b"\1\2\3\xaa\xaa\xaa", b"\0\1\0\2\0\3", 170),
        (16, 2, b"\1\7\2\7\3\7" + b"\xaa" * 6, b"\1\7\2\7\3\7", 170),
    ],
)
def test_a_pngs_transparent_colour_is_white_at_every_depth(
    depth, colour_type, samples, key, second
):
    data = raw_png(2, 1, depth, colour_type, [samples], png_chunk(b"tRNS", key))
    assert greys(data) == [255, second]


def test_partial_transparency_is_blended():
    palette = png_chunk(b"PLTE", bytes(9)) + png_chunk(b"tRNS", b"\0\x80")
    assert greys(raw_png(3, 1, 8, 3, [b"\0\1\2"], palette)) == [255, 127, 0]
    assert greys(raw_png(3, 1, 8, 4, [b"\0\0\0\x80\0\xff"])) == [255, 127, 0]
    assert greys(raw_png(2, 1, 16, 4, [bytes(6) + b"\x80\x80"])) == [255, 127]
    assert greys(raw_png(2, 1, 16, 6, [bytes(14) + b"\x80\x80"])) == [255, 127]
    premultiplied = np.array([[[64, 64, 64, 128]]], np.uint8)
    assert greys(tiff(premultiplied, photometric="rgb", extrasamples=["assocalpha"])) == [191]


@pytest.mark.parametrize(("alphas", "expected"), [((0, 0), [9, 9]), ((0, 255), [255, 9])])
def test_a_bitmaps_alpha_counts_unless_it_is_all_zero(alphas, expected):
    info = struct.pack("<IiiHHI20x", 108, 2, 1, 1, 32, 3)
    info += struct.pack("<4I52x", 0xFF0000, 0xFF00, 0xFF, 0xFF000000)
    pixels = b"".join(bytes([9, 9, 9, alpha]) for alpha in alphas)
    assert greys(b"BM" + struct.pack("<III", 130, 0, 122) + info + pixels) == expected


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "JPEG"), ("LAB", "TIFF")],
)
def test_other_colour_modes_keep_their_colours(mode, kind):
    assert_quarters(encode(quarters().convert(mode), kind))


def test_deep_samples_are_scaled_not_clipped():
    ramp = np.array([[0, 0x4040, 0xFFFF]], np.uint16)
    assert greys(encode(Image.fromarray(ramp))) == [0, 64, 255]
    assert greys(tiff(ramp)) == greys(tiff(ramp, byteorder=">")) == [0, 64, 255]
    assert greys(tiff(ramp, photometric="miniswhite")) == [255, 191, 0]
    assert greys(tiff(np.stack([ramp] * 3, -1), photometric="rgb")) == [0, 64, 255]
    assert greys(tiff(np.array([[0, 0.25, 1, np.nan]], np.float32))) == [0, 64, 255, 0]
    assert greys(tiff(np.array([[-1000, 0, 3000]], np.int32))) == [0, 64, 255]


def test_a_black_and_white_fax_is_shown_with_square_pixels():
    page = Image.new("1", (200, 100), 1)
    data = encode(page, "TIFF", compression="group4", dpi=(204, 98))
    assert open_document(data).header(0) == jobs.Header(200, 208)
    assert open_document(data).render(0).getpixel((0, 0)) == WHITE


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_colour_profile_is_applied(kind):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for old, new in ((b"rXYZ", b"?XYZ"), (b"bXYZ", b"rXYZ"), (b"?XYZ", b"bXYZ")):
        profile = profile.replace(old, new)  # red and blue change places
    profile = profile.replace("sRGB".encode("utf-16-be"), "Swap".encode("utf-16-be"))
    assert_quarters(encode(quarters(), kind, icc_profile=profile), (BLUE, GREEN, RED, GREY))


def test_an_srgb_or_damaged_profile_changes_nothing():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, b"not a profile", srgb[:200]):
        assert seen(encode(noise(), icc_profile=profile)).tobytes() == noise().tobytes()


@pytest.mark.parametrize(("gamma", "expected"), [(100_000, 136), (45_455, 64)])
def test_a_pngs_gamma_is_applied(gamma, expected):
    chunk = png_chunk(b"gAMA", struct.pack(">I", gamma))
    assert greys(raw_png(1, 1, 8, 0, [b"\x40"], chunk)) == [expected]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "TIFF", "MPO"])
def test_a_file_of_several_frames_gives_its_first(kind):
    assert_quarters(encode(quarters(), kind, save_all=True, append_images=[noise(96, 64)]))


def test_bytes_after_the_end_of_a_file_do_no_harm():
    assert_quarters(encode(quarters(), "JPEG") + b"a motion photo's video \xff\xda")
    assert_quarters(encode(quarters()) + bytes(100))
    assert_quarters(encode(quarters())[:-12])


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_is_cut_short_is_refused(kind):
    data = encode(noise(96, 64), kind)
    for length in (30, len(data) // 2, len(data) * 9 // 10):
        assert "cut short" in refusal(data[:length])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"hello", "not an image"),
        (b"BMW service record of the year", "not an image"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (b"<!DOCTYPE html><html><svg/>", "web page"),
        (b"\0\0\0\x18ftypisom", "video_url"),
        (b"iVBORw0KGgo=", "encoded twice"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode(noise(), "PPM"), "not an image"),
        (encode(noise(), "ICO"), "not an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_refused_by_name(data, cause):
    assert cause in refusal(data)


def test_a_jpeg_that_lacks_only_its_end_mark_is_whole():
    files = [case("no-end-mark.jpg")]
    for options in ({}, {"progressive": True}, {"restart_marker_blocks": 2}):
        files.append(encode(noise(96, 64), "JPEG", **options)[:-2])
    for data in files:
        whole = Image.open(io.BytesIO(data + b"\xff\xd9")).convert("RGB")
        assert seen(data).tobytes() == seen(data + b"\xff").tobytes() == whole.tobytes()
        for missing in (8, 40, 300):
            assert "cut short" in refusal(data[:-missing])
    restart = files[-1].rindex(b"\xff\xd3")
    assert "cut short" in refusal(files[-1][:restart])


def test_a_pngs_unused_metadata_is_never_inflated(monkeypatch):
    plain = encode(quarters())
    packed = zlib.compress(bytes(1 << 21))
    monkeypatch.setattr(zlib, "decompressobj", lambda: pytest.fail("inflated"))
    for chunk in (
        png_chunk(b"zTXt", b"Comment\0\0" + packed),
        png_chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + packed),
        png_chunk(b"pHYs", bytes(9))[:-1] + b"?",  # a wrong checksum
    ):
        assert_quarters(plain[:33] + chunk + plain[33:])
        assert_quarters(plain[:-12] + chunk + plain[-12:])
    assert seen(case("big-metadata.png")).getpixel((40, 80)) == (200, 30, 30)


@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "TIFF", "AVIF"])
def test_an_orientation_in_xmp_alone_is_ignored_as_viewers_do(kind):
    xmp = b'<rdf:Description tiff:Orientation="6"/>'
    options = {"tiffinfo": {700: xmp}} if kind == "TIFF" else {"xmp": xmp}
    assert_quarters(encode(quarters(), kind, **options))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_unequal_resolutions_stretch_only_a_tiff(kind):
    assert_quarters(encode(quarters(), kind, dpi=(204, 98)))


@pytest.mark.parametrize(
    ("bits", "masks"),
    [
        (32, (0xFF000000, 0xFF0, 0xFF0000, 0)),
        (32, (0xFFE00000, 0x1FFC00, 0x3FF, 0)),
        (16, (0xF00, 0xF0, 0xF, 0xF000)),
    ],
)
def test_a_bitmap_may_have_any_bit_fields(bits, masks):
    red, green, blue, alpha = masks
    values = [red | alpha, green | alpha, blue | alpha]
    pixels = struct.pack("<4I" if bits == 32 else "<4H", *values, 0)
    info = struct.pack("<IiiHHI20x4I52x", 108, 3, 1, 1, bits, 3, *masks)
    data = b"BM" + struct.pack("<III", 122 + len(pixels), 0, 122) + info + pixels
    assert row(data) == [(255, 0, 0), (0, 255, 0), (0, 0, 255)]


@pytest.mark.parametrize("container", [False, True])
@pytest.mark.parametrize("size", [(64, 64), (96, 64), (33, 700), (1280, 720)])
def test_a_jpeg_xl_header_is_read_in_each_of_its_forms(size, container):
    data = encode(Image.new("L", size), "JXL", effort=1, use_container=container)
    assert seen(data).size == size


def test_a_jpeg_xl_made_from_a_jpeg_keeps_its_orientation():
    for value, stored in STORED_AS.items():
        jpeg = encode(quarters().transpose(stored), "JPEG", exif=orientation(value))
        assert_quarters(imagecodecs.jpegxl_encode_jpeg(jpeg))


def test_only_a_plain_jpeg_or_png_is_exported_as_it_came():
    def exported(data):
        [picture] = Work().answer(jobs.ExportImage(), data)
        return picture.data

    for kind in ("JPEG", "PNG"):
        assert exported(plain := encode(quarters(), kind)) == plain
    for data in (
        encode(quarters().transpose(STORED_AS[6]), "JPEG", exif=orientation(6)),
        encode(quarters().convert("CMYK"), "JPEG"),
        encode(quarters(), "JPEG")[:-2],
        encode(quarters(), "TIFF"),
    ):
        image = Image.open(io.BytesIO(exported(data)))
        assert (image.format, image.tobytes()) == ("PNG", seen(data).tobytes())


def test_the_quick_check_of_a_jpeg_refuses_what_decoding_does():
    rng, refusals = random.Random(0), 0
    noise = Image.frombytes("RGB", (48, 32), rng.randbytes(48 * 32 * 3))
    for options in ({}, {"progressive": True}, {"restart_marker_blocks": 1}) * 200:
        data = bytearray(encode(noise, "JPEG", **options))
        data[rng.randrange(3, len(data) - 2)] = rng.choice([0, 255, rng.randrange(256)])
        *_, checked = Work().answer(jobs.ExportImage(), bytes(data))
        recipe = jobs.Recipe(sizes=(), resample=0)
        *_, decoded = Work().answer(jobs.DecodeImage(recipe), bytes(data))
        assert isinstance(checked, jobs.Refused) == isinstance(decoded, jobs.Refused)
        refusals += isinstance(decoded, jobs.Refused)
    assert 20 < refusals < 300
