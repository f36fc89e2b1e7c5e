"""`samebits compare`: whether two programs compute the same thing, and if not, from which op on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from samebits.analysis.findings import DIVERGES, IDENTICAL, INCONCLUSIVE, ROUNDING, Outcome, at_site
from samebits.analysis.match.by_value import EXACT
from samebits.commands.compare import words
from samebits.commands.compare.judging import Judgement
from samebits.commands.compare.looks import Looks, Recordings, RunBoth
from samebits.commands.compare.printed import Printed
from samebits.errors import SamebitsError
from samebits.experiments.verdict import blind_spots, why_unusable
from samebits.outputs.files import FileDifference, Files, FileScope, Run
from samebits.plan import Plan
from samebits.recording.model import FINAL
from samebits.recording.nodes import Strayed, WentToNumpy
from samebits.recording.scratch import ScratchRecording

#: Runs the first (0) or the second (1) program under a plan, for a purpose.
RunSide = Callable[[int, Plan, str], ScratchRecording]

_MOST_LISTED = 8


class _Unusable(SamebitsError):
    def __init__(self, reason: str, output: str) -> None:
        super().__init__(reason)
        self.output = output


def compare(run_side: RunSide, *, steps: int | None = None, details: bool = False) -> Outcome:
    """With `details`, the outcome has what a page needs."""
    outcome = Outcome(has_two_programs=True)
    with contextlib.ExitStack() as stack:

        def run_both(plans: list[Plan], purpose: str) -> Recordings:
            recordings = []
            for side, plan in enumerate(plans):
                outcome.runs += 1
                recordings.append(recording := run_side(side, plan, f"{words.SIDES[side]}, {purpose}"))
                stack.callback(recording.close)
                if reason := why_unusable(recording, words.SIDES[side]):
                    raise _Unusable(reason, recording.ending.output)
            return recordings[0], recordings[1]

        try:
            _compare(run_both, Plan().but(steps=steps, has_knobs=False), outcome, details=details)
        except _Unusable as error:
            outcome.verdict, outcome.reason, outcome.output = INCONCLUSIVE, str(error), error.output
    return outcome


def _compare(run_both: RunBoth, plan: Plan, outcome: Outcome, *, details: bool) -> None:
    recordings = run_both([plan.but(shadow=True)] * 2, "beside float64")
    outcome.not_observed = list(dict.fromkeys(each for x in recordings for each in blind_spots(x, plan)))
    strays = [(fact, side) for side, recording in enumerate(recordings) for fact in recording.facts(Strayed)]
    # A dispatch mode can change bits, so it takes plain runs to show that they are the same.
    if not strays and _have_same_bits(recordings):
        keeping = plan.but(keep_files=True)
        if _have_same_bits(plain := run_both([keeping] * 2, "as it is")):
            outcome.verdict, outcome.compared = IDENTICAL, plain[0].result_counts()
            outcome.notes += Printed(plain).note() + _note_on_files(plain, keeping)
            _list_unseen([], recordings, outcome)
            return
    looks = Looks(run_both, plan, recordings, with_layers=details)
    judgement = looks.settle()
    outcome.findings = [*filter(None, [judgement.finding]), *(words.strayed(*each) for each in strays[:1])]
    _conclude(judgement, recordings, looks.printed, outcome)


def _note_on_files(recordings: Recordings, plan: Plan) -> list[str]:
    """On the first difference in a file that both write. No experiment tells a time in it from a result."""
    files = Files(Run(plan, recordings[0]), Run(plan, recordings[1]), FileScope())
    differing = [each for each in files.counted(is_experiment=False) if each.ours and each.theirs]
    return [
        f"the tensors agree, but a file that both programs write does not: {FileDifference.of(files, each).words}"
        for each in differing[:1]
    ]


def _have_same_bits(recordings: Recordings) -> bool:
    """Whether their results do, in the same order, whatever their lines and names."""

    def digests(recording: ScratchRecording) -> dict[tuple[int, str], int]:
        chains: dict[tuple[int, str], int] = {}
        for result in recording.results():
            key, parts = (result.rank, result.kind), tuple(sorted(result.part_digests))
            before = chains.get(key, 0)
            chains[key] = before + hash(parts) if result.kind == FINAL else hash((before, parts))
        return chains

    return digests(recordings[0]) == digests(recordings[1])


def _conclude(judgement: Judgement, recordings: Recordings, printed: Printed, outcome: Outcome) -> None:
    outcome.details.layers = judgement.layers
    _list_unseen(list(judgement.not_observed), recordings, outcome)
    if outcome.findings:
        outcome.verdict, outcome.step = DIVERGES, outcome.findings[0].first_difference.step
    elif judgement.doubt or not judgement.matched:
        outcome.reason = judgement.doubt or (
            "the two programs have no result in common; pass the tensors that should agree to samebits.watch"
        )
    else:
        outcome.verdict, outcome.compared = ROUNDING, dict(judgement.matched)
        outcome.notes += [*_evidence(judgement), *printed.note()]


def _list_unseen(unseen: list[str], recordings: Recordings, outcome: Outcome) -> None:
    for side, recording in enumerate(recordings):
        sites = dict.fromkeys(fact.site for fact in recording.facts(WentToNumpy))
        unseen += [f"what {words.SIDES[side]} computes in NumPy from the tensor{at_site(site)}" for site in sites]
    more = [f"and {len(unseen) - _MOST_LISTED:,} more such things"] if unseen[_MOST_LISTED:] else []
    outcome.not_observed += unseen[:_MOST_LISTED] + more


def _evidence(judgement: Judgement) -> list[str]:
    first, second = (f"{error:.1e}" for error in judgement.errors)
    closely = "" if judgement.distance is None else f" to {max(judgement.distance, 1e-16):.1e}"
    notes = [f"with every op run in float64, the results agree{closely}"]
    if any(judgement.errors):
        notes[0] += f"; against that, the first program's error is up to {first}, and the second's up to {second}"
    if judgement.floor > EXACT:
        notes.append(
            f"the tolerance was {judgement.floor:.0e}, or more where a run magnifies rounding, since the programs "
            "round a constant or an input differently, or have code that cannot be run in float64"
        )
    flips = sorted(judgement.flips.items(), key=lambda pair: -pair[1][0])
    for (side, op, site), (count, margin) in flips[:_MOST_LISTED]:
        notes.append(
            f"rounding flips {count:,} of the choices of {op.removesuffix('.default')}{at_site(site)} in "
            f"{words.SIDES[side]}, at a margin of up to {margin:.1e}; the comparison went on with those of float64"
        )
    return notes
