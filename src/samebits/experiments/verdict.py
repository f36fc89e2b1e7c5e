"""The verdict: run the program under different settings, watching only results."""

from __future__ import annotations

from collections.abc import Callable

from samebits import causes
from samebits.analysis.findings import DIVERGES, INCONCLUSIVE, REPRODUCIBLE, Outcome, at_site, shown_path, shown_site
from samebits.experiments import noise, resuming
from samebits.experiments.harmless import lacking_result, note_differences
from samebits.experiments.trials import Divergence, Trial, Trials
from samebits.outputs.files import Files, FileScope
from samebits.outputs.matching import Stance
from samebits.plan import Plan
from samebits.recording.facts import (
    DIRECT,
    THROUGH_IMPORT,
    BackgroundWork,
    Conflict,
    FirstCallRace,
    Joined,
    NotObserved,
    Process,
    Resumed,
    TimeLimit,
    UnobservedProcess,
    Use,
    Wrote,
)
from samebits.recording.model import FINAL, MAIN, OUTPUT, Site
from samebits.recording.scratch import Ending, ScratchRecording

#: By axis: whether that takes the place of a second run which has found the first one's files, and differs.
Replacing = dict[str, Callable[[ScratchRecording, ScratchRecording], bool]]

#: An experiment may take this many times as long as the first run, and a minute more.
_PATIENCE = 5
START_ALL = "give check a command that starts all nodes, such as srun torchrun"
_START_ANEW = "move the checkpoint away, or remove it before each run with --prepare"
_FIRST_CALL = (
    "on Intel processors, a race in MKL before 2025 now and then spoils a process's first exp, sqrt or tanh of a large "
    "tensor; these runs ruled it out, as samebits run and samebits.seed do; otherwise call torch.ones(1).exp() first"
)


def reach_verdict(trials: Trials, plan: Plan, runs: int, outcome: Outcome, replacing: Replacing) -> Divergence | None:
    """Fills in the verdict, and returns the two runs that differ if there are any."""
    trials.patience = None
    first = trials.control = trials.run(plan, "for the verdict")
    if first.recording.facts(BackgroundWork) and not _has_results(first.recording) and not plan.observe.background:
        # The program does all its work on threads, so they cannot be mere monitors.
        return reach_verdict(trials, plan.but(background=True), runs, outcome, replacing)
    trials.tolerance.has_timer = _has_only_a_timer(first.recording)
    outcome.compared = first.recording.result_counts()
    _list_blind_spots(first.recording, plan, outcome)
    if _is_unusable(first.recording, "the program", outcome) or _has_nothing_left_to_do(first.recording, outcome):
        return None
    joined = first.recording.facts(Joined)
    trials.lacks_ranks = len({each.rank for each in joined}) < max((each.ranks for each in joined), default=0)
    if trials.lacks_ranks:  # An experiment needs every rank, and the checks on other nodes would each choose their own.
        trials.allow(runs - 1)
        outcome.not_observed.append(f"the ranks on other nodes; to cover them, {START_ALL}")
    _ignore_saves(trials, first.recording)
    crashed_on_leftovers = None
    for setting in range(1, runs):
        varied = plan.but(default=setting, leftovers=first.recording.ending.changes if setting == 1 else {})
        to_the_end = bool(varied.start.leftovers) or plan.output.sbr or trials.lacks_ranks
        second = trials.run(varied, "for the verdict", first, to_the_end=to_the_end, stance=Stance.DOUBTING)
        if trials.lacks_ranks and resuming.seems_to_resume(first.recording, second.recording):
            # The files may be those of another node, and only its check could take them away.
            outcome.verdict, outcome.reason = INCONCLUSIVE, f"the second run seems to resume; {_START_ANEW}"
            return None
        other, is_rerun = _settle(trials, first, second, outcome, replacing)
        if is_rerun and second.recording.ending.how == "failed":
            crashed_on_leftovers = second
        if setting == 1 or other.divergence:
            trials.contrast = other if is_rerun or other.divergence else second
        if other.divergence:
            outcome.verdict = DIVERGES
            outcome.step = other.divergence.step
            trials.patience = 60 + _PATIENCE * first.recording.ending.seconds
            return other.divergence
        if _is_unusable(other.recording, f"run {len(trials.all)} of the program", outcome):
            if second.divergence and not is_rerun:
                doubt = trials.describe(second.divergence).result
                outcome.notes.append(f"that run was to tell whether this is only a timing (see --ignore): {doubt}")
            return None
        if not plan.observe.background and _threads_differ_between_steps(first.recording, other.recording):
            return reach_verdict(trials, plan.but(background=True), runs, outcome, replacing)
        note_differences(trials, first, other if is_rerun else second, other, outcome)
    if crashed_on_leftovers is not None:
        _is_unusable(crashed_on_leftovers.recording, "run again over its own files, the program", outcome)
        outcome.notes.append("without those files the runs agree; to remove them before each run, use --prepare")
    else:
        outcome.verdict = REPRODUCIBLE
        _note_unused_sources(first.recording, outcome)
        if first.recording.facts(FirstCallRace):
            outcome.notes.append(_FIRST_CALL)
    return None


