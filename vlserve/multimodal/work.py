"""What a worker does for each job."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from vlserve.multimodal import jobs, limits
from vlserve.multimodal.decoders import Document, open_document
from vlserve.multimodal.jobs import BadMedia, Header, Job, Recipe, Reply, Source
from vlserve.types import Pixels

# Qwen's processors refuse a thinner image, and llama.cpp scales one to nothing. It gets a margin.
_MAX_RATIO = 200


class Work:
    def __init__(self) -> None:
        self._open: dict[Source, Document] = {}  # one at most

    def answer(self, job: Job, data: bytes) -> Iterator[Reply]:
        try:
            with _explained():
                if isinstance(job, jobs.ImageJob):
                    yield from _image_job(job, self._document(job.source, data))
                else:
                    self._open.clear()
                    yield from _video_job(job, data)
        except BadMedia as error:
            yield jobs.Refused(str(error))

    def _document(self, source: Source, data: bytes) -> Document:
        if source in self._open:
            return self._open[source]
        self._open.clear()
        file = Path(os.fsdecode(source.name)) if source.on_disk else data
        document = open_document(file, source.dpi)
        if source.name:
            self._open[source] = document
        return document


@contextmanager
def _explained(place: str = "") -> Iterator[None]:
    try:
        yield
    except BadMedia as error:
        raise BadMedia(f"{place}{error}") from None
    except MemoryError:
        limit = f"{limits.WORKER_MEMORY >> 20} MiB"
        raise BadMedia(f"{place}decoding needs more than the limit of {limit}") from None
    except Exception as error:  # on a damaged file, decoders raise almost anything
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        detail = ascii(reason.strip()[:200])
        raise BadMedia(f"{place}the file is cut short or damaged ({detail})") from None


def _image_job(job: jobs.ImageJob, document: Document) -> Iterator[Reply]:
    if isinstance(job, jobs.ProbeImage):
        yield _probe(document, job)
        return
    index = job.page - 1
    header = _header(document, index)
    if isinstance(job, jobs.ExportImage):
        data = _export(document, header, job)
        needed = job.echo or data is not document.given
        yield jobs.Picture(data if needed else b"", document.text(index))
        return
    for pixels in prepare(document.render(index), job.recipe):
        yield jobs.Piece(pixels, pixels.digest(job.grid) if job.grid else "")
    yield jobs.Done(document.text(index))


def _video_job(job: jobs.ProbeVideo | jobs.DecodeVideo, data: bytes) -> Iterator[Reply]:
    from vlserve.multimodal.decoders import video  # FFmpeg takes a while to load

    if isinstance(job, jobs.ProbeVideo):
        yield video.probe(data)
        return
    for frame in video.decode(data, job.indices):
        yield from map(jobs.Piece, prepare(frame, job.recipe))
    yield jobs.Done()


def _probe(document: Document, job: jobs.ProbeImage) -> jobs.Pages:
    count, headers = len(document), {}
    for first, last in job.pages:
        if (furthest := last or first) > count:
            raise BadMedia(f"there is no page {furthest}: the file has {count}")
        for number in range(first, (last or count) + 1):
            if number not in headers:
                with _explained(f"page {number}: " if document.paged else ""):
                    headers[number] = _header(document, number - 1)
    plain = job.check_plain and count == 1 and _is_plain(document, headers[1])
    return jobs.Pages(count, headers, plain)


def _is_plain(document: Document, header: Header) -> bool:
    size = header.width, header.height
    plain = document.plain_file() if _with_margin(size) == size else None
    return plain is not None and plain is document.given


def _header(document: Document, index: int) -> Header:
    header = document.header(index)
    if header.width * header.height > limits.IMAGE_PIXELS:
        raise BadMedia(limits.TOO_MANY_PIXELS)
    if not header.width * header.height:
        raise BadMedia("the image has no pixels")
    return header


def _export(document: Document, header: Header, job: jobs.ExportImage) -> bytes:
    scale = min(1, math.sqrt(job.max_pixels / (header.width * header.height)))
    size = max(1, int(scale * header.width)), max(1, int(scale * header.height))
    canvas = _with_margin(size)
    if canvas[0] * canvas[1] > limits.IMAGE_PIXELS:
        raise BadMedia(f"the image is too thin: {header.width} by {header.height} pixels")
    if canvas == size and scale == 1 and (plain := document.plain_file()):
        return plain
    image = document.render(job.page - 1)
    if image.size != size:
        image = image.resize(size, Image.Resampling.BICUBIC)
    if canvas != size:
        image = _centred(image, canvas)
    image.info = {}  # a profile has been applied
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _with_margin(size: jobs.Shape) -> jobs.Shape:
    least = math.ceil(max(size) / _MAX_RATIO)
    return max(size[0], least), max(size[1], least)


def prepare(image: Image.Image, recipe: Recipe) -> Iterator[Pixels]:
    for size in recipe.sizes:
        if image.size != size:
            image = image.resize(size, recipe.resample)
    if recipe.canvas:
        image = _centred(image, recipe.canvas)
    if side := recipe.tile:
        for top in range(0, image.height, side):
            for left in range(0, image.width, side):
                yield _pixels(image.crop((left, top, left + side, top + side)))
        image = image.resize((side, side), recipe.resample)
    yield _pixels(image)


def _centred(image: Image.Image, size: jobs.Shape) -> Image.Image:
    canvas = Image.new("RGB", size, "white")
    canvas.paste(image, ((canvas.width - image.width) // 2, (canvas.height - image.height) // 2))
    return canvas


def _pixels(image: Image.Image) -> Pixels:
    return Pixels(1, image.height, image.width, image.tobytes())
