"""The SQLite database: its schema, its transactions, and its last resort on a full disk."""

import errno
import os
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from vlserve.batches.disk import AppendFile, is_at, is_full

T = TypeVar("T")

# Version 2 has the tables of version 1, and may hold batches of Responses and Messages. A store
# stays at 1 until it takes one, so that an older vlserve can use it for as long as possible.
VERSION = 2
SCHEMA = (
    # A deleted file keeps its row, with no record: a client may still page on from its id.
    """CREATE TABLE files (
        seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, purpose TEXT NOT NULL,
        expires_at INTEGER, record TEXT)""",
    """CREATE TABLE batches (
        seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, input_file_id TEXT NOT NULL,
        finished INTEGER NOT NULL DEFAULT 0, record TEXT NOT NULL)""",
    "CREATE INDEX unfinished ON batches (seq) WHERE NOT finished",
    "PRAGMA user_version = 1",
)
RESERVE_BYTES = 256 * 1024
BUSY_SECONDS = 30


class Database:
    """Safe to call from any thread. Every call blocks."""

    def __init__(self, folder: Path) -> None:
        self._reserve = folder / "reserve"
        self._lock = threading.RLock()
        path = self._path = folder / "store.sqlite3"
        if not path.exists():
            # SQLite gives its side files the mode of this one.
            path.touch(0o600)
        self._opened = path.stat()
        self._connection = sqlite3.connect(
            path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            self._with_reserve(self._prepare)
        except BaseException:
            self._connection.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def in_place(self) -> bool:
        """SQLite goes on using a file that has been removed."""
        return is_at(self._path, self._opened)

    def query(self, sql: str, *values: object) -> list[Any]:
        with self._lock:
            return self._connection.execute(sql, values).fetchall()

    def transact(self, work: Callable[[], T], *, urgent: bool = False) -> T:
        """Runs `work` as the only writer among all servers. Durable once it returns.

        Urgent work (ending a batch, deleting a file) may spend the reserve, and so run twice.
        """
        with self._lock:
            return self._with_reserve(lambda: self._commit(work)) if urgent else self._commit(work)

    def raise_version(self, version: int) -> None:
        """Within the transaction that stores what an older vlserve could not read."""
        if self._version() < version:
            self.query(f"PRAGMA user_version = {version}")

    def fill_reserve(self) -> None:
        """Sets space aside. Nothing new is accepted without it."""
        with self._lock, AppendFile(self._reserve) as reserve:
            # Random, so that a file system that compresses has to find the room too.
            reserve.append(os.urandom(max(0, RESERVE_BYTES - reserve.size)))

    def _commit(self, work: Callable[[], T]) -> T:
        self._connection.execute("BEGIN IMMEDIATE")
        try:
            value = work()
            if not self.in_place():
                raise FileNotFoundError(errno.ENOENT, "its store was removed")
            self._connection.commit()
        except BaseException:
            self._connection.rollback()
            raise
        return value

    def _with_reserve(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except sqlite3.Error as error:
            if not is_full(error):
                raise
        self._reserve.unlink(missing_ok=True)
        # After a checkpoint the log is written from its start, in space that it already has.
        self.query("PRAGMA wal_checkpoint(RESTART)")
        return work()

    def _prepare(self) -> None:
        self._version()
        self.query("PRAGMA journal_mode = WAL")
        self.query("PRAGMA synchronous = FULL")
        self.query("PRAGMA wal_autocheckpoint = 32")
        self._commit(self._create)

    def _create(self) -> None:
        if self._version() == 0:
            for statement in SCHEMA:
                self.query(statement)

    def _version(self) -> int:
        version: int = self.query("PRAGMA user_version")[0][0]
        if version > VERSION:
            raise sqlite3.NotSupportedError(
                f"its store has version {version}, from a newer vlserve; this one reads {VERSION}"
            )
        return version
