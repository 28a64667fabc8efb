"""The output file of `run-batch`, which is all the state that it keeps."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from vlserve.batches import results
from vlserve.batches.disk import AppendFile, sync_folder
from vlserve.batches.reader import Line, read_lines
from vlserve.batches.results import Entry, Result
from vlserve.errors import UsageError


class Output:
    """Grows as lines finish, and is put in the input's order at the end.

    A result's id is a digest of the model and the request, so the file itself says which of the
    input's lines it answers.
    """

    def __init__(self, path: Path, source: Path, scope: str, max_line_bytes: int) -> None:
        if path.exists() and not path.is_file():
            raise UsageError(f"The output {path} is not a regular file.")
        if path.exists() and path.samefile(source):
            raise UsageError(f"The output {path} is the input. Name another output.")
        self._source = source
        self.scope = scope
        self._max_line_bytes = max_line_bytes
        self._ids = [results.result_id(scope, line) for line in self._lines()]
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = AppendFile(path.resolve(), 0o666)
        try:
            if not self._file.lock():
                raise UsageError(f"Another run is writing {path}.")
            self._kept = self._recover()
        except BaseException:
            self.close()
            raise
        self.done = len(self._kept)
        self.failed = sum(entry.failed for entry in self._kept.values())

    def close(self) -> None:
        self._file.close()

    def unanswered(self) -> Iterator[Line]:
        for line in self._lines():
            if results.result_id(self.scope, line) not in self._kept:
                yield line

    def save(self, group: list[Result]) -> None:
        self._file.append(b"".join(result.text for result in group))
        self._file.sync()
        self.done += len(group)
        self.failed += sum(result.failed for result in group)

    def put_in_order(self) -> None:
        path = self._file.path
        entries = list(results.scan(path))
        if [entry.id for entry in entries] == self._ids:
            return
        by_id = {entry.id: entry for entry in entries}
        if not by_id.keys() >= set(self._ids):
            raise UsageError(f"{self._source} changed during the run. Run the command again.")
        ordered = path.with_name(f".{path.name}.ordering")
        try:
            with path.open("rb", buffering=0) as source, ordered.open("wb") as target:
                shutil.copymode(path, ordered)
                for entry in map(by_id.__getitem__, self._ids):
                    target.write(os.pread(source.fileno(), entry.length, entry.offset))
                target.flush()
                os.fsync(target.fileno())
            ordered.replace(path)
        finally:
            ordered.unlink(missing_ok=True)
        sync_folder(path.parent)

    def _lines(self) -> Iterator[Line]:
        return read_lines(self._source, self._max_line_bytes)

    def _recover(self) -> dict[str, Entry]:
        """The results to keep. Nothing is changed if going on would lose an answer."""
        path = self._file.path
        wanted = set(self._ids)
        kept: dict[str, Entry] = {}
        for number, entry in enumerate(results.scan(path), 1):
            if entry.id in wanted:
                kept[entry.id] = entry
            elif not entry.id and self._is_torn(entry):
                self._file.cut(entry.offset)
            elif not entry.id.startswith("batch_req_"):
                raise UsageError(
                    f"Line {number} of {path} is not a result of this command. If you edited the "
                    "file, save it as UTF-8 with one result a line. If not, name another output."
                )
            elif not entry.id.startswith(results.id_prefix(self.scope)):
                raise _in_the_way(path, "results of another model or server")
            elif not entry.failed:  # a failed line that has since been mended is run again
                raise _in_the_way(path, f"answers to requests that are not in {self._source}")
        if (size := self._file.size) and self._read(size - 1, 1) != b"\n":
            self._file.append(b"\n")
        sync_folder(path.parent)
        return kept

    def _is_torn(self, entry: Entry) -> bool:
        """The start of a result, where the process died or the disk filled."""
        text = self._read(entry.offset, entry.length)
        start = text.rstrip(b"\0")[: len(results.START)]
        alone = results.START not in text[1:]  # whole results may have lost their line ends
        return alone and not text.endswith(b"\n") and results.START.startswith(start)

    def _read(self, offset: int, length: int) -> bytes:
        with self._file.path.open("rb") as file:
            file.seek(offset)
            return file.read(length)


def _in_the_way(path: Path, what: str) -> UsageError:
    return UsageError(f"{path} holds {what}. Name another output, or delete it to start again.")
