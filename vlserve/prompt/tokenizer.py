"""The checkpoint's tokenizer, with a way to keep users' text from becoming control tokens.

The back end never matches a control token by its name. Each has an alias that holds a secret, and
only names in trusted text are turned into aliases. Untrusted text goes through `escape` first,
which hides the characters that a name begins or ends with, so that no joining or trimming by a
template can spell one. Text is still tokenised in one piece, so merges are the model's own.
The tokens given to `allow` are matched in any text.
"""

import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from vlserve.checkpoint.files import read_json
from vlserve.checkpoint.special_tokens import read_special_tokens
from vlserve.errors import UsageError
from vlserve.spec import Checkpoint

# Lone surrogates are not text, so they are free to stand for other things.
SLOT = "\ud800"  # where one image span goes
SLOT_ID = -1
_FIRST_STAND_IN = 0xD801
_SURROGATE = re.compile("[\ud800-\udfff]")

_MARKUP = re.compile(r"<.+>|\[.+\]", re.DOTALL)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_TAG = re.compile(r"<[^<>\[\s\0]+>")


def well_formed(text: str) -> str:
    """Replaces half characters, which clients make by cutting UTF-16 strings."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
        folder = Path(checkpoint.folder)
        self.path = folder / "tokenizer.json"
        if not self.path.is_file():
            self._converted = tempfile.TemporaryDirectory(prefix="vlserve-tokenizer-")
            self.path = _convert(folder, Path(self._converted.name))
        special = read_special_tokens(folder)
        self._backend = backend = _load(self.path, folder, special.declared)
        self.named_tokens = special.named
        self._added = backend.get_added_tokens_decoder()
        self.size: int = backend.get_vocab_size()
        self._special = frozenset(i for i, token in self._added.items() if token.special)
        self._byte_level = "ByteLevel" in repr(backend.decoder)
        self._rows, self._stops = checkpoint.text.vocab_size, checkpoint.stop_token_ids
        self._add_aliases()
        self._allowed: dict[str, str] = {}
        self._bytes: dict[int, bytes] = {}  # of the tokens that have been asked for

    def _add_aliases(self) -> None:
        # Tokens such as <tool_call> and <think> steer the model, but are not marked special.
        controls = {
            i: token
            for i, token in self._added.items()
            if token.special or _MARKUP.fullmatch(token.content) or i >= self._rows
        }
        self.control_tokens = {token.content: i for i, token in controls.items()}
        backend, secret = self._backend, secrets.token_hex(12)
        self._aliases = {token.content: f"\0{secret}{i}\0" for i, token in controls.items()}
        self._aliases[SLOT] = f"\0{secret}\0"
        backend.add_special_tokens(
            [tokenizers.AddedToken(t.content, special=True) for t in controls.values()]
        )
        backend.encode_special_tokens = True
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                for t in controls.values()
            ]
            + [tokenizers.AddedToken(self._aliases[SLOT], normalized=False)]
        )
        self._ids = {backend.token_to_id(self._aliases[t.content]): i for i, t in controls.items()}
        self._ids[backend.token_to_id(self._aliases[SLOT])] = SLOT_ID
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._names = re.compile("|".join(map(re.escape, longest_first)))

        names = [token.content for token in controls.values()]
        edges = {c for name in names for c in (name[0], name[-1]) if not c.isalnum()}
        # Hiding a letter everywhere would break templates, so such a name is hidden as a whole.
        words = [name for name in names if name[0].isalnum()]
        self._stand_ins = {
            text: chr(_FIRST_STAND_IN + i) for i, text in enumerate([*words, *sorted(edges)])
        }

    def allow(self, tokens: Iterable[str]) -> None:
        """Lets untrusted text hold these control tokens, if they have a row and end no answer."""
        self._allowed = {
            token: self._aliases[token]
            for token in tokens
            if self.control_tokens[token] < self._rows
            and self.control_tokens[token] not in self._stops
        }
        # A model may have thousands, so tags are found by their shape and then looked up.
        others = sorted((t for t in self._allowed if not _TAG.fullmatch(t)), key=len, reverse=True)
        self._allowed_names = re.compile("|".join([*map(re.escape, others), _TAG.pattern]))

    def escape(self, text: str) -> str:
        """Marks untrusted text, to be placed in what `encode_escaped` gets."""
        text = well_formed(text)
        for original, stand_in in self._stand_ins.items():
            text = text.replace(original, stand_in)
        return text

    def unescape(self, text: str) -> str:
        for original, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, original)
        return text

    def encode_escaped(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Escaped parts stay text, control tokens elsewhere are meant, and SLOT gives SLOT_ID."""
        text = self.unescape(self._names.sub(lambda name: self._aliases[name[0]], text))
        if self._allowed:
            text = self._allowed_names.sub(lambda name: self._allowed.get(name[0], name[0]), text)
        # The batch call releases the GIL and skips the offsets.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return [self._ids.get(i, i) for i in encoding.ids]

    def encode(self, text: str) -> list[int]:
        """Control tokens in `text` are meant. No BOS token is added."""
        return self.encode_escaped(well_formed(text))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """Ids past the vocabulary, which spare rows of logits can give, are empty."""
        skipped = self._special if skip_special_tokens else frozenset()
        kept = [i for i in ids if 0 <= i < self.size and i not in skipped]
        text: str = self._backend.decode(kept, skip_special_tokens=False)
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        if (data := self._bytes.get(token_id)) is None:
            data = self._bytes[token_id] = self._spell(token_id)
        return data

    def _spell(self, token_id: int) -> bytes:
        if token_id in self._added:
            return str(self._added[token_id].content).encode()
        token: str = (0 <= token_id < self.size and self._backend.id_to_token(token_id)) or ""
        if self._byte_level:
            return b"".join(_BYTES.get(c) or c.encode() for c in token)
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace("\u2581", " ").encode()

    def is_special(self, token_id: int) -> bool:
        return token_id in self._special

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id


def _load(path: Path, folder: Path, declared: list[dict[str, Any]]) -> tokenizers.Tokenizer:
    """tokenizer.json, with the changes that transformers makes when it loads one."""
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(f"cannot read {path}: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    config = read_json(folder / "tokenizer_config.json")
    if config.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast"):
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
            add_prefix_space=bool(config.get("add_prefix_space"))
        )
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in declared:
        if token["content"] not in known:
            known.add(token["content"])
            backend.add_tokens([tokenizers.AddedToken(**token)])
    return backend


def _convert(folder: Path, into: Path) -> Path:
    """Builds a tokenizer.json from older files, such as vocab.json and merges.txt."""
    if not any((folder / name).is_file() for name in ("vocab.json", "tokenizer.model")):
        raise UsageError(f"{folder} has no tokenizer.json, vocab.json or tokenizer.model")
    from transformers import AutoTokenizer

    path = into / "tokenizer.json"
    try:
        tokenizer = AutoTokenizer.from_pretrained(str(folder), trust_remote_code=False)
        tokenizer.backend_tokenizer.save(str(path))
    except Exception as error:
        reason = " ".join(str(error).split())
        raise UsageError(f"cannot convert the tokenizer in {folder}: {reason}") from error
    return path


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes a printable byte as itself, and the others from U+0100 upward."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    codes = {byte: byte for byte in printable} | dict(enumerate(others, 256))
    return {chr(code): bytes([byte]) for code, byte in codes.items()}


_BYTES = _byte_alphabet()
