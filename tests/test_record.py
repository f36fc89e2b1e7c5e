"""`samebits record`, and `diff` on its recordings."""

import json
import os
import random
import shlex
import signal
import time

import pytest
from recorded_program import OPS, TRAIN
from support import swept

from samebits.masking import masked
from samebits.recording.sbr.reader import SbrRecording

sweep = pytest.mark.sweep


def causes(report):
    assert not any(finding["proved"] for finding in report["findings"])
    return [finding["cause"] for finding in report["findings"]]


def first(report):
    assert report["verdict"] == "diverges"
    return report["findings"][0]["first_difference"]


@pytest.mark.parametrize("fault", swept(["ulp", "swap", "sign"], but=["ulp"]))
def test_a_planted_fault_is_found_at_its_step_tensor_and_line(recorded, fault):
    recorded.record(fault, *OPS, "train.py", FAULT=fault)
    for files in (["clean", fault], [fault, "clean"]):
        found = first(recorded.report("diff", *files))
        assert (found["step"], found["tensor"], found["rank"]) == (37, "Sequential.2.weight", 0)
        assert (found["file"], found["line"]) == ("train.py", recorded.line("train.py", f"# {fault}"))


@pytest.mark.parametrize("when", ["before the update", "before the forward pass"])
@pytest.mark.parametrize("fault", swept(["sign", "ulp", "swap"], but=["sign"]))
def test_step_detail_names_the_tensor_and_the_commands_that_zoom_in(project, fault, when):
    project.write("train.py", TRAIN)
    faults = {"a.sbr": "", "b.sbr": fault}
    for file, planted in faults.items():
        project.record(file, "train.py", "an argument", FAULT=planted, WHEN=when)
    report = project.report("diff", *faults)
    assert [first(report)[key] for key in ("step", "tensor", "op")] == [37, "Sequential.2.weight", None]
    assert causes(report) == ["environment"]
    *records, diff = report["next_commands"]
    assert records[0] == "samebits record -o a-ops.sbr --detail ops --op-steps 37 train.py 'an argument'"
    for command, planted in zip(records, faults.values(), strict=True):
        project.samebits(*shlex.split(command)[1:], env={"FAULT": planted, "WHEN": when})
    assert first(project.report(*shlex.split(diff)[1:]))["line"] == project.line("train.py", f"# {fault}")


READER = """
    import os, torch
    everything = dict(os.environ), os.environ.copy(), [value for _, value in os.environ.items()]
    os.environ["OWN"] = str(os.getpid())
    for name in ("OWN", "MASTER_PORT", "SAME", "DB_PASSWORD", "CONNECTION"):
        os.environ[name]
    rate = float(os.getenv("RATE", "1")) + ("EXTRA" in os.environ)  # origin
    print((torch.ones(2) * rate * len(os.environ["PHRASE"])).tolist())
"""


def test_variables_that_were_read_are_compared_by_digest(project):
    def record(file, number, **more):
        routine = {"MASTER_PORT": f"2950{number}", "UNREAD": f"{number}", "SAME": "yes"}
        secrets = {"DB_PASSWORD": f"{number}", "CONNECTION": f"db://me:{number}@host", "PHRASE": "x7Qz" * number}
        project.record(file, "train.py", **routine, **secrets, **more)

    project.write("train.py", READER)
    record("a", 1, RATE="1.25e-3")
    record("b", 2, RATE="2.75e-3", EXTRA="")
    record("c", 3, RATE="1.25e-3")
    report = project.report("diff", "a", "b")
    assert {change["name"]: change["cause"] for change in report["changes"]} == {
        "environment/EXTRA": "environment",
        "environment/MASTER_PORT": None,
        "environment/RATE": "environment",
    }
    assert causes(report) == ["environment"] and "EXTRA was not set" in report["findings"][0]["evidence"]
    assert report["findings"][0]["origin"] == {"file": "train.py", "line": project.line("train.py", "# origin")}
    assert b"2.75e-3" not in (project.folder / "b").read_bytes()
    [finding] = project.report("diff", "a", "c")["findings"]
    assert finding["cause"] == "unknown" and finding["evidence"].endswith("CONNECTION, DB_PASSWORD, PHRASE")


