"""One HTML page that needs no other file, runs no script and loads nothing."""

from pathlib import Path
from typing import Any

import jinja2

from replay.compare import Comparison, describe, percentiles, seconds
from replay.images import data_url
from replay.output import writing
from replay.report import cards, charts, clock, content
from replay.report.terminal import MEASURES
from replay.traffic import Source
from vlserve.journal import files
from vlserve.logs import counted
from vlserve.multimodal import decoders

MAX_THUMBNAILS = 100  # in one turn: as many as a server takes in a request, by default
MAX_FAULTS = 10
LAST_STEPS = 6
THUMBNAIL_SIDE = 128


def write_source_page(path: Path, source: Source) -> None:
    outcomes = [source.outcomes.get(key) for key in source.requests]
    latencies = {
        title: [("", [s for o in outcomes if (s := seconds(o, measure)) is not None])]
        for measure, title in MEASURES.items()
    }
    title = f"Crash bundle: {source.fault.kind}" if source.fault else "Capture"
    _write(path, title, [source], cards.of_source(source), latencies)


def write_comparison_page(
    path: Path, comparison: Comparison, sources: list[Source], names: tuple[str, str]
) -> None:
    latencies = {
        title: list(zip(names, comparison.latencies(measure), strict=True))
        for measure, title in MEASURES.items()
    }
    compared = cards.of_comparison(comparison, sources, names)
    _write(path, f"Comparison: {names[0]} and {names[1]}", sources, compared, latencies)


def _write(
    path: Path,
    title: str,
    sources: list[Source],
    requests: list[cards.Card],
    latencies: dict[str, list[tuple[str, list[float]]]],
) -> None:
    decoders.configure()
    shown = cards.select(requests)
    thumbnails: dict[str, tuple[str, str] | None] = {}

    def thumbnail(source: Source, digest: str) -> tuple[str, str] | None:
        if digest not in thumbnails:
            thumbnails[digest] = _thumbnail(source.file(digest))
        return thumbnails[digest]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": content.duration, "shorten": content.shorten}
    environment.filters["counted"] = counted
    environment.filters |= {"describe": describe, "percentiles": percentiles, "date": clock.date}
    page = environment.get_template("page.html").render(
        title=title,
        sources=sources,
        counts=cards.count(requests),
        legend=cards.count(shown),
        cards=shown,
        timelines=[t for i, s in enumerate(sources) if (t := charts.timeline(s, i, shown))],
        plots=[(p, runs) for t, runs in latencies.items() if (p := charts.distribution(t, runs))],
        turns=lambda card: content.abridged(content.turns(card.request, card.source)),
        thumbnail=thumbnail,
        facts=_facts,
        limits={"faults": MAX_FAULTS, "thumbnails": MAX_THUMBNAILS, "steps": LAST_STEPS},
    )
    with writing(path), files.create(path) as file:
        file.write(page.encode(errors="replace"))


def _thumbnail(data: bytes) -> tuple[str, str] | None:
    """A data URL and the image's size. The stored bytes themselves never reach the page."""
    try:
        document = decoders.open_document(data)
        image, pages = document.render(0), len(document)
    except Exception:  # Refused requests are recorded too, and decoders raise many things.
        return None
    size = f"{image.width} x {image.height}" + (f", 1 of {pages} pages" if pages > 1 else "")
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return data_url(image, "JPEG", quality=75), size


def _facts(source: Source) -> dict[str, Any]:
    if not source.manifests:
        return {}
    manifest = source.manifests[-1]
    models = ", ".join(dict.fromkeys(m.model for m in source.manifests if m.model))
    facts = {"model": models, "revision": manifest.revision}
    for name in ("engine", "hardware", "versions"):
        facts[name] = ", ".join(f"{k} {v}" for k, v in getattr(manifest, name).items())
    return {name: value for name, value in facts.items() if value}
