"""The pytest plugin, in suites of their own."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path


def run_pytest(project, *options):
    command = [sys.executable, "-m", "pytest", "-v", "--strict-markers", "-p", "no:hypothesispytest", *options]
    done = subprocess.run(command, cwd=project.folder, env=project.environment, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return re.findall(r"::(\S+) ([A-Z]+)", done.stdout), done.stdout


def test_the_marker(project):
    project.write(
        "test_it.py",
        """
        import collections, time, unittest
        import numpy as np, pytest, torch, samebits
        log = collections.Counter()
        reproducible = pytest.mark.reproducible

        @pytest.fixture(scope="module")
        def data():
            log["module"] += 1
            yield torch.nn.Linear(2, 2)(torch.randn(3, 2)).detach()
            assert False, "a wide teardown"

        @pytest.fixture
        def model(monkeypatch):
            log["made"] += 1
            monkeypatch.setattr(time, "perf_counter", time.perf_counter)
            torch.manual_seed(0)
            yield torch.nn.Linear(2, 1)
            log["freed"] += 1

        @reproducible
        def test_clean(data, model, tmp_path):
            assert not list(tmp_path.iterdir())
            model(data).sum().backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
            torch.save(model.state_dict(), tmp_path / "model.pt")

        def test_counts(data):
            assert log == {"module": 1, "made": 2, "freed": 2}
            assert type(time.perf_counter).__name__ == "builtin_function_or_method"

        @reproducible
        def test_unseeded(model):
            print("once")
            model(torch.tensor(np.random.default_rng().random(2, "f")))

        @reproducible
        def test_no_result(): pass

        @reproducible
        def test_own_failure(): assert 1 == 2

        @reproducible
        def test_second_run_fails():
            log["second"] += 1
            samebits.watch("x", 1)
            assert log["second"] == 1

        @reproducible
        def test_skipped(): pytest.skip()

        @reproducible
        @pytest.mark.xfail(strict=True)
        def test_known(): samebits.watch("x", torch.rand(1))

        @reproducible(run=3)
        def test_misspelt(): pass

        @reproducible(runs=3)
        class TestClass:
            @pytest.mark.parametrize("x", [1])
            def test_fresh_instance(self, x):
                self.count = getattr(self, "count", 0) + x
                samebits.watch("count", self.count)

        @reproducible
        class TestCase(unittest.TestCase):
            def setUp(self): torch.manual_seed(0)
            def test_method(self): samebits.watch("x", torch.rand(1))
            def test_wrong(self): self.assertEqual(1, 2)

        @reproducible
        def test_last(model): model(torch.ones(2))
        """,
    )
    outcomes, output = run_pytest(project)
    assert outcomes == [
        ("test_clean", "PASSED"),
        ("test_counts", "PASSED"),
        ("test_unseeded", "FAILED"),
        ("test_no_result", "FAILED"),
        ("test_own_failure", "FAILED"),
        ("test_second_run_fails", "FAILED"),
        ("test_skipped", "SKIPPED"),
        ("test_known", "XFAIL"),
        ("test_misspelt", "FAILED"),
        ("TestClass::test_fresh_instance[1]", "PASSED"),
        ("TestCase::test_method", "PASSED"),
        ("TestCase::test_wrong", "FAILED"),
        ("test_last", "PASSED"),
        ("test_last", "ERROR"),
    ]
    assert f"unseeded-rng (arguments), proved\n  --> test_it.py:{project.line('test_it.py', 'default_rng')}" in output
    for text in ("showed no result", "assert 1 == 2", "this is run 2", "takes only a number", "a wide teardown"):
        assert text in output
    assert output.count("\nonce\n") == 1


SNAPSHOTS = """
    import os, pytest, torch

    @pytest.mark.parametrize("name", ["a/b", "a:b"])
    def test_two(samebits_snapshot, name):
        samebits_snapshot(name)
        samebits_snapshot({"weight": torch.ones(2), "bias": torch.full((2,), float(os.getenv("BIAS", 0)))}, "model")

    @pytest.mark.reproducible
    def test_with_the_marker(samebits_snapshot):
        samebits_snapshot(torch.arange(3))
"""


def test_snapshots(project):
    project.write("test_it.py", SNAPSHOTS)
    run_pytest(project, "--samebits-update")
    folder = project.folder / "samebits_snapshots/test_it"
    marked, first, second = sorted(folder.iterdir(), key=lambda path: "marker" not in path.name)
    sample = Path(__file__).parent / "samples/snapshot-v1.json"
    assert json.loads(marked.read_text()).keys() == json.loads(sample.read_text()).keys()
    shutil.copy(sample, marked)
    first.write_bytes(first.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert [outcome for _, outcome in run_pytest(project)[0]] == ["PASSED"] * 3

    marked.unlink()
    second.write_text("<<<<<<< HEAD\n")
    before = project.snapshot()
    project.environment["BIAS"] = "-0.0"
    outcomes, output = run_pytest(project, "-p", "no:cacheprovider")
    assert [outcome for _, outcome in outcomes] == ["FAILED"] * 3 and project.snapshot() == before
    for text in ("changed: value['bias']\n", "cannot be read", "has no snapshot '0'; to take it, run pytest --same"):
        assert text in output


def test_a_suite_that_does_not_use_it_imports_nothing_heavy(project):
    project.write(
        "test_it.py",
        """
        import sys
        def test_modules():
            ours = {name for name in sys.modules if name.split(".")[0] in ("samebits", "torch", "rich", "xxhash")}
            assert ours == {"samebits", "samebits.errors", "samebits.marks", "samebits.pytest_plugin"}
        """,
    )
    assert run_pytest(project)[0] == [("test_modules", "PASSED")]