def test_a_commit_that_moves_lines_and_logs_more_changes_no_number(recorded):
    recorded.write("moved.py", "\n    # A comment.\n    import json" + TRAIN)
    recorded.record("logging", "--every", "10", "moved.py", FAULT="log")
    report = recorded.report("diff", "clean", "logging")
    assert report["verdict"] == "reproducible"
    assert {"command", "source/moved.py"} <= {change["name"] for change in report["changes"]}
    assert "which only logging has" in report["not_observed"][0] and "--every 10" in report["not_observed"][-1]
    recording = SbrRecording(str(recorded.folder / "logging"))
    results = recording.results(recording.lanes["rank-0"], range(101))
    assert [sum(each.kind == kind for each in results) for kind in ("step", "output", "watch")] == [10, 10, 100]


def test_every_narrows_the_difference_to_a_range(recorded):
    recorded.record("sparse", "--every", "10", "train.py", FAULT="swap")
    report = recorded.report("diff", "clean", "sparse")
    assert first(report)["step"] in range(37, 41) and "--op-steps 3" in report["next_commands"][0]


def test_a_timing_hides_no_real_difference(recorded):
    for name, fault in (("t1", ""), ("t2", ""), ("t3", "ulp")):
        recorded.record(name, "train.py", TIMING="1", FAULT=fault)
    assert "--ignore-readouts" in recorded.report("diff", "t1", "t2")["notes"][0]
    assert recorded.report("diff", "--ignore-readouts", "t1", "t2")["verdict"] == "reproducible"
    assert first(recorded.report("diff", "t1", "t3"))["step"] == 37


def test_a_run_that_ends_earlier(recorded):
    recorded.record("short", "train.py", STEPS="60")
    assert first(recorded.report("diff", "clean", "short"))["result"].startswith("short ends after 60 steps")
    assert recorded.report("diff", "--steps", "60", "clean", "short")["verdict"] == "reproducible"


def test_a_killed_run_is_readable_up_to_its_last_whole_step(recorded):
    recorded.record("killed", "train.py", FAULT="kill")
    with open(recorded.folder / "killed", "ab") as file:
        file.write(b"half a frame")
    report = recorded.report("diff", "clean", "killed")
    assert report["verdict"] == "inconclusive" and "killed" in report["reason"] and "first 37 steps" in report["reason"]
    assert recorded.report("diff", "--steps", "37", "clean", "killed")["verdict"] == "reproducible"
    assert recorded.report("diff", "--steps", "38", "clean", "killed")["verdict"] == "inconclusive"


@sweep
def test_kills_at_random_moments(project):
    project.write("train.py", "import os, samebits\nwhile True:\n    samebits.step()\n    os.write(1, b'.')")
    delays = random.Random(0)
    for _ in range(12):
        process = project.start("record", "--force", "-o", "file", "train.py")
        process.stdout.read(1)
        time.sleep(delays.random() / 10)
        process.send_signal(signal.SIGKILL)
        done = 1 + len(process.stdout.read())
        process.communicate()
        assert SbrRecording(str(project.folder / "file")).steps() in (done, done + 1)


def test_the_thread_count_is_blamed_and_portable_kernels_cure_it(project):
    name = project.copy("sensor_calibration.py")
    for threads in "12":
        project.record(threads, name, OMP_NUM_THREADS=threads)
    assert causes(project.report("diff", "1", "2")) == ["thread-count"]
    project.record("portable", "--portable", name, OMP_NUM_THREADS="1")
    report = project.report("verify", "portable", name)
    assert report["verdict"] == "reproducible" and "threads/PyTorch" in [each["name"] for each in report["changes"]]


CHANGING = """
    import numpy as np, torch
    x = torch.from_numpy(np.load("data.npy"))
    y = torch.softmax(x, 1)  # softmax
    print((y * 2).tolist())  # scale
"""


