"""The recording of one trial: an SQLite file with one table for each row type in `events`, and `meta`."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from samebits.errors import SamebitsError
from samebits.recording.events import AT_END, FAULT, STEP, TABLES, Fact, Names, Op, ProbeFault, Process, Result, Use

APPLICATION_ID = int.from_bytes(b"SBIT", "big")
FORMAT_VERSION = 1
#: The name of the tape that stands beside the recording, if the plan asks for one.
TAPE = "tape"

_JSON_COLUMNS = {
    "results": ("storages",),
    "names": ("names",),
    "ops": ("inputs", "outputs", "kept"),
    "uses": ("leak",),
    "facts": ("value",),
}
_JSON_POSITIONS = {table: [TABLES[table]._fields.index(c) for c in _JSON_COLUMNS.get(table, ())] for table in TABLES}
_KEYS = {
    "processes": "process",
    "results": "lane, step, kind, label, nth",
    "names": "id",
    "ops": "lane, step, op, label, nth",
    "uses": "process, knob",
}


@dataclass(frozen=True)
class Ending:
    """How a trial ended."""

    #: finished, failed, timeout, limit (stopped by --steps) or cut (stopped because the answer was known)
    how: str = "cut"
    status: int | None = None
    seconds: float = 0.0
    #: The end of the program's output, and the digest of all its standard output.
    output: str = ""
    stdout_digest: str = ""
    #: Each path that the trial changed, and its saved copy (None if it was deleted). Filled if the plan keeps files.
    changes: dict[str, str | None] = field(default_factory=dict)
    #: Files that it wrote anew with the bytes that they had. Filled likewise.
    rewritten: list[str] = field(default_factory=list)
    #: Caches that the trial wrote to, which are left alone.
    caches: list[str] = field(default_factory=list)
    not_observed: list[str] = field(default_factory=list)


class Recording:
    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path = path
        self._database = database
        self._database.execute("PRAGMA cache_size = -512")
        self.ending = Ending()

    @classmethod
    def create(cls, path: Path) -> Recording:
        database = sqlite3.connect(path)
        database.executescript(
            f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};"
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; CREATE TABLE meta (key PRIMARY KEY, value);"
        )
        for table, row in TABLES.items():
            key = f", UNIQUE ({_KEYS[table]})" if table in _KEYS else ""
            database.execute(f"CREATE TABLE {table} ({', '.join(row._fields)}{key})")
        database.executescript(
            "CREATE INDEX op_time ON ops (time); CREATE INDEX result_time ON results (time);"
            "CREATE INDEX result_kind ON results (kind, step); CREATE INDEX result_process ON results (process);"
        )
        return cls(path, database)

    @classmethod
    def open(cls, path: Path) -> Recording:
        try:
            database = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
            (application,) = database.execute("PRAGMA application_id").fetchone()
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if application != APPLICATION_ID:
                raise SamebitsError(f"{path} is not a samebits recording")
            if version != FORMAT_VERSION:
                raise SamebitsError(f"{path} has format version {version}; this samebits reads {FORMAT_VERSION}")
            recording = cls(path, database)
            for (ending,) in database.execute("SELECT value FROM meta WHERE key = 'ending'"):
                recording.ending = Ending(**json.loads(ending))
        except sqlite3.Error as error:
            raise SamebitsError(f"{path} cannot be read as a samebits recording: {error}") from error
        return recording

    def add(self, events: Iterable[list[Any]]) -> int:
        """Store events from a stream. A row replaces an earlier one with the same key. Returns their number."""
        count = 0
        for table, *row in events:
            for position in _JSON_POSITIONS[table]:
                row[position] = json.dumps(row[position])
            self._database.execute(f"REPLACE INTO {table} VALUES ({','.join('?' * len(row))})", row)
            count += 1
        self._database.commit()
        return count

    def finish(self, ending: Ending) -> None:
        self.ending = ending
        self._database.execute("REPLACE INTO meta VALUES ('ending', ?)", [json.dumps(asdict(ending))])
        self._database.commit()

    @property
    def tape_path(self) -> str:
        return str(self.path.with_name(TAPE))

    def close(self) -> None:
        self._database.close()

    def processes(self) -> list[Process]:
        return list(self._rows("processes"))

    def results(self) -> Iterator[Result]:
        """Every result, in the order of time."""
        return self._rows("results", "ORDER BY time")

    def results_after(self, count: int) -> Iterator[Result]:
        """The results that were stored after the first `count`."""
        return self._rows("results", "WHERE rowid > ? ORDER BY rowid", count)

    def result(self, key: tuple[Any, ...]) -> Result | None:
        return next(self._rows("results", f"WHERE ({_KEYS['results']}) = (?, ?, ?, ?, ?)", *key), None)

    def result_counts(self) -> dict[str, int]:
        return dict(self._database.execute("SELECT kind, count(*) FROM results GROUP BY kind"))

    def processes_with_results(self) -> set[str]:
        return {name for (name,) in self._database.execute("SELECT DISTINCT process FROM results")}

    def steps(self, lane: str | None = None) -> int:
        """How many steps `lane` ended, or the most that any lane did."""
        # The plus makes SQLite search by lane, not by kind.
        where, values = ("kind = ?", [STEP]) if lane is None else ("+kind = ? AND lane = ?", [STEP, lane])
        query = f"SELECT step FROM results WHERE {where} ORDER BY step DESC LIMIT 1"
        return int((self._database.execute(query, values).fetchone() or [-1])[0] + 1)

    def step_of(self, row: Result | Op) -> int:
        """The step to report. A worker, a task or a final model has none of its own, and gets the one then running."""
        if row.step != AT_END and self.steps(row.lane):
            return row.step
        query = "SELECT max(step) FROM results WHERE kind = ? AND time <= ? AND lane = process"
        (last,) = self._database.execute(query, [STEP, row.time]).fetchone()
        return 0 if last is None else int(last) + 1

    def part_names(self, result: Result) -> list[str]:
        row: Names = next(self._rows("names", "WHERE id = ?", result.names))
        return row.names

    def ops(self) -> Iterator[Op]:
        return self._rows("ops", "ORDER BY time")

    def ops_before(self, time: int) -> Iterator[Op]:
        """The ops up to `time`, latest first."""
        return self._rows("ops", "WHERE time <= ? ORDER BY time DESC", time)

    def ops_around(self, op: Op, count: int) -> list[Op]:
        """`op` and its neighbours in its lane."""
        before = self._rows("ops", "WHERE time < ? AND +lane = ? ORDER BY time DESC LIMIT ?", op.time, op.lane, count)
        after = self._rows("ops", "WHERE time > ? AND +lane = ? ORDER BY time LIMIT ?", op.time, op.lane, count)
        return [*reversed(list(before)), op, *after]

    def op(self, key: tuple[Any, ...]) -> Op | None:
        return next(self._rows("ops", f"WHERE ({_KEYS['ops']}) = (?, ?, ?, ?, ?)", *key), None)

    def mentions(self, digest: str) -> bool:
        """Whether any op read or wrote a tensor with this digest."""
        query = "SELECT 1 FROM ops WHERE instr(outputs, ?1) OR instr(inputs, ?1) LIMIT 1"
        return self._database.execute(query, [digest]).fetchone() is not None

    def uses(self) -> list[Use]:
        return list(self._rows("uses", "ORDER BY time"))

    def facts(self, kind: str) -> list[Fact]:
        return list(self._rows("facts", "WHERE kind = ?", kind))

    def probe_fault(self) -> ProbeFault | None:
        """A fault of our own, after which nothing may be concluded from this trial."""
        return next((ProbeFault(*fact.value) for fact in self.facts(FAULT)), None)

    def _rows(self, table: str, clause: str = "", *values: Any) -> Iterator[Any]:
        for stored in self._database.execute(f"SELECT * FROM {table} {clause}", values):
            row = list(stored)
            for position in _JSON_POSITIONS[table]:
                row[position] = json.loads(row[position])
            yield TABLES[table](*row)
