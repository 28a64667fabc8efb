"""A PDF's pages look as they do in a viewer."""

import numpy as np
import pytest

from replay.bench import pdf
from tests.support.decoding import WHITE, refusal, seen
from vlserve.multimodal.decoders import open_document

RED = (255, 0, 0)
CORNER = "1 0 0 rg 0 692 100 100 re f\n"  # at the top left
LOCK = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{1:064}> /U <{2:064}> >> /ID [<0> <0>]"


@pytest.mark.parametrize(
    ("entries", "size", "red"),
    [
        ("", (1224, 1584), (10, 10)),
        ("/Rotate 90", (1584, 1224), (1574, 10)),
        ("/Rotate 180", (1224, 1584), (1214, 1574)),
        ("/CropBox [50 492 250 792] /Rotate 270", (600, 400), (10, 390)),
    ],
)
def test_a_page_is_cropped_and_turned(entries, size, red):
    image = seen(pdf.write([CORNER], page=entries))
    assert (image.size, image.getpixel(red), image.getpixel((300, 250))) == (size, RED, WHITE)


def test_annotations_and_what_was_typed_in_a_form_are_drawn():
    stamp = "<< /Subtype /Stamp /Rect [0 692 100 792] /F {} /AP << /N 4 0 R >> >>"
    field = (
        "<< /Type /Annot /Subtype /Widget /FT /Tx /T (name) /V (Ada) /F 4 "
        "/Rect [200 600 400 650] /DA (/Helv 30 Tf 0 g) >>"
    )
    look = pdf.stream("1 0 0 rg 0 0 9 9 re f", "/Subtype /Form /BBox [0 0 9 9]")
    for flags, corner in ((4, RED), (2, WHITE)):  # printed; hidden
        data = pdf.write(
            [""],
            page=f"/Annots [3 0 R {stamp.format(flags)}]",
            catalog="/AcroForm << /Fields [3 0 R] /NeedAppearances true >>",
            objects=[field, look],
        )
        image = seen(data)
        typed = np.asarray(image.crop((400, 284, 800, 384)))
        assert image.getpixel((10, 10)) == corner
        assert typed.min() == 0 and tuple(typed[50, -10]) == WHITE


def test_the_text_layer_is_what_the_page_shows_with_lines_joined():
    lines = [(700, "The   quick esti-"), (688, "mate (net)"), (100, "cropped away")]
    content = "".join(pdf.text(72, y, words) for y, words in lines)
    document = open_document(pdf.write([content], page="/CropBox [0 400 612 792]"))
    assert document.text(0) == "The quick estimate (net)"


def test_a_long_file_is_read_to_its_end():
    document = open_document(pdf.write([CORNER + pdf.text(72, 72, str(n)) for n in range(40)]), 18)
    for n in range(40):
        assert (document.render(n).getpixel((5, 5)), document.text(n)) == (RED, str(n))


def test_a_file_on_disk_gives_the_same_pages(tmp_path):
    data = b"junk from a mail program\n" + pdf.write(["", CORNER])
    (path := tmp_path / "a.pdf").write_bytes(data)
    assert open_document(path).render(1).tobytes() == open_document(data).render(1).tobytes()
    assert open_document(data, 36).render(1).getpixel((45, 45)) == RED


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pdf.write([""], trailer=LOCK), "locked with a password"),
        (pdf.write([CORNER] * 9)[:900], "cut short"),
        (pdf.write([]), "no pages"),
        (pdf.write([""] * 3).replace(b"5 0 R 7", b"9 0 R 7"), "page 2: the PDF is damaged"),
        (pdf.write([""], page="/MediaBox [0 0 14400 14400]"), "page 1: the image has more pixels"),
        (pdf.write([""] * 10_001), "more pages than the limit of 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_shown_is_refused_with_the_cause(data, cause):
    assert cause in refusal(data)
