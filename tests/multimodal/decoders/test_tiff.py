"""Any TIFF that libtiff shows is shown, with all its pages."""

import io
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.support.decoding import STORED_AS, WHITE, assert_quarters, refusal, seen, tiff
from tests.support.media import BLUE, GREEN, GREY, case, encode, noise, quarters
from vlserve.multimodal.decoders import open_document

RGB = np.asarray(quarters())
ALPHA = np.full((64, 96, 1), 255, np.uint8)
ALPHA[:32, :48] = 0


def deep(samples):
    return samples.astype(np.uint16) * 257


@pytest.mark.parametrize("samples", [RGB, deep(RGB), RGB / np.float32(255)], ids=["8", "16", "f"])
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"tile": (32, 32), "compression": "zlib"},
        {"bigtiff": True, "byteorder": ">", "compression": "lzw", "rowsperstrip": 7},
    ],
    ids=["plain", "tiles", "big"],
)
def test_every_depth_and_layout_gives_the_same_picture(samples, layout):
    planes = np.moveaxis(samples, -1, 0)
    assert_quarters(tiff(samples, photometric="rgb", **layout), within=0)
    assert_quarters(tiff(planes, photometric="rgb", planarconfig="separate", **layout), within=0)


@pytest.mark.parametrize("compression", ["webp", "zstd", "jpeg", "jpeg2000", "jpegxl", "packbits"])
def test_every_compression_is_read(compression):
    assert_quarters(tiff(RGB, photometric="rgb", compression=compression))


@pytest.mark.parametrize("orientation", STORED_AS)
def test_a_jpeg_page_comes_out_upright_in_any_layout(orientation):
    stored = quarters().transpose(STORED_AS[orientation])
    jpeg = {"compression": "jpeg", "extratags": [(274, "H", 1, orientation)]}
    assert_quarters(tiff(np.asarray(stored), photometric="rgb", **jpeg))
    planes = np.moveaxis(np.asarray(stored.convert("YCbCr")), -1, 0)
    layout = {"photometric": "ycbcr", "planarconfig": "separate", "subsampling": (1, 1)}
    assert_quarters(tiff(planes, **layout, **jpeg))
    for mode in ("RGB", "RGBA", "YCbCr"):
        options = {"compression": "jpeg", "tiffinfo": {274: orientation}}
        assert_quarters(encode(stored.convert(mode), "TIFF", **options))


def test_a_strip_may_hold_more_than_its_rows_but_not_be_damaged():
    def saved(strip):
        options = {"photometric": "rgb", "compression": "zlib", "rowsperstrip": 64}
        return tiff(iter([strip]), shape=RGB.shape, dtype=RGB.dtype, **options)

    strip = zlib.compress(RGB.tobytes() + bytes(999))
    assert_quarters(saved(strip), within=0)
    assert "damaged" in refusal(saved(strip[:40] + bytes(99)))


@pytest.mark.parametrize("widen", [np.asarray, deep])
def test_alpha_goes_with_any_colour_model(widen):
    def with_alpha(mode, photometric):
        samples = np.dstack([np.asarray(quarters().convert(mode)), ALPHA])
        options = {"planarconfig": "contig", "extrasamples": ["unassalpha"]}
        return tiff(widen(samples), photometric=photometric, **options)

    assert_quarters(with_alpha("CMYK", "separated"), (WHITE, GREEN, BLUE, GREY))
    assert_quarters(with_alpha("L", "minisblack"), (WHITE, (130,) * 3, (52,) * 3, GREY))


def test_deep_lab_and_deep_grey_with_alpha_are_shown():
    lab = np.frombuffer(quarters().convert("LAB").tobytes(), np.uint8).reshape(RGB.shape)
    assert_quarters(tiff(lab.astype(np.uint16) << 8, photometric="cielab"))
    assert_quarters(tiff(lab ^ np.uint8([0, 128, 128]), photometric="icclab"))
    image = seen(case("tiff-variant.tif"))
    assert (image.getpixel((0, 0)), image.getpixel((40, 80))) == (WHITE, (81, 81, 81))


def test_a_fax_comes_out_upright_in_every_orientation():
    page = noise(96, 64).convert("1")
    for value, stored in STORED_AS.items():
        data = encode(page.transpose(stored), "TIFF", compression="group4", tiffinfo={274: value})
        assert seen(data).tobytes() == page.convert("RGB").tobytes()


def test_a_thumbnail_a_pyramid_level_or_a_mask_is_not_a_page():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(RGB[::8, ::8], subfiletype=1)
        writer.write(RGB, subifds=1)
        writer.write(RGB[::2, ::2], subfiletype=1)
        writer.write(ALPHA[..., 0] > 0, subfiletype=4, photometric="mask")
        writer.write(RGB[:32], subfiletype=2)
    document = open_document(file.getvalue())
    assert [document.render(i).size for i in range(len(document))] == [(96, 64), (96, 32)]


def test_pages_that_were_cut_off_do_not_vanish():
    data = case("pages.tif")
    last = tifffile.TiffFile(io.BytesIO(data)).pages[2].offset
    assert "cut short or damaged after page 2" in refusal(data[:last])
    pages = Image.open(io.BytesIO(data))
    for index in range(3):
        pages.seek(index)
        assert open_document(data).render(index).tobytes() == pages.convert("RGB").tobytes()
