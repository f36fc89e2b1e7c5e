"""The JSON report. Its keys are public: add to them, and never rename or remove one."""

from __future__ import annotations

import json
from typing import Any

from samebits.diagnose.findings import Finding, FirstDifference, Outcome, shown_path
from samebits.recording.events import Site

SCHEMA = 1


def render(outcome: Outcome, kept: str | None) -> str:
    report = {
        "schema": SCHEMA,
        "verdict": outcome.verdict,
        "runs": outcome.runs,
        "reason": outcome.reason,
        "output": outcome.output,
        "findings": [_finding(finding) for finding in outcome.findings],
        "axes": [{"axis": each.axis, "verdict": each.verdict, "detail": each.detail} for each in outcome.axes],
        "notes": outcome.notes,
        "not_observed": outcome.not_observed,
        "kept_files": kept,
    }
    return json.dumps(report, indent=2)


def _site(site: Site | None) -> dict[str, Any]:
    return {"file": site and shown_path(site.file), "line": site and site.line}


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "cause": finding.cause,
        "category": finding.category,
        "proved": finding.proved,
        "origin": finding.origin and _site(finding.origin),
        "explanation": finding.meaning,
        "evidence": finding.evidence,
        "fix": finding.fix,
        "first_difference": _first_difference(finding.first_difference),
    }


def _first_difference(first: FirstDifference) -> dict[str, Any]:
    magnitude = first.magnitude
    return {
        "op": first.op,
        **_site(first.site),
        "module": first.module,
        "phase": first.phase,
        "step": first.step,
        "rank": first.rank,
        "elements": magnitude and magnitude.elements,
        "differing_elements": magnitude and magnitude.differing,
        "max_ulp": magnitude and magnitude.max_ulp,
        "detail": first.detail,
        "result": first.result,
    }