def _settle(trials: Trials, first: Trial, second: Trial, outcome: Outcome, replacing: Replacing) -> tuple[Trial, bool]:
    """The run that has the last word on `second`, and whether that had to start without the first one's files."""
    if not (second.plan.start.leftovers and _needs_clean_rerun(trials, first, second, outcome, replacing)):
        other = noise.sort_out(trials, second)
        if other is second or other.broke or not _has_skipped_work(first, other, trials.files):
            return other, False
    clean = noise.without_leftovers(trials, first, second)
    if clean.divergence or clean.broke:
        return clean, True
    return _differing_over_caches(trials, first, second) or clean, True


def _differing_over_caches(trials: Trials, first: Trial, second: Trial) -> Trial | None:
    """A run that resumes overwrites whatever a stale cache has done to its start. So one more gets only the caches."""
    has_resumed = second.divergence is not None or second.recording.steps() < first.recording.steps()
    caches = resuming.caches_of(first, second) if has_resumed else {}
    if not caches or caches.keys() == first.recording.ending.kept_files().keys():
        return None
    plan, purpose = second.plan.but(leftovers=caches), "for the verdict, with the first run's files but no checkpoint"
    trial = trials.run(plan, purpose, first, to_the_end=True, stance=Stance.DOUBTING)
    if trial.recording.ending.how == "failed" or resuming.seems_to_resume(first.recording, trial.recording):
        return None  # Those files were a part of the checkpoint after all.
    trial = noise.sort_out(trials, trial)
    return trial if trial.divergence else None


def _has_nothing_left_to_do(first: ScratchRecording, outcome: Outcome) -> bool:
    """Tells of a checkpoint that was there before the check. Runs that only load and save it are bound to agree."""
    if (resumed := resuming.from_older_checkpoint(first)) is None:
        return False
    how = f"the program resumes{at_site(resumed.site)} from a checkpoint that was there before the check"
    if first.steps() or OUTPUT in first.result_counts():
        what = "the earlier training" if first.steps() else "any training"
        outcome.not_observed.append(f"{what}: {how}; to check it, {_START_ANEW}")
        return False
    outcome.verdict, outcome.reason = INCONCLUSIVE, f"{how}, and takes no step; {_START_ANEW}"
    return True


def _ignore_saves(trials: Trials, recording: ScratchRecording) -> None:
    """A save is left out if all that its line writes is."""
    ignored: dict[Site | None, bool] = {}
    for wrote in recording.facts(Wrote) if trials.tolerance.ignored else []:
        ignored[wrote.site] = trials.tolerance.ignored.has_file(shown_path(wrote.path)) and ignored.get(
            wrote.site, True
        )
    trials.tolerance.ignored_saves = {site for site, is_ignored in ignored.items() if is_ignored}


def _threads_differ_between_steps(first: ScratchRecording, other: ScratchRecording) -> bool:
    ours, theirs = (dict(run.facts_by_process(BackgroundWork)) for run in (first, other))
    digests = [{ours[name].between_steps, theirs[name].between_steps} for name in ours.keys() & theirs.keys()]
    return any(len(each - {None}) > 1 for each in digests)


def _has_only_a_timer(recording: ScratchRecording) -> bool:
    seen = {use.source.cause for use in recording.uses() if use.weight >= DIRECT or use.source.cause == causes.CLOCK}
    others = {causes.UNSEEDED_RNG, causes.ENTROPY, causes.HASH_ORDER, causes.ADDRESS_ORDER}
    return causes.CLOCK in seen and not seen & others


def _needs_clean_rerun(trials: Trials, first: Trial, second: Trial, outcome: Outcome, replacing: Replacing) -> bool:
    """Whether the first run's files kept the second from doing the work that is to be compared."""
    if second.recording.ending.how == "failed":
        return second.divergence is None or second.divergence.is_in_doubt
    for axis, replaces in replacing.items():
        if second.found_leftovers and second.divergence and replaces(first.recording, second.recording):
            outcome.not_observed.append(
                f"a second run over a finished run's files, since --vary {axis} takes its place"
            )
            return True
    has_resumed = second.divergence is not None and resuming.has_resumed_well(first.recording, second.recording)
    if not (has_resumed or _has_skipped_work(first, second, trials.files)):
        return False
    if has_resumed and first.recording.ending.how == "limit":
        outcome.notes.append("a second run resumes from the first one's files, and repeats the steps that they share")
    elif second.recording.steps() < first.recording.steps():
        outcome.notes.append("a second run resumes from the first one's files, and ends on the same results")
    return True


