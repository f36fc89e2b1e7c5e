"""`samebits run`: what it pins, what it leaves alone, and that it is otherwise like plain Python."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from samebits.plan import Pins

sweep = pytest.mark.sweep


def run(project, *arguments, status=0, **options):
    done = project.samebits("run", *arguments, **options)
    assert done.returncode == status, done.stderr
    return done


def lines(done):
    """Of programs that print a name and a value on each line, from any process."""
    pairs = [line.split(" ", 1) for line in done.stdout.splitlines()]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def all_differ(values):
    values = list(values)
    return len(set(values)) == len(values) > 1


GENERATORS = """
    import concurrent.futures, multiprocessing, os, random, subprocess, sys, threading
    import numpy as np

    def draws():
        random_again = random.Random(1); random_again.seed()
        return dict(random=random.random(), numpy=np.random.rand(), Random=random.Random().random(),
                    again=random_again.random(), rng=np.random.default_rng().random(),
                    rng2=np.random.default_rng().random(), legacy=np.random.RandomState().rand())

    def show(who):
        os.write(1, "".join(f"{who}.{name} {value}\\n" for name, value in draws().items()).encode())

    if __name__ == "__main__" and sys.argv[1:]:
        show(sys.argv[1])
    elif __name__ == "__main__":
        show("main")
        (thread := threading.Thread(target=show, args=["thread"])).start(); thread.join()
        for method in ("fork", "spawn", "forkserver"):
            for number in range(2):
                child = multiprocessing.get_context(method).Process(target=show, args=[f"{method}{number}"])
                child.start(); child.join()
        with multiprocessing.get_context("fork").Pool(3) as pool:
            pool.map(show, [f"task{number}" for number in range(6)], chunksize=1)
        with concurrent.futures.ProcessPoolExecutor(2) as pool:
            list(pool.map(show, ["future0", "future1", "future2"]))
        subprocess.run([sys.executable, __file__, "child"], check=True)
        subprocess.run([sys.executable, __file__, "bare"], check=True, env={})
        os.system(f"python {__file__} system0; python {__file__} system1")
        os.system(f"python {__file__} system2")
"""


def test_every_generator_in_every_child_has_a_stream_of_its_own(project):
    project.write("train.py", GENERATORS)
    first = lines(run(project, "train.py"))
    assert len(first) == 7 * 22
    assert all_differ(first.values())
    assert lines(run(project, "train.py")) == first
    assert not set(lines(run(project, "--seed", "1", "train.py")).values()) & set(first.values())


def test_the_streams_ignore_the_path_the_lines_and_the_launcher(project):
    project.write("train.py", GENERATORS)
    project.write("moved/other.py", "\n    # A comment." + GENERATORS)
    project.write("go.sh", "python -c 'import random; random.Random()'; PYTHONPATH=src python train.py x")
    printed = [run(project, *target).stdout for target in (["train.py", "x"], ["moved/other.py", "x"])]
    assert printed[0] == printed[1] == run(project, "--", "sh", "go.sh").stdout


def test_each_job_of_a_shell_script_runs_as_it_would_alone(project):
    project.write(
        "train.py", "import random, sys\nprint(random.random(), random.Random().random(), flush=True)\ninput()"
    )
    alone = run(project, "train.py", input="\n").stdout
    done = run(project, "--", "sh", "-c", "echo | python train.py; echo | python train.py")
    assert (done.stdout, done.stderr) == (alone * 2, "")
    # The first waits for input until the second has printed.
    script = "mkfifo pipe; python train.py <>pipe | (read line; echo | python train.py; echo >pipe)"
    assert "side by side with the same seeds" in run(project, "--", "sh", "-c", script).stderr


def test_generators_in_the_initializer_of_a_pool(project):
    project.write(
        "train.py",
        """
        import multiprocessing, random, numpy as np
        def start():
            global rng
            random.seed(); np.random.seed(); np.random.RandomState(0)
            rng = np.random.default_rng()  # private
        def task(_):
            return random.random(), np.random.rand(), rng.random()
        for workers in (1, 3):
            with multiprocessing.get_context("fork").Pool(workers, start) as pool:
                print(*pool.map(task, range(6), chunksize=1)[-1])
        """,
    )
    runs = [run(project, "train.py") for _ in range(2)]
    values = [done.stdout.split() for done in runs]
    assert [a == b for a, b in zip(*values, strict=True)] == [True, True, False] * 2
    [told] = runs[0].stderr.splitlines()
    assert told.startswith(f"samebits: train.py:{project.line('train.py', '# private')}: a pool's worker")


def test_a_program_that_restarts_itself_keeps_its_seed(project):
    project.write(
        "train.py",
        """
        import os, random, sys
        print(random.random(), random.Random().random(), flush=True)
        if not sys.argv[1:]:
            os.execv(sys.executable, [sys.executable, __file__, "again"])
        """,
    )
    before, after = run(project, "train.py").stdout.splitlines()
    assert before == after


def test_the_seed_acts_as_the_usual_snippet_and_the_programs_own_wins(project):
    project.write(
        "train.py",
        """
        import multiprocessing, random, sys
        import numpy as np, torch
        if sys.argv[1:]:
            random.seed(5); np.random.seed(5); torch.manual_seed(5)
        print(random.random(), np.random.rand(), torch.rand(1).item(), np.random.default_rng(3).random(), flush=True)
        if sys.argv[1:]:
            child = multiprocessing.get_context("fork").Process(target=lambda: print(np.random.rand(), torch.rand(1)))
            child.start(); child.join()
        """,
    )
    plain = project.python("train.py", "seeded").stdout
    assert run(project, "--seed", "9", "train.py", "seeded").stdout == plain
    assert run(project, "--seed", "5", "train.py").stdout == plain.splitlines(keepends=True)[0]


RANKS = """
    import os, random, sys
    import numpy as np, torch
    from torch.utils.data import DataLoader

    class Noise(torch.utils.data.Dataset):
        def __len__(self): return 2
        def __getitem__(self, i):
            return [random.random(), np.random.rand(), torch.rand(1).item(), np.random.default_rng().random()]

    def main(rank, store=None):
        if store:
            torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
        found = {"global": [random.random(), np.random.rand(), torch.rand(1).item()],
                 "private": [np.random.default_rng().random(), torch.Generator().seed()]}
        loader = DataLoader(Noise(), num_workers=2, multiprocessing_context="fork")
        found["loaded"] = [x.item() for epoch in range(2) for batch in loader for x in batch]
        os.write(1, "".join(f"{name}{rank} {value}\\n" for name, value in found.items()).encode())

    if __name__ == "__main__":
        if "RANK" in os.environ:
            main(int(os.environ["RANK"]))
        else:
            torch.multiprocessing.spawn(main, (os.path.abspath("store"),), nprocs=2)