def test_code_data_libraries_and_the_instruction_set_are_told_apart(project):
    def attempt(**env):
        project.record("b", "--force", "--detail", "ops", "train.py", **env)
        report = project.report("diff", "a", "b")
        return causes(report), first(report)["line"]

    project.write("train.py", CHANGING)
    project.python("-c", "import numpy as np; np.save('data.npy', np.random.default_rng(0).random((9, 99), 'f'))")
    project.record("a", "--detail", "ops", "train.py")
    project.write("train.py", CHANGING.replace("* 2", "* 3"))
    assert attempt() == (["code-change"], 4)
    assert "samebits compare OLD NEW" in project.report("diff", "a", "b")["findings"][0]["fix"]
    assert attempt(ATEN_CPU_CAPABILITY="default") == (["instruction-set"], 3)
    project.write("train.py", CHANGING)
    project.python("-c", "import numpy as np; np.save('data.npy', np.load('data.npy')[::-1])")
    assert attempt() == (["data-change"], 2)

    project.write("train.py", "import library, torch\nprint(torch.tensor(library.SCALE).item())")
    for file, version in (("a", 1), ("b", 22)):
        library = project.write("site-packages/library.py", f"__version__ = '{version}'\nSCALE = {version}")
        project.record(file, "--force", "train.py", PYTHONPATH=str(library.parent))
    report = project.report("diff", "a", "b")
    assert causes(report) == ["library-version"] and "library was 1 and is 22" in report["findings"][0]["evidence"]


def test_ranks_share_one_file_and_the_rank_where_it_began_is_named(project):
    project.write(
        "train.py",
        """
        import os, torch
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        torch.manual_seed(rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(20):
            x = torch.randn(8, 4)
            if os.getenv("FAULT") and (rank, step) == (1, 7):
                x[0, 0] += 1  # fault
            model(x).square().mean().backward()
            optimizer.step()
        torch.distributed.destroy_process_group()
        """,
    )
    command = ["--", "torchrun", "--standalone", "--nproc-per-node", "2", "train.py"]
    project.record("a", "--detail", "ops", *command)
    assert project.report("verify", "a", *command)["verdict"] == "reproducible"
    found = first(project.report("verify", "a", *command, env={"FAULT": "1"}))
    assert (found["rank"], found["step"], found["line"]) == (1, 7, project.line("train.py", "# fault"))


def test_what_goes_into_the_file_and_what_never_does(project):
    for name, text in {"data.csv": "1,2", ".env": "SECRET=a", "hf_token.txt": "b", "tokens.txt": "c"}.items():
        project.write(name, text)
    project.write(
        "train.py",
        """
        import pathlib, sys, torch, samebits
        for path in ("data.csv", ".env", "hf_token.txt", "tokens.txt"):
            pathlib.Path(path).read_text()
        pathlib.Path("scratch.txt").write_text("d"); pathlib.Path("scratch.txt").read_text()
        samebits.watch("text", "PRIVATE text")
        samebits.watch("tensor", torch.full((64,), 1234.5678))
        samebits.watch("number", 0.25)
        print(sys.stdin.read())
        sys.exit(3)
        """,
    )
    arguments = ["--api-key", "PRIVATE", "--lr", "0.1"]
    done = project.samebits("record", "-o", "file", "train.py", *arguments, env={"MY_KEY": "PRIVATE"}, input="input")
    assert (done.returncode, done.stdout, done.stderr) == (3, "input\n", "")
    content, recording = (project.folder / "file").read_bytes(), SbrRecording(str(project.folder / "file"))
    for secret in (b"PRIVATE", b"MY_KEY", b"1234.56", bytes.fromhex("2b529a44"), os.fsencode(project.folder)):
        assert secret not in content
    assert b"0.25" in content and recording.run["command"] == ["train.py", "--api-key", "***", "--lr", "0.1"]
    assert set(recording.files) == {("source", "train.py"), ("data", "data.csv"), ("data", "tokens.txt")}
    assert {"processor/model", "library/torch", "library/numpy", "threads/PyTorch"} <= set(recording.conditions)
    assert "failed" in project.report("diff", "file", "file")["reason"]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("--token abc --hf_token=abc -p 1", "--token *** --hf_token=*** -p 1"),
        ("logger.api_key=abc WANDB_API_KEY=abc --password -abc", "logger.api_key=*** WANDB_API_KEY=*** --password ***"),
        ("hf_abcdefghijklmnop sk-proj-abcdefghijklmn 0123456789abcdef0123456789", "*** *** ***"),
        ("https://me:abc@host/x https://host/x?sig=abc", "https://***@host/x https://host/x?***"),
        ("-c 'run --secret abc; x' 'Authorization: Bearer abc'", "-c 'run --secret ***; x' 'Authorization: ***'"),
        (json.dumps(json.dumps({"apiKey": "abc"})), """'{"apiKey": ***}'"""),
        ("--accesstoken x mysql://u:p/q@h/db", "--accesstoken *** mysql://***@h/db"),
        (f"--aws {'abXYZ/cd1+' * 4}", "--aws ***"),
        ("--model Qwen2ForSequenceClassification", None),
        ("--max-tokens 9 --tokenizer gpt2 --auth --fast runs/2026-01-01_12-00-00 Qwen/Qwen2.5-0.5B-Instruct", None),
    ],
)
def test_masking(given, kept):
    assert masked(shlex.split(given)) == shlex.split(kept or given)


