"""Recorded requests and their outcomes, whatever they were read from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replay import stored
from vlserve.errors import UsageError
from vlserve.journal import bodies, bundle
from vlserve.journal.files import MEDIA
from vlserve.journal.records import Incident, Manifest, Outcome, Request


@dataclass
class Source:
    name: str
    folder: Path
    manifests: list[Manifest] = field(default_factory=list)
    requests: dict[str, Request] = field(default_factory=dict)  # by key, in order of arrival
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)
    steps: tuple[bundle.Step, ...] = ()  # this and the next two: of a bundle
    stack: str = ""
    owners: dict[int, str] = field(default_factory=dict)  # each sequence's request, by key
    notes: list[str] = field(default_factory=list)

    @property
    def fault(self) -> bundle.Failure | None:
        kinds = bundle.BundleManifest | bundle.TrafficManifest
        return next((m.fault for m in self.manifests if isinstance(m, kinds)), None)

    @property
    def suspects(self) -> set[str]:
        seqs = self.fault.seqs if self.fault else ()
        named = {key for incident in self.incidents for key in incident.suspects}
        named.update(*(m.suspects for m in self.manifests if isinstance(m, bundle.TrafficManifest)))
        return named | {self.owners[seq] for seq in seqs if seq in self.owners}

    def complete_requests(self) -> list[Request]:
        """Those that can be sent again. Raises `UsageError` if there are none."""
        if requests := [request for request in self.requests.values() if not request.incomplete]:
            return requests
        reason = next((request.incomplete for request in self.requests.values()), None)
        detail = f" that is complete (the first: {reason})" if reason else ""
        raise UsageError(f"{self.name} holds no request{detail}")

    def file(self, digest: str) -> bytes:
        return stored.read_media(self.folder, f"{MEDIA}/{digest}")

    def add(self, where: str, record: Request | Outcome | Incident) -> None:
        if isinstance(record, Incident):
            self.incidents.append(record)
            return
        if isinstance(record, Outcome):
            # Its request may have been in a segment that the cap has since deleted.
            self.outcomes[record.key] = record
            return
        if self.requests.setdefault(record.key, record) != record:
            raise UsageError(f"{where}: another request has the key {record.key!r}")
        if (record.body is None) == (record.raw is None):
            raise UsageError(f"{where}: a request has either `body` or `raw`")
        for media in record.media:
            if not _leads_to_text(record.body, media.at):
                raise UsageError(f"{where}: the body has no file at {list(media.at)}")
        for digest in digests(record):
            try:
                stored.inside(self.folder, f"{MEDIA}/{digest}")
            except UsageError as error:
                raise UsageError(f"{where}: {error}") from None


def digests(request: Request) -> list[str]:
    return [request.raw] if request.raw else [media.digest for media in request.media]


def _leads_to_text(body: Any, at: bodies.Place) -> bool:
    try:
        holder = bodies.holder(body, at)
        return isinstance(holder, dict | list) and isinstance(holder[at[-1]], str)  # type: ignore[index]
    except (LookupError, TypeError):
        return False