"""
TORCHRUN = ["--", "torchrun", "--standalone", "--nproc-per-node", "2", "train.py"]


@pytest.mark.parametrize("target", [TORCHRUN, pytest.param(["train.py"], marks=sweep)], ids=["torchrun", "spawn"])
def test_ranks_start_equal_and_nothing_else_of_theirs_repeats(project, target):
    project.write("train.py", RANKS)
    found = lines(run(project, *target))
    assert found["global0"] == found["global1"]
    assert all_differ(x for name, text in found.items() if name != "global1" for x in json.loads(text))


def test_seed_per_rank(project):
    project.write("train.py", RANKS)
    found = lines(run(project, "--seed-per-rank", *TORCHRUN))
    assert all_differ(x for text in found.values() for x in json.loads(text))
    assert lines(run(project, "--seed-per-rank", *TORCHRUN)) == found


@pytest.mark.parametrize("variable", ["RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "LOCAL_RANK"])
def test_ranks_that_are_started_apart(project, variable):
    project.write("train.py", "import random\nprint(random.random(), random.Random().random())")
    shared, apart = (
        [run(project, *options, "train.py", env={variable: rank}).stdout.split() for rank in "01"]
        for options in ([], ["--seed-per-rank"])
    )
    assert shared[0][0] == shared[1][0] and shared[0][1] != shared[1][1]
    assert all_differ(apart[0] + apart[1])


def test_secrets_and_the_clock_stay_real(project):
    library = project.write("site-packages/cache_names.py", "import random\nnames = random.Random()")
    project.write(
        "train.py",
        """
        import multiprocessing, os, random, secrets, ssl, tempfile, time, uuid, datetime
        import cache_names
        for value in (os.urandom(16), secrets.token_hex(), uuid.uuid4(), uuid.uuid1(), tempfile.mktemp(),
                      random.SystemRandom().random(), ssl.RAND_bytes(16), cache_names.names.random(),
                      bytes(multiprocessing.current_process().authkey), os.getpid(), datetime.datetime.now()):
            print(repr(value))
        open("stamp", "w").close()
        assert abs(time.time() - os.stat("stamp").st_mtime) < 600
        assert {type(f).__name__ for f in (time.time, time.monotonic, os.urandom)} == {"builtin_function_or_method"}
        """,
    )
    first, second = (run(project, "train.py", env={"PYTHONPATH": str(library.parent)}).stdout for _ in range(2))
    assert all_differ((first + second).splitlines())


def test_listings_are_sorted_and_the_hash_seed_is_fixed(project):
    for name in "qwertzuiop":
        project.write(f"data/{name}", "")
    project.write(
        "train.py",
        """
        import glob, os, pathlib
        with os.scandir("data") as entries:
            scanned = [entry.name for entry in entries if entry.is_file()]
        for found in (os.listdir("data"), scanned, glob.glob("data/*"), next(os.walk("data"))[2],
                      pathlib.Path("data").iterdir(), pathlib.Path("data").glob("*")):
            print("".join(os.path.basename(name) for name in found))
        print(hash("text"))
        """,
    )
    *listings, hashed = run(project, "train.py").stdout.split()
    assert listings == ["eiopqrtuwz"] * 6 != project.python("train.py").stdout.split()[:6]
    assert run(project, "--seed", "4", "train.py").stdout.split()[-1] == hashed
    assert run(project, "train.py", env={"PYTHONHASHSEED": "8"}).stdout.split()[-1] != hashed


def test_memory_switches_and_conflicts(project):
    project.write(
        "train.py",
        """
        import os, resource
        import numpy as np, torch
        cudnn = torch.backends.cudnn

        for make in (lambda: torch.empty(999), lambda: torch.Tensor(999), lambda: torch.FloatTensor(999),
                     lambda: torch.ones(1).new_empty(999), lambda: torch.empty_like(torch.zeros(999)),
                     lambda: torch.zeros(1).resize_(999), lambda: np.empty(999, "f"), lambda: torch.empty(20_000_001)):
            for _ in range(20):
                litter = [torch.full((999,), 7.0), np.full(999, 7, "f")]; del litter
                assert not make().any()
        assert torch.ones(3).resize_(5).tolist() == [1, 1, 1, 0, 0]

        @torch.jit.script
        def scripted(x):
            return torch.empty(2, 3).fill_(1) + torch.empty_like(x, dtype=torch.int64).fill_(2)

        class Subclass(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                return "seen" if func is torch.empty_like else super().__torch_function__(func, types, args, kwargs)

        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                return func is torch.empty and func(*args, **kwargs or {}).tolist()

        assert scripted(torch.ones(3)).sum() == 18 and torch.empty_like(Subclass([1])) == "seen"
        with Mode():
            assert torch.empty(2) == [0, 0]
        with torch.device("meta"):
            assert torch.empty(2).is_meta

        before, reserved = resource.getrusage(0).ru_maxrss, torch.empty(1 << 29)
        assert resource.getrusage(0).ru_maxrss - before < 200_000

        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.is_deterministic_algorithms_warn_only_enabled()
        assert cudnn.deterministic and not (cudnn.benchmark or cudnn.allow_tf32)
        assert [os.environ[name] for name in ("CUBLAS_WORKSPACE_CONFIG", "NCCL_ALGO")] == [":4096:8", "Tree"]
        assert torch.get_num_threads() == 3

        cudnn.benchmark = False
        cudnn.benchmark = True  # benchmark
        torch.backends.fp32_precision = "tf32"  # tf32
        torch.use_deterministic_algorithms(False)  # off
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":0:0"  # cublas
        torch.set_num_threads(1)  # threads
        assert torch.utils.data.DataLoader([1], in_order=False).in_order  # loader
        assert cudnn.benchmark and cudnn.allow_tf32 and not torch.are_deterministic_algorithms_enabled()
        """,
    )
    told = run(project, "--threads", "3", "train.py", env={"NCCL_ALGO": "Tree"}).stderr.splitlines()
    told = [line for line in told if line.startswith("samebits: ")]
    assert told[0] == "samebits: --threads 3 replaces OMP_NUM_THREADS=2"
    assert told[1] == "samebits: NCCL_ALGO=Tree stands, though repeatable runs call for Ring"
    markers = ["# benchmark", "# tf32", "# off", "# cublas", "# threads", "# loader"]
    assert [line.split(": ")[1] for line in told[2:]] == [f"train.py:{project.line('train.py', m)}" for m in markers]


def test_a_conflict_is_told_once_for_all_processes(project):
    project.write("train.py", "import os\nos.system('python -c pass')")
    assert len(run(project, "train.py", env={"PYTHONHASHSEED": "random"}).stderr.splitlines()) == 1


def test_an_op_without_a_deterministic_version(project):
    project.write("train.py", "import torch\nprint(torch.zeros(2).put_(torch.tensor([0]), torch.ones(1)))")
    process = project.start("run", "train.py")
    assert "does not have a deterministic implementation" in process.communicate()[1] and process.returncode == 1
    assert "does not have a deterministic implementation" in run(project, "--warn-only", "train.py").stderr


def test_the_results_of_portable_kernels_are_not_zeroed_first(project):
    source = """
        import ctypes, torch
        x, filled = torch.ones(99, 99), []
        ctypes.memset = lambda start, value, size: filled.append(size)
        (x @ x + x).softmax(1).sum(0), torch.empty(7)
        print(filled)
    """
    project.write("train.py", source)
    assert project.samebits("run", "--portable", "train.py").stdout == "[28]\n"


def test_portable_reaches_spawned_children(project):
    project.write(
        "train.py",
        """
        import multiprocessing, sys, torch, samebits

        def refuses():
            try:
                torch.special.airy_ai(torch.ones(4))
            except samebits.NotPortableError:
                sys.exit(7)

        if __name__ == "__main__":
            (child := multiprocessing.get_context("spawn").Process(target=refuses)).start(); child.join()
            print(child.exitcode)
            refuses()
        """,
    )
    assert run(project, "--portable", "train.py", status=7).stdout == "7\n"


def test_streams_arguments_and_the_status_pass_through(project):
    project.write(
        "train.py",
        """
        import sys
        print(sys.argv, __name__, sys.path, sys.stdin.read(), "torch" in sys.modules)
        print("warning", file=sys.stderr)
        sys.exit(42)
        """,
    )
    done = run(project, "train.py", "--seed", "-h", input="text", status=42)
    command = [sys.executable, "train.py", "--seed", "-h"]
    plain = subprocess.run(
        command, cwd=project.folder, env=project.environment, input="text", text=True, capture_output=True
    )
    assert (done.stdout, done.stderr) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGKILL])
def test_signals_reach_the_program(project, number):
    project.write(
        "train.py",
        """
        import signal, sys
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted := {signal.SIGINT, signal.SIGUSR1})
        print(flush=True)
        sys.exit(100 + signal.sigwait(wanted))
        """,
    )
    process = project.start("run", "train.py")
    process.stdout.readline()
    process.send_signal(number)
    process.communicate()
    assert process.returncode == (100 + number if number in (signal.SIGINT, signal.SIGUSR1) else -number)


def test_a_pipe_breaks_as_usual(project):
    assert run(project, "--", "sh", "-c", "yes | head -1").stderr == ""


def test_python_that_cannot_be_reached_is_named(project):
    assert "-E, -I or -S" in run(project, "--", "python", "-I", "-c", "pass", status=2).stderr
    project.write("train.py", "import subprocess, sys\nsubprocess.run([sys.executable, '-I', '-c', 'pass'])")
    assert run(project, "train.py").stderr.startswith("samebits: train.py:2: this starts Python with -E")


def test_a_home_that_cannot_be_written(project):
    project.write("train.py", "import random\nprint(random.random(), random.Random().random())")
    assert run(project, "train.py", env={"SAMEBITS_HOME": os.devnull}).stdout == run(project, "train.py").stdout


def test_a_pinned_check_runs_the_program_as_run_does(project):
    project.write("train.py", GENERATORS)
    checked, _ = project.trial("train.py", pins=Pins(seed=3), default=1)
    assert sorted(checked.splitlines()) == sorted(run(project, "--seed", "3", "train.py").stdout.splitlines())


def test_a_pinned_check_still_finds_what_run_cannot_pin(project):
    report = project.check("--pinned", project.copy("series_forecaster.py"))
    [finding] = report["findings"]
    assert finding["cause"] == "clock" and "samebits run" not in finding["fix"]


def test_checking_the_run_command_itself(project):
    assert project.check("--", "samebits", "run", project.copy("tagger_vocab.py"))["verdict"] == "reproducible"


@pytest.mark.skipif("GenuineIntel" not in Path("/proc/cpuinfo").read_text(), reason="only Intel's have the race")
def test_the_race_at_mkls_first_call_is_ruled_out_and_a_check_says_so(project):
    """It cannot be forced. On a Xeon with AVX-512, about one child in fifty has it under plain Python."""
    project.write(
        "first.py",
        """
        import os, sys, torch
        for _ in range(int(sys.argv[1])):
            if not (child := os.fork()):
                x = torch.rand(256, 256)
                (x @ x).sum()
                os._exit(not x.sqrt().equal(x.sqrt()))
            assert os.waitpid(child, 0)[1] == 0
        print(torch.ones(3).sum().item())
        """,
    )
    assert project.samebits("run", "first.py", "200", env={"OMP_WAIT_POLICY": "ACTIVE"}).returncode == 0
    assert "a race in MKL" in project.samebits("check", "first.py", "0").stdout
    assert "MKL" not in project.samebits("check", "--pinned", "first.py", "0").stdout
