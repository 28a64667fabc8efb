"""Downloads from the Hugging Face hub: named files only, so never code, pickles or exports."""

import contextlib
import glob
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlserve.checkpoint.files import WEIGHT_INDEX, weight_names
from vlserve.errors import Unsupported, UsageError

log = logging.getLogger(__name__)

SMALL_FILES = [
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    WEIGHT_INDEX,
]


def fetch_config(model: str, revision: str | None) -> Path:
    """The snapshot's folder, which is named for its commit. Offline, the cached one."""
    from huggingface_hub import hf_hub_download

    with _explained(revision):
        config = hf_hub_download(model, "config.json", revision=revision, cache_dir=_cache())
    return Path(config).parent


def fetch_small_files(model: str, folder: Path) -> None:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

    with _explained(folder.name):
        try:
            snapshot_download(
                model,
                revision=folder.name,
                cache_dir=_cache(),
                allow_patterns=SMALL_FILES,
                tqdm_class=Silent,
            )
        except LocalEntryNotFoundError:
            # Another program may have filled the cache, with only the files that matter.
            log.warning("The hub cannot be reached: using the cached files of %s", model)


def fetch_weights(model: str, folder: Path) -> None:
    from huggingface_hub import snapshot_download

    missing = [name for name in weight_names(folder) if not (folder / name).exists()]
    if missing:
        log.info("Downloading the weights of %s", model)
        with _explained(folder.name):
            patterns = [glob.escape(name) for name in missing]
            snapshot_download(
                model, revision=folder.name, cache_dir=_cache(), allow_patterns=patterns
            )


def _cache() -> str | None:
    """The library reads this when it is imported, and `LLM(download_dir=...)` may set it later."""
    return os.path.expanduser(os.environ.get("HF_HUB_CACHE", "")) or None


@contextlib.contextmanager
def _explained(revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise UsageError("it is neither a folder nor a hub id like owner/name") from error
    except errors.GatedRepoError as error:
        raise UsageError("it is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"it has no revision {revision}") from error
    except errors.RepositoryNotFoundError as error:
        raise UsageError(
            "no folder or hub model has that name (a private model needs HF_TOKEN)"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        response = getattr(error.__cause__, "response", None)
        hub = "cannot be reached" if response is None else f"answered {response.status_code}"
        absent = f"its revision {revision} is" if revision else "it is not a folder, it is"
        raise UsageError(f"{absent} not cached, and the hub {hub}") from error
    except errors.EntryNotFoundError as error:
        where = f"at revision {revision}" if revision else "under that name"
        raise Unsupported(f"the hub has no config.json {where}; GGUF is not read") from error
    except Exception as error:  # the HTTP client's errors differ between the library's versions
        raise UsageError(f"the download failed: {error}") from error
