"""A study's log in a SQLite file. docs/storage.md describes the format."""

import dataclasses
import json
import os
import secrets
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

import torch

from ..core.arguments import brief
from ..core.errors import ArgumentError, BayesmetaError
from ..core.history import label
from ..core.outcomes import plain
from .ledger import Event

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"BMst")
BUSY_SECONDS = 120.0

_TABLES = (
    "CREATE TABLE study (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    """CREATE TABLE events (
        number INTEGER PRIMARY KEY, kind TEXT NOT NULL, step INTEGER NOT NULL, computation TEXT NOT NULL,
        outcome TEXT NOT NULL, cost REAL NOT NULL, place INTEGER, refit INTEGER NOT NULL, value REAL,
        worker TEXT NOT NULL, note TEXT NOT NULL, time TEXT NOT NULL)""",
)
_INSERT = f"INSERT INTO events VALUES (?{', ?' * len(dataclasses.fields(Event))})"
# Closing any handle on a file drops the whole process's locks on it, so threads take turns.
_TURN = threading.Lock()


class StorageError(BayesmetaError):
    """A file is not this study, or can't be read or written."""


class Storage:
    """An append-only log that processes can share. No connection stays open between calls."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fsdecode(path):
            raise ArgumentError(f"path must be the path of a file, not {brief(path)}.")
        self.path = Path(path).expanduser().absolute()
        self._identity: str | None = None

    def refusal(self, why: str) -> StorageError:
        return StorageError(f"{self.path} {why} The file was left untouched.")

    @contextmanager
    def _connected(self, mode: str = "rw") -> Iterator[sqlite3.Connection]:
        uri = f"{_uri(self.path)}?mode={mode}"
        try:
            with (
                _TURN,
                closing(sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, uri=True)) as database,
            ):
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute("PRAGMA fullfsync = ON")  # on macOS, fsync leaves data in the drive's cache
                yield database
        except sqlite3.OperationalError as error:
            raise StorageError(f"Can't use the study {self.path}: {error}. Nothing was recorded.") from error
        except sqlite3.DatabaseError as error:
            raise self.refusal(f"is damaged: {error}.") from error

    def _is_new(self) -> bool:
        """Whether the file is missing or empty. SQLite doesn't get a foreign one, which it might write to."""
        try:
            with _TURN, self.path.open("rb") as file:
                start = file.read(100)
        except FileNotFoundError:
            return True
        except OSError as error:
            raise StorageError(f"Can't use {self.path} as a study: {error.strerror}.") from error
        if not start:
            return True
        if not start.startswith(b"SQLite format 3\0") or int.from_bytes(start[68:72]) != APPLICATION_ID:
            raise self.refusal("is not a bayesmeta study. Choose another path.")
        if (version := int.from_bytes(start[60:64])) > FORMAT:
            raise self.refusal(
                f"has format version {version}, from a newer bayesmeta; this one reads up to {FORMAT}. "
                "Upgrade bayesmeta to open it."
            )
        return False

    def header(self) -> dict[str, Any] | None:
        """What the study was created with, or None if there is no study yet."""
        if self._is_new():
            return None
        with self._connected() as database:
            if not _has_tables(database):  # its creation was cut short, and has now been rolled back
                return None
            if (health := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(health)
            rows = dict(database.execute("SELECT name, value FROM study"))
        try:
            header = {name: json.loads(rows[name]) for name in ("identity", "objective", "problem", "seed")}
        except (KeyError, TypeError, ValueError) as error:
            raise self.refusal(f"is damaged: its description can't be read ({error!r}).") from None
        self._identity = rows["identity"]
        return header

    def create(self, header: dict[str, Any], events: Sequence[Event]) -> None:
        """Start the study, unless another process just has."""
        rows = [_row(number, event) for number, event in enumerate(events)]
        entries = {"identity": secrets.token_hex(8), **header}
        with self._connected("rwc") as database:
            database.execute("BEGIN IMMEDIATE")
            if _has_tables(database):
                return
            database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            database.execute(f"PRAGMA user_version = {FORMAT}")
            for statement in _TABLES:
                database.execute(statement)
            database.executemany(
                "INSERT INTO study VALUES (?, ?)", [(name, json.dumps(v)) for name, v in entries.items()]
            )
            database.executemany(_INSERT, rows)
            database.execute("COMMIT")

    def _length(self, database: sqlite3.Connection, known: int) -> int:
        """How many events there are, in a file that must still hold the `known` ones."""
        identity, length = database.execute(
            "SELECT value, (SELECT coalesce(max(number) + 1, 0) FROM events) FROM study WHERE name = 'identity'"
        ).fetchone() or (None, 0)
        if identity != self._identity or length < known:
            raise self.refusal("has been replaced since this Study opened it. Open it again.")
        return length

    def since(self, known: int) -> list[Event]:
        """The events after the first `known`."""
        with self._connected() as database:
            self._length(database, known)
            rows = database.execute("SELECT * FROM events WHERE number >= ? ORDER BY number", (known,))
            found = rows.fetchall()
        if found and found[-1][0] != known + len(found) - 1:
            raise self.refusal("is damaged: some of its events are missing.")
        try:
            return [_event(*row[1:]) for row in found]
        except (TypeError, ValueError) as error:
            raise self.refusal(f"is damaged: an event can't be read ({error}).") from None

    def append(self, known: int, event: Event) -> bool:
        """Make `event` durable, unless others have been added after the first `known`."""
        row = _row(known, event)
        with self._connected() as database:
            database.execute("BEGIN IMMEDIATE")
            if self._length(database, known) > known:
                return False
            database.execute(_INSERT, row)
            database.execute("COMMIT")
        return True


def _uri(path: PurePath) -> str:
    """An absolute path for SQLite, which refuses the authority that `as_uri` makes of a UNC path's server."""
    return "file:///" + quote(os.fsencode(path.as_posix().removeprefix("/")), safe="/:")


def _has_tables(database: sqlite3.Connection) -> bool:
    return database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0] > 0


def encoded(value: Any) -> str:
    """A label, outcome or decision as JSON. A dict becomes pairs, since its keys need not be strings."""

    def array(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            raise ArgumentError(f"A stored study needs strings, integers or tuples as labels, not {brief(item)}.")
        return item.tolist()

    return json.dumps({"parts": list(value.items())} if isinstance(value, dict) else value, default=array)


def _decoded(text: str) -> Any:
    value = json.loads(text)
    return {label(name): part for name, part in value["parts"]} if isinstance(value, dict) else value


def _row(number: int, event: Event) -> tuple[Any, ...]:
    fields = vars(event) | {"computation": encoded(event.computation), "outcome": encoded(event.outcome)}
    fields["note"] = event.note.encode(errors="replace").decode()
    return (number, *fields.values())


def _event(kind: Any, step: int, computation: str, outcome: str, *rest: Any) -> Event:
    shown = _decoded(outcome)
    shown = shown if isinstance(shown, dict) and kind == "stop" else (label if kind == "stop" else plain)(shown)
    event = Event(kind, step, label(_decoded(computation)), shown, *rest)
    return dataclasses.replace(event, refit=bool(event.refit))
