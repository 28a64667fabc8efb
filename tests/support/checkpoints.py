"""Small random-weight checkpoints of every family, laid out as the real ones are published."""

import getpass
import hashlib
import importlib
import shutil
import tempfile
from pathlib import Path

from tests.support.families.base import HIDDEN, VOCAB_SIZE
from vlserve.checkpoint import registry

__all__ = ["FAMILIES", "HIDDEN", "TINY", "VISION_FAMILIES", "VOCAB_SIZE", "tiny"]

FAMILIES = tuple(registry.FAMILIES)
TINY = {name: importlib.import_module(f"tests.support.families.{name}").TINY for name in FAMILIES}
VISION_FAMILIES = tuple(name for name in FAMILIES if TINY[name].takes)
_SOURCES = sorted(Path(__file__).with_name("families").glob("*.py"))
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def tiny(family: str) -> Path:
    """The checkpoint's folder. It is shared between tests and runs: copy it to change it."""
    root = Path(tempfile.gettempdir()) / f"vlserve-tiny-{getpass.getuser()}" / _VERSION
    folder = root / family
    if not folder.exists():
        root.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=root))
        TINY[family].write(draft)
        try:
            draft.rename(folder)
        except OSError:  # another process was first, with the same bytes
            shutil.rmtree(draft)
    return folder
