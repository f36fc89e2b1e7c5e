"""A passing outcome as an in-toto Statement. The predicate's keys are public: add to them, and never change one."""

from __future__ import annotations

import time
from typing import Any

from samebits import __version__
from samebits.analysis.findings import REPRODUCIBLE, Outcome
from samebits.errors import SamebitsError
from samebits.masking import masked_copy

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PREDICATE_TYPE = "urn:samebits:reproducibility:v1"


def statement(outcome: Outcome, command: str) -> dict[str, Any]:
    """Raises SamebitsError unless the verdict is reproducible."""
    details = outcome.details
    if outcome.verdict != REPRODUCIBLE or not details.sides:
        raise SamebitsError("only a verdict of reproducible can be certified")
    # In a check the first run is the plain one. In a verification the second is the one that was seen to happen.
    run = details.sides[command == "verify"]
    subjects = [
        *(_resource(name, sha256, kind="weights") for name, sha256 in run.weights.items()),
        *(_resource(path, sha256, kind="file") for path, sha256 in details.saved.items()),
    ]
    predicate = {
        "tool": {"name": "samebits", "version": __version__, "command": command},
        "verdict": outcome.verdict,
        "createdAt": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "program": {"command": run.command, "pins": run.pins},
        "code": [_file(note) for note in run.files if note["role"] == "source"],
        "data": [_file(note) for note in run.files if note["role"] == "data"],
        "environment": run.conditions,
        "chainHead": run.head,
        "compared": outcome.compared,
        "runs": [{"purpose": each.purpose, "result": each.result} for each in details.experiments],
        "axes": [{"axis": each.axis, "verdict": each.verdict, "detail": each.detail} for each in outcome.axes],
        "notes": outcome.notes,
        "notObserved": outcome.not_observed,
    }
    if command == "verify":
        recorded = details.sides[0]
        predicate["recording"] = {
            **_resource(recorded.label, str(details.recording_sha256)),
            "chainHead": recorded.head,
            "createdAt": recorded.created,
            "changedSince": [change.name for change in outcome.changes],
        }
    whole = {
        "_type": STATEMENT_TYPE,
        "subject": subjects or [_resource("the chain of results", run.head, kind="chain")],
        "predicateType": PREDICATE_TYPE,
        "predicate": predicate,
    }
    return masked_copy(whole)


def _resource(name: str, sha256: str, **annotations: str) -> dict[str, Any]:
    return {"name": name, "digest": {"sha256": sha256}} | ({"annotations": annotations} if annotations else {})


def _file(note: dict[str, Any]) -> dict[str, Any]:
    digest = {"sha256": note["sha256"]} if note["sha256"] else {"samebitsSample": note["sample"]}
    return {"name": note["path"], "digest": digest, "annotations": {"size": note["size"]}}
