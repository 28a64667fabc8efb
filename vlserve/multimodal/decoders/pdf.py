"""The pages of a PDF, through PDFium, which is Chrome's viewer. It runs no scripts."""

import math
import re
from typing import BinaryIO

import pypdfium2
from PIL import Image
from pypdfium2 import raw

from vlserve.multimodal import limits
from vlserve.multimodal.decoders import Document
from vlserve.multimodal.jobs import BadMedia, Header

_POINTS_PER_INCH = 72
_PAGES_KEPT = 16  # PDFium keeps all that it has read of a file until it closes it
_LOCKED = (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
_LINE_END_HYPHEN = re.compile(r"[\x02\ufffe]\s*")  # as PDFium marks one


class Pdf(Document):
    paged = True

    def __init__(self, file: BinaryIO, data: bytes, dpi: float) -> None:
        self._scale = dpi / _POINTS_PER_INCH
        self._source, self._rendered = file, 0
        try:
            self._file = _open(file)
        except pypdfium2.PdfiumError as error:
            if error.err_code in _LOCKED:
                raise BadMedia("the PDF is locked with a password") from None
            raise BadMedia("the PDF is cut short, damaged or has no pages") from None
        # PDFium mends what it can, and shows a page whose content is lost as a blank one.
        mended = not raw.FPDF_DocumentHasValidCrossReferenceTable(self._file)
        if mended and data.rfind(b"%%EOF") < data.rfind(b" obj"):
            raise BadMedia("the PDF is cut short")
        if len(self) > limits.DOCUMENT_PAGES:
            raise BadMedia(limits.TOO_MANY_PAGES)

    def __len__(self) -> int:
        return len(self._file)

    def header(self, index: int) -> Header:
        try:
            width, height = self._file.get_page_size(index)
        except pypdfium2.PdfiumError:
            raise BadMedia("the PDF is damaged") from None
        return Header(math.ceil(width * self._scale), math.ceil(height * self._scale))

    def render(self, index: int) -> Image.Image:
        self._rendered += 1
        if self._rendered % _PAGES_KEPT == 0:
            self._file.close()
            self._file = _open(self._source)
        bitmap = self._file[index].render(self._scale, rev_byteorder=True)
        image: Image.Image = bitmap.to_pil()
        return image

    def text(self, index: int) -> str:
        text = self._file[index].get_textpage().get_text_bounded()
        return " ".join(_LINE_END_HYPHEN.sub("", text[: limits.PAGE_CHARACTERS]).split())


def _open(file: BinaryIO) -> pypdfium2.PdfDocument:
    document = pypdfium2.PdfDocument(file)
    document.init_forms()
    if document.formenv:  # the tint that invites typing is no part of the page
        raw.FPDF_SetFormFieldHighlightAlpha(document.formenv, 0)
    return document
