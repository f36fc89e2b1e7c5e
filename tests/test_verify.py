"""`samebits verify`, and certificates."""

import hashlib
import json
import subprocess

from google.protobuf import json_format
from in_toto_attestation.v1 import statement_pb2
from in_toto_attestation.v1.statement import Statement
from recorded_program import TRAIN

from samebits.recording.sbr.reader import SbrRecording


def certificate(path):
    Statement.copy_from_pb(json_format.Parse(path.read_text(), statement_pb2.Statement())).validate()
    found = json.loads(path.read_text())
    return {subject["name"]: subject["digest"]["sha256"] for subject in found["subject"]}, found["predicate"]


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_run_that_agrees_is_certified(recorded, tmp_path):
    before = recorded.snapshot()
    report = recorded.report("verify", "clean", "--certificate", str(tmp_path / "c.json"), "train.py")
    assert (report["verdict"], report["runs"], report["not_observed"]) == ("reproducible", 1, [])
    assert recorded.snapshot() == before
    subjects, predicate = certificate(tmp_path / "c.json")
    assert subjects.keys() == {"final weights of Sequential", "model.pt"}
    assert subjects["final weights of Sequential"] == recorded.final_fingerprint
    assert predicate["recording"]["digest"]["sha256"] == sha256(recorded.folder / "clean")
    assert (
        predicate["chainHead"]
        == predicate["recording"]["chainHead"]
        == SbrRecording(str(recorded.folder / "clean")).head
    )
    assert predicate["code"][0]["digest"]["sha256"] == sha256(recorded.folder / "train.py")


def test_it_stops_at_the_first_step_that_differs_and_certifies_nothing(recorded, tmp_path):
    arguments = ["--certificate", str(tmp_path / "c.json"), "clean", "train.py"]
    report = recorded.report("verify", *arguments, env={"FAULT": "ulp", "HANG": "1"})
    found = report["findings"][0]["first_difference"]
    assert (found["step"], found["line"]) == (37, recorded.line("train.py", "# ulp"))
    assert not (tmp_path / "c.json").exists()


def test_a_killed_recording_and_a_limit(recorded):
    recorded.record("cut", "train.py", FAULT="kill")
    assert "first 37 steps agree" in recorded.report("verify", "cut", "train.py", env={"HANG": "1"})["reason"]
    report = recorded.report("verify", "--steps", "20", "clean", "train.py", env={"HANG": "1", "FAULT": "ulp"})
    assert report["verdict"] == "reproducible" and "after the first 20 steps" in report["not_observed"][0]
    assert "killed by signal 9" in recorded.report("verify", "clean", "train.py", env={"FAULT": "kill"})["reason"]


def test_it_never_runs_the_command_in_the_file(recorded):
    done = recorded.samebits("verify", "clean")
    assert done.returncode == 2 and "name the program" in done.stderr
    assert "holds no result" in recorded.report("verify", "clean", "--", "true")["reason"]
    for arguments in (["clean", "gone.py"], ["clean", "--", "false"], ["train.py", "train.py"]):
        assert recorded.samebits("verify", "--bisect", *arguments).returncode == 125


def test_git_bisect_finds_the_commit(project):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
        done = subprocess.run(command, cwd=project.folder, env=project.environment, text=True, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def commit(source):
        project.write("train.py", source)
        git("add", "train.py")
        git("commit", "-m", "Change")
        return git("rev-parse", "HEAD")

    git("init")
    good = commit(TRAIN)
    project.record("../good", "train.py")
    assert SbrRecording(str(project.folder.parent / "good")).conditions["git/commit"] == {good: 0}
    commit(TRAIN + "\n    syntax error")
    commit(logging := TRAIN.replace("optimizer.step()", "optimizer.step()\n        print(loss.item())"))
    planted = commit(changed := logging.replace("square().mean()", "square().sum() / 32.00001"))
    commit(changed + "\n    # A comment.")
    git("bisect", "start", "HEAD", good)
    log = git("bisect", "run", "samebits", "verify", "--bisect", "../good", "train.py")
    assert f"{planted} is the first bad commit" in log and "code-change" in log


def test_the_certificate_of_a_check(project):
    project.write("data.txt", "3")
    source = """
    open("log.txt", "w").write(os.urandom(8).hex())
    open(os.urandom(8).hex(), "w").write("under another name each time")
    model(torch.ones(int(open("data.txt").read()), 8))
    """
    project.write("train.py", TRAIN + source)
    project.check("--certificate", "c.json", "--vary-env", "TZ=Asia/Tokyo", "--vary", "workers", "train.py")
    subjects, predicate = certificate(project.folder / "c.json")
    printed = project.python("train.py").stdout.strip()
    assert subjects == {"final weights of Sequential": printed, "model.pt": sha256(project.folder / "model.pt")}
    assert [(each["name"], each["digest"]["sha256"]) for each in predicate["data"]] == [
        ("data.txt", sha256(project.folder / "data.txt"))
    ]
    assert [each["verdict"] for each in predicate["axes"]] == ["reproducible", "not tested", "reproducible"]
    assert len(predicate["runs"]) == 3 and "workers" in predicate["notObserved"][0]
    assert "library/torch" in predicate["environment"]


def test_a_report_never_replaces_another_kind_of_file(recorded):
    for option in ("--html", "--certificate"):
        for path in ("clean", "train.py", "no/folder.html"):
            assert recorded.samebits("verify", option, path, "clean", "train.py").returncode == 2
    assert SbrRecording(str(recorded.folder / "clean")).steps() == 100
