"""What the decoders make of a file, in this process."""

import io

import numpy as np
import tifffile
from PIL import ExifTags, Image

from tests.support.media import BLUE, GREEN, GREY, RED
from vlserve.multimodal import jobs
from vlserve.multimodal.decoders import open_document
from vlserve.multimodal.work import Work

WHITE = (255, 255, 255)
STORED_AS = {  # what a camera stores, for a viewer to undo
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def seen(data):
    document = open_document(data)
    image, header = document.render(0), document.header(0)
    assert (image.mode, image.size) == ("RGB", (header.width, header.height))
    return image


def assert_quarters(data, expected=(RED, GREEN, BLUE, GREY), within=12):
    image = seen(data)
    assert image.size == (96, 64)
    colours = [image.getpixel((x, y)) for y in (16, 48) for x in (24, 72)]
    assert np.abs(np.subtract(colours, expected)).max() <= within, colours


def row(data):
    return [tuple(pixel) for pixel in np.asarray(seen(data))[0].tolist()]


def greys(data):
    return [red for red, green, blue in row(data) if red == green == blue]


def orientation(value):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif.tobytes()


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def refusal(data):
    recipe = jobs.Recipe(sizes=((8, 8),), resample=3)
    *_, reply = Work().answer(jobs.ProbeImage(), data)
    if not isinstance(reply, jobs.Refused):
        *_, reply = Work().answer(jobs.DecodeImage(recipe), data)
    assert isinstance(reply, jobs.Refused)
    return reply.reason
