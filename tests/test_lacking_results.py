"""A run that lacks or replaces a result of the recording never passes. One that only does more does."""

import contextlib
import functools
import shutil
from pathlib import Path

import pytest
from support import Project
from test_sbr import SAMPLE, frames_of, sealed

from samebits.analysis.match.by_order import Scope
from samebits.commands.diff import diff
from samebits.errors import SamebitsError
from samebits.recording.sbr import layout
from samebits.recording.sbr.reader import SbrRecording

SAMPLES = Path(__file__).parent / "samples"
#: Recordings that the first release made of saving.py, which say nothing of where a save went.
OLD, OLD_HALF = SAMPLES / "saving-v1.sbr", SAMPLES / "saving-v1-half.sbr"


@pytest.fixture(scope="module")
def saving(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("saving"))
    shutil.copy(SAMPLES / "saving.py", project.folder)
    return project


@pytest.fixture(scope="module")
def run(saving):
    @functools.cache
    def record(changes="", every=1):
        name = f"{changes or 'clean'}-{every}.sbr"
        saving.record(name, "--every", str(every), "saving.py", CHANGES=changes)
        return saving.folder / name

    return record


@contextlib.contextmanager
def recordings(a, b):
    with (
        contextlib.closing(SbrRecording(str(a), "A")) as first,
        contextlib.closing(SbrRecording(str(b), "B")) as second,
    ):
        yield first, second


def compared(a, b, **scope):
    with recordings(a, b) as both:
        return diff(*both, Scope(**scope), details=True)


def difference(a, b, **options):
    outcome = compared(a, b, **options)
    assert outcome.verdict == "diverges", outcome.reason
    return outcome.step, outcome.findings[0].first_difference.result


@pytest.mark.parametrize(
    ("changes", "step", "words"),
    [
        ("short test", 4, "which B lacks (it has 2 of that step's 3 such results)"),
        ("long test", 4, "the value read out at"),
        ("layer", 2, "2 of 4 tensors are gone, such as 1.bias"),
        ("unwatched", 0, "the watched value 'rate', which B lacks"),
        ("no thread", 0, "the results of a task or a helper process, which B lacks"),
        ("half", 4, "which B replaces in model.pt"),
        ("later half,atomic", 4, "which B replaces in best.pt"),
        ("half,buffer", 4, "which B replaces in model.pt"),
    ],
)
def test_a_result_that_is_gone_or_replaced(run, changes, step, words):
    for reference in (run(), OLD):
        found = difference(reference, run(changes))
        assert found[0] == step and words in found[1]


@pytest.mark.parametrize("changes", ["more", "more,atomic"])
def test_doing_more_passes_but_only_in_that_order(run, changes):
    for reference in (run(), OLD):
        outcome = compared(reference, run(changes))
        assert outcome.verdict == "reproducible" and "such as mask, which only B has" in str(outcome.not_observed)
    assert compared(run(changes), run()).verdict == "diverges"


def test_the_chain_of_an_unchanged_run_is_that_of_the_first_release(run):
    with recordings(OLD, run()) as (old, new):
        assert old.head == new.head
    assert compared(OLD, run()).verdict == compared(run(), OLD).verdict == "reproducible"


@pytest.mark.parametrize(("changes", "words"), [("removed", "removes in best.pt"), ("same path", "in model.npy")])
def test_the_same_saves_that_leave_other_files(run, changes, words):
    with recordings(run(), run(changes)) as (a, b):
        assert a.head == b.head
    assert words in difference(run(), run(changes))[1]
    assert "whether the run of A overwrote or removed" in compared(OLD, run(changes)).not_observed[0]


def test_an_extra_save_in_a_recording_of_the_first_release_is_in_doubt():
    outcome = compared(OLD, OLD_HALF)
    assert outcome.verdict == "inconclusive" and "too old to say whether that overwrote" in outcome.reason


def test_verify_does_not_certify_an_overwritten_model(saving, tmp_path):
    arguments = ["--certificate", str(tmp_path / "c.json"), str(OLD), "saving.py"]
    report = saving.report("verify", *arguments, env={"CHANGES": "half"})
    assert "which this run replaces in model.pt" in report["findings"][0]["first_difference"]["result"]
    assert not (tmp_path / "c.json").exists()
    assert saving.report("verify", *arguments, env={"CHANGES": "more"})["verdict"] == "reproducible"
    assert (tmp_path / "c.json").exists()


