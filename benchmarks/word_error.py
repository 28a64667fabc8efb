"""What each number format does to whole pages: `python -m benchmarks.word_error [PDF:PAGE]...`.

Each format reads the same pages greedily through a server of its own, and its words are compared
with those of float32. With no PDF, the pages are the three kinds that `vlserve bench` draws.
"""

import argparse
import itertools
from pathlib import Path

from replay.bench.pages import pages, word_error_rate
from replay.images import encode
from tests.support.server import Server
from vlserve.convert.tasks import usual_task
from vlserve.multimodal.decoders import open_document

MODEL = "ibm-granite/granite-docling-258M"
FORMATS = {
    "float32": ("--dtype", "float32"),
    "auto": (),
    "bfloat16": ("--dtype", "bfloat16"),
    "int8": ("--quantization", "int8"),
}
LONGEST_ANSWER = 2048


def read_page(argument):
    """Its picture, and its text layer, which only makes the reading faster."""
    path, _, number = argument.rpartition(":")
    document, index = open_document(Path(path)), int(number) - 1
    return document.render(index), document.text(index)


def transcribe(model, flags, sheets):
    task, fields = usual_task(model), {"temperature": 0, "max_tokens": LONGEST_ANSWER}
    with Server(model, *flags, show_log=False) as server:
        for image, text in sheets:
            body = task.body(encode(image), text) | fields
            reply = server.http.post("/v1/chat/completions", json=body).raise_for_status()
            yield reply.json()["choices"][0]["message"]["content"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sheets", nargs="*", type=read_page, metavar="PDF:PAGE")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--format", action="append", choices=list(FORMATS)[1:], help="default: all")
    options = parser.parse_args()
    sheets = options.sheets or [(p.image(), p.text) for p in itertools.islice(pages(seed=0), 3)]
    reference = list(transcribe(options.model, FORMATS["float32"], sheets))
    for name in options.format or list(FORMATS)[1:]:
        answers = list(transcribe(options.model, FORMATS[name], sheets))
        rates = list(map(word_error_rate, reference, answers))
        each = ", ".join(f"{rate:.1%}" for rate in rates)
        print(f"{name:9} mean {sum(rates) / len(rates):.2%}; by page {each}", flush=True)


if __name__ == "__main__":
    main()
