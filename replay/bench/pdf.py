"""Writes plain PDFs, in the fonts that every viewer has."""

from collections.abc import Sequence

LETTER = (612, 792)  # in points
_FONTS = {"Roman": "Times-Roman", "Bold": "Helvetica-Bold", "Sans": "Helvetica"}


def text(x: float, y: float, words: str, font: str = "Roman", size: float = 11) -> str:
    """A line whose baseline starts at (x, y), from the page's lower left corner."""
    escaped = words.replace("\\", "\\\\").replace("(", "\\(").replace(")", "\\)")
    return f"BT /{font} {size} Tf {x:.1f} {y:.1f} Td ({escaped}) Tj ET\n"


def stream(content: str, entries: str = "") -> str:
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"


def write(
    contents: Sequence[str],
    *,
    page: str = "",
    catalog: str = "",
    trailer: str = "",
    objects: Sequence[str] = (),
) -> bytes:
    """One page for each content stream. The strings add entries; `objects` count from 3."""
    first = 3 + len(objects)
    fonts = "".join(
        f"/{name} << /Type /Font /Subtype /Type1 /BaseFont /{base} /Encoding /WinAnsiEncoding >> "
        for name, base in _FONTS.items()
    )
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(contents)))
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} "
        f"/MediaBox [0 0 {LETTER[0]} {LETTER[1]}] /Resources << /Font << {fonts}>> >> >>",
        *objects,
    ]
    for content in contents:
        bodies.append(f"<< /Type /Page /Parent 2 0 R /Contents {len(bodies) + 2} 0 R {page} >>")
        bodies.append(stream(content))
    file, table = bytearray(b"%PDF-1.7\n"), "0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n".encode("cp1252")
    size = len(bodies) + 1
    end = f"xref\n0 {size}\n{table}trailer\n<< /Size {size} /Root 1 0 R {trailer} >>\n"
    return bytes(file) + f"{end}startxref\n{len(file)}\n%%EOF\n".encode()