def test_every_excuses_only_the_training(run):
    for reference in (run(), OLD):
        assert compared(reference, run(every=3)).verdict == compared(run(every=3), reference).verdict == "reproducible"
        assert "B lacks" in difference(reference, run("short test,short validation", every=3))[1]
    assert difference(run(), run("short test,short validation", every=3))[0] == 1
    assert compared(run(), run("more", every=3)).verdict == "reproducible"


def test_a_limit_on_the_steps(run):
    for reference in (run(), OLD):
        for changes in ("more", "later half,atomic", "no thread"):
            assert compared(reference, run(changes), steps=3).verdict == "reproducible"
        assert "replaces in last.pt" in difference(reference, run("half checkpoint"), steps=3)[1]
        assert compared(reference, run("half checkpoint")).verdict == "reproducible"  # It is saved again.


def test_a_lacking_value_hides_no_difference_in_the_training(run):
    outcome = compared(run(), run("unwatched,training"))
    assert outcome.step == 3 and "step 0 also differs in the watched value 'rate'" in outcome.notes[0]


def test_what_can_be_ignored(saving, run):
    assert "--ignore-readouts" in compared(run(), run("unread")).notes[0]
    assert compared(run(), run("unread"), ignore_readouts=True).verdict == "reproducible"
    for changes, pattern in {"unwatched": "rat?", "half": "model.pt", "layer": "1.*"}.items():
        report = saving.report("diff", "--ignore", pattern, str(run()), str(run(changes)))
        assert report["verdict"] == "reproducible" and f"(--ignore {pattern})" in str(report["not_observed"])
    report = saving.report("verify", "--ignore", "rat?", str(run()), "saving.py", env={"CHANGES": "unwatched"})
    assert report["verdict"] == "reproducible" and "(--ignore rat?)" in str(report["not_observed"])
    assert difference(run(), run("unwatched,training"), ignore=["*"])[0] == 3


def test_a_model_that_the_garbage_collector_frees_is_not_lacking(project):
    project.write(
        "cycle.py",
        """
        import gc, sys, torch
        gc.disable()
        model = torch.nn.BatchNorm1d(1).eval()
        model.cycle = [model]
        model(torch.ones(2, 1))
        del model
        if sys.argv[1] == "collected":
            gc.collect()
        """,
    )
    for name in ("kept", "collected"):
        project.record(name, "cycle.py", name)
    outcome = compared(project.folder / "kept", project.folder / "collected")
    assert (outcome.verdict, outcome.not_observed) == ("reproducible", ["the model at the end, which only A has"])


def test_a_step_without_state_beside_a_tensor_without_a_name(project):
    project.write("bare.py", "import samebits, torch\nsamebits.step()\ntorch.save(torch.ones(1), 'x.pt')")
    project.record("a", "bare.py")
    assert compared(project.folder / "a", project.folder / "a").verdict == "reproducible"


def test_a_task_within_the_limit_counts_though_the_run_is_stopped(project):
    project.write(
        "tasks.py",
        """
        import os, time, torch, samebits
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:
            pool.submit(samebits.watch, "score", int(os.environ["SCORE"])).result()
        for _ in range(2):
            samebits.step()
        time.sleep(int(os.environ["WAIT"]))
        """,
    )
    project.record("a", "tasks.py", SCORE="1", WAIT="0")
    report = project.report("verify", "--steps", "1", "a", "tasks.py", env={"SCORE": "2", "WAIT": "600"})
    assert "'score', which was 1.0 and is 2.0" in report["findings"][0]["first_difference"]["result"]


@pytest.mark.parametrize("depth", [600, 100_000])
def test_a_note_that_is_nested_too_deeply(tmp_path, depth):
    note = b'{"type": "blind", "what": ' + b"[" * depth + b"]" * depth + b"}"
    (tmp_path / "file").write_bytes(sealed([*frames_of(SAMPLE), (layout.NOTE, note)]))
    with pytest.raises(SamebitsError, match="makes no sense"):
        SbrRecording(str(tmp_path / "file"))