def _has_skipped_work(first: Trial, other: Trial, files: FileScope) -> bool:
    """Whether it agrees as far as it goes, but took from the first run's files what that one computed."""
    if other.divergence or not other.found_leftovers:
        return False
    return bool(lacking_result(first.recording, other.recording)) or Files(first.run, other.run, files).has_unwritten


def _is_unusable(recording: ScratchRecording, who: str, outcome: Outcome) -> bool:
    reason = why_unusable(recording, who)
    if reason is not None:
        outcome.verdict, outcome.reason, outcome.output = INCONCLUSIVE, reason, recording.ending.output
    return reason is not None


def why_it_broke(ending: Ending, steps: int, who: str) -> str | None:
    """In words, if it failed or ran out of time. `who` is what they call the run."""
    if ending.how == "timeout":
        return f"{who} was stopped by --timeout after {steps} steps; --steps checks a long job's beginning"
    if ending.how == "failed":
        status = ending.status or 0
        return f"{who} was killed by signal {-status}" if status < 0 else f"{who} failed with exit status {status}"
    return None


def why_unusable(recording: ScratchRecording, who: str) -> str | None:
    """In words, if no verdict can rest on this run."""
    ending = recording.ending
    if fault := recording.probe_fault():
        return f"samebits itself failed while {who} ran, and lost sight of {fault.what} ({fault.error})"
    if reason := why_it_broke(ending, recording.steps(), who):
        return reason
    for fact in recording.facts(UnobservedProcess):
        return f"{who} started a Python process that cannot be observed, because of -E, -I or -S: {fact.command}"
    working = recording.processes_with_results()
    for name, role, state in recording.facts(Process):
        if role == MAIN and state == "failed" and (name in working or _uses_torch(recording, name)):
            return f"a process of {who} failed, though the program went on"
        if role == MAIN and state == "running" and name in working and ending.how != "limit":
            return f"a process of {who} was killed, or was still running when the program ended"
    if not recording.facts(Process):
        return (
            f"{who} started no Python process that samebits could observe (CPython 3.10 or later, without -E, -I, -S)"
        )
    if not _has_results(recording):
        return (
            f"{who} showed no result: no step, model call, saved tensor or value read from a tensor; "
            "declare one with samebits.watch(name, value)"
        )
    return None


def _has_results(recording: ScratchRecording) -> bool:
    return bool(set(recording.result_counts()) - {FINAL})


def _uses_torch(recording: ScratchRecording, process: str) -> bool:
    return any(name == process and use.knob.startswith("torch.") for name, use in recording.facts_by_process(Use))


def blind_spots(recording: ScratchRecording, plan: Plan) -> list[str]:
    """What a run says that it could not see, and what `--steps` cut off."""
    found = [fact.what for fact in recording.facts(NotObserved)] + recording.ending.not_observed
    if recording.ending.how == "limit":
        found.append(f"everything after the first {plan.observe.steps} steps (--steps)")
    return found


def _list_blind_spots(recording: ScratchRecording, plan: Plan, outcome: Outcome) -> None:
    found = blind_spots(recording, plan)
    is_stepless = recording.ending.how == "finished" and not (recording.steps() or recording.facts(Resumed))
    if plan.observe.steps is not None and is_stepless:
        outcome.notes.append("--steps had no effect, because the program takes no steps; samebits.step() marks one")
    found += [f"what a first run adds to the cache {shown_path(cache)}" for cache in notable_caches(recording)]
    found += [
        f"what fits into the time limit of {library}{at_site(site)}: a library's clock is not varied by force"
        for library, site in recording.facts(TimeLimit)
    ]
    outcome.not_observed += found
    outcome.notes += [fact.text for fact in recording.facts(Conflict)]


def notable_caches(recording: ScratchRecording) -> list[str]:
    """The caches that the run wrote to, less those of compiled code, which hold none of its data."""
    code = ("__pycache__", "torchinductor", ".triton", ".nv", "samebits/kernels")
    return [cache for cache in recording.ending.caches if not any(name in cache for name in code)]


def _note_unused_sources(recording: ScratchRecording, outcome: Outcome) -> None:
    """Two runs cannot rule out a draw that matters once in a hundred."""
    # Libraries make private generators that they never use, but a draw from a global one is a draw.
    drawn = [
        use
        for use in recording.uses()
        if use.source.cause in (causes.UNSEEDED_RNG, causes.ENTROPY)
        and (use.weight >= DIRECT or (use.weight > THROUGH_IMPORT and use.group in ("random", "numpy.random")))
    ]
    lines = list(dict.fromkeys(shown_site(use.site) for use in drawn if use.site))
    if lines:
        outcome.notes.append(
            f"unseeded randomness at {', '.join(lines[:5])} changed no observed result in these runs; "
            "if it could do so rarely, check with more --runs; if it sets a plain number that matters, watch that"
        )
