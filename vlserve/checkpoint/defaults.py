"""A config.json as transformers reads it: in one shape, with its classes' defaults filled in.

Importing transformers takes seconds and stays in memory, so a child process does it, once for each
config.
"""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import platformdirs

from vlserve.checkpoint.files import Config
from vlserve.children import import_path
from vlserve.errors import UsageError

SECONDS = 300


def with_defaults(config: Config) -> Config:
    stated = json.dumps(config)
    if "transformers" in sys.modules:
        return _parsed(_complete(stated))
    key = hashlib.sha256(f"{metadata.version('transformers')} {stated}".encode()).hexdigest()
    kept = platformdirs.user_cache_path("vlserve") / "configs" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError):
        return _parsed(kept.read_text())
    complete = _complete_in_child(stated)
    with contextlib.suppress(OSError):  # Without the cache, each start reads it again.
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=kept.parent, delete=False) as draft:
            draft.write(complete)
        Path(draft.name).replace(kept)
    return _parsed(complete)


def _parsed(complete: str) -> Config:
    config: Config = json.loads(complete)
    return config


def _complete(stated: str) -> str:
    """Only transformers' own classes are used, whatever code the config names."""
    from transformers import AutoConfig

    try:
        return json.dumps(AutoConfig.for_model(**json.loads(stated)).to_dict())
    except Exception as error:  # Its classes raise whatever a wrong value leads to.
        raise UsageError(f"transformers refuses config.json: {error}") from error


def _complete_in_child(stated: str) -> str:
    command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.main()"]
    variables = os.environ | {"PYTHONPATH": import_path(), "TRANSFORMERS_VERBOSITY": "critical"}
    try:
        child = subprocess.run(
            command, input=stated, env=variables, capture_output=True, text=True, timeout=SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise UsageError(f"transformers did not read config.json in {SECONDS} s") from error
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2]
        raise UsageError(cause or f"reading config.json ended with status {child.returncode}")
    return child.stdout


def main() -> None:
    # Configs need no torch, and transformers imports it if it can.
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        print(_complete(sys.stdin.read()))
    except UsageError as refusal:
        sys.exit(" ".join(str(refusal).split()))
