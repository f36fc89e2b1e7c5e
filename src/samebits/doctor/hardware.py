"""The portable kernels on every core, against the digests that every sound processor gives."""

from __future__ import annotations

from samebits.doctor import known_answers
from samebits.doctor.results import Result, Row, listed
from samebits.kernels.context import portable
from samebits.runtime import processors

_ALL = "all together"


def run() -> Result:
    """Compute the known answers on all cores together, and on each alone."""
    result = Result("has no known answers")
    if not result.can_cure():
        return result
    expected, rows = known_answers.committed(), list[Row]()

    def test(core: int | str) -> None:
        found = known_answers.computed()
        wrong = [name for name, digest in expected.items() if found.get(name) != digest]
        rows.append({"core": core, "tests": len(expected), "wrong": len(wrong), "first_wrong": next(iter(wrong), None)})

    with portable():
        test(_ALL)
        for core in processors.cores():
            with processors.alone_on(core):
                test(core)
    if len(rows) == 1:
        result.skipped.append("each core alone: this system does not let a thread choose one")
    result.add_table("cores", "Each kind of kernel in each dtype", rows)
    bad, good = ([str(row["core"]) for row in rows[1:] if bool(row["wrong"]) == is_bad] for is_bad in (True, False))
    result.cure(not any(row["wrong"] for row in rows), f"{len(expected)} of {len(expected)} right on every core")
    if bad and good:
        result.cured = f"FAILED: core {listed(bad)} computes wrongly"
        result.advice = f"take it out of service; until then: taskset -c {','.join(good)}"
    elif not result.cure_holds:
        result.cured = f"FAILED: wrong on {'every core' if bad else 'all cores together'}"
        result.advice = "try again, and on another machine; if that fails alike, report it with PyTorch's version"
    return result
