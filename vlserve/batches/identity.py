"""Which model answers a batch, so that no other one finishes it."""

import hashlib
from pathlib import Path

from msgspec import Struct

from vlserve.config import Settings
from vlserve.served import RemoteModel, Served

SAMPLES = 64
SAMPLE_BYTES = 1024


class Identity(Struct, frozen=True):
    name: str
    fingerprint: str


def identify(settings: Settings, checkpoint: Served) -> Identity:
    """Goes by the weights: a folder may move, and training may overwrite it in place.

    Fingerprints are stored, so a change here strands every unfinished batch.
    """
    if isinstance(checkpoint, RemoteModel):
        return Identity(checkpoint.name, hashlib.sha256(checkpoint.name.encode()).hexdigest()[:32])
    digest = hashlib.sha256()
    files = Path(checkpoint.folder).glob("*.safetensors") if settings.reads_weights else ()
    for path in sorted(files):
        size = path.stat().st_size
        with path.open("rb", buffering=0) as weights:
            for index in range(SAMPLES):
                weights.seek(size * index // SAMPLES)
                digest.update(weights.read(SAMPLE_BYTES))
    return Identity(next(iter(settings.served_names), checkpoint.name), digest.hexdigest()[:32])