def test_no_file_is_lost(project):
    project.write("old", "precious")
    project.write("train.py", "")
    for arguments, message in [
        (["-o", "old"], "old exists; to replace it, add --force"),
        (["-o", "train.py", "--force"], "part of the command"),
        (["-o", "no/folder"], "cannot write no/folder"),
        (["-o", ".", "--force"], "is a folder"),
        (["-o", "old", "--force", "--op-steps", "9:3"], "neither a step"),
    ]:
        before, done = project.snapshot(), project.samebits("record", *arguments, "train.py")
        assert done.returncode == 2 and message in done.stderr and project.snapshot() == before
    project.record("old", "--force", "train.py")
    assert "holds no result" in project.report("diff", "old", "old")["reason"]


def test_a_full_disk_stops_the_recording_and_not_the_program(project):
    project.write(
        "train.py",
        """
        import resource, samebits
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for _ in range(1000):
            samebits.step()
        print("done")
        """,
    )
    done = project.record("file", "train.py")
    assert done.stdout == "done\n" and done.stderr.count("the recording stops here") == 1
    assert "steps agree" in project.report("diff", "file", "file")["reason"]


def test_recording_changes_no_bit_and_seeds_nothing(recorded):
    assert recorded.python("train.py").stdout.strip() == recorded.final_fingerprint
    for file in ("u1", "u2"):
        recorded.record(file, recorded.copy("tile_segmenter.py"))
    assert causes(recorded.report("diff", "u1", "u2")) == ["unknown"]


def test_a_loop_without_steps_that_ends_early_and_a_renamed_layer(project):
    source = """
        import os, torch
        torch.manual_seed(0)
        model, x = torch.nn.Sequential(), torch.ones(3)
        model.add_module(os.environ.get("NAME", "old"), torch.nn.Linear(3, 3))
        for _ in range(int(os.environ.get("TURNS", 3))):
            x = model(x * float(os.environ.get("FACTOR", 1)))  # here
    """
    project.write("train.py", source)
    for name, env in {"a": {}, "short": {"TURNS": "1"}, "renamed": {"NAME": "new", "FACTOR": "2"}}.items():
        project.record(name, "--detail=ops", "train.py", **env)
    assert "has 3 such results, and the other 1" in first(project.report("diff", "a", "short"))["result"]
    found = first(project.report("diff", "a", "renamed"))
    assert found["op"] == "aten.mul.Tensor" and "([1.0] and [2.0])" in found["detail"]
