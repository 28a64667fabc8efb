"""Documents to time `vlserve convert` on, and its memory as they grow.

python -m benchmarks.documents write DIR    DIR/pdfs, with text layers, and DIR/scans, without
python -m benchmarks.documents memory       the default model's tiles, and the tests' fake runner
"""

import io
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import click
import psutil
import pypdfium2
from PIL import ImageDraw

from benchmarks.processes import is_media_worker, process_tree
from replay.bench import pdf
from replay.bench.pages import pages
from replay.images import encode
from tests.support.server import FAKE, environment

ANSWER = "<doctag><text><loc_1><loc_1><loc_9><loc_9>A page.</text></doctag>"


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--pages", "count", default=3, show_default=True, help="In each of the two folders.")
@click.option("--seed", type=int, help="Repeats the pages, which a server may have cached.")
def write(folder, count, seed):
    for kind in ("pdfs", "scans"):
        (folder / kind).mkdir(parents=True)
    for number, page in enumerate(islice(pages(seed), count), 1):
        (folder / f"pdfs/{number}.pdf").write_bytes(pdf.write([page.content]))
        page.scan().save(folder / f"scans/{number}.jpg")


def scanned_pdf(path, count):
    """Each page is a JPEG of its own, which is the most that a PDF reader could keep."""
    document = pypdfium2.PdfDocument.new()
    scans = cycle([page.scan() for page in islice(pages(0), 3)])
    for number in range(count):
        scan = next(scans).copy()
        ImageDraw.Draw(scan).text((40, 40), str(number))
        image = pypdfium2.PdfImage.new(document)
        image.load_jpeg(io.BytesIO(encode(scan, "JPEG")), inline=True)
        image.set_matrix(pypdfium2.PdfMatrix().scale(*pdf.LETTER))
        page = document.new_page(*pdf.LETTER)
        page.insert_obj(image)
        page.gen_content()
    document.save(path)


def peaks(command):
    """The most memory that each kind of process, and all of them, held at one time."""
    most = Counter()
    with psutil.Popen(command, env=environment(FAKE)) as process:
        while process.poll() is None:
            now = Counter()
            with suppress(psutil.Error):
                for each in process_tree(process.pid):
                    child = "workers" if is_media_worker(each) else "engine"
                    now["command" if each.pid == process.pid else child] += each.memory_info().rss
            most |= Counter(all=now.total()) + now
            with suppress(psutil.TimeoutExpired):
                process.wait(0.1)
    if status := process.wait():
        raise subprocess.CalledProcessError(status, command)
    return most


@main.command()
@click.option("--pages", "counts", multiple=True, default=(50, 500), show_default=True)
def memory(counts):
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            scanned_pdf(path := Path(folder, "scan.pdf"), count)
            command = [sys.executable, "-m", "vlserve", "convert", path, "--out", f"{folder}/out"]
            command += ["--prompt", f"Convert this page to docling. [[say:{ANSWER}]]"]
            most = peaks([*command, "--data-dir", folder])
            told = ", ".join(f"{kind} {nbytes / 1e6:.0f} MB" for kind, nbytes in most.items())
            print(
                f"{count} pages, a file of {path.stat().st_size / 1e6:.0f} MB: {told}", flush=True
            )


if __name__ == "__main__":
    main()
