"""Causes inside real libraries: the cause, the line where the user can act, and advice that is shown to work."""

import sys
from typing import NamedTuple

import pytest
from support import swept

START = "import random\nimport numpy as np, torch\nrandom.seed(0), np.random.seed(0), torch.manual_seed(0)\n"
END = "\nprint(torch.tensor(data).tolist())\n"


class Program(NamedTuple):
    """It leaves numbers in `data`. A comment marks the line to be found."""

    source: str
    cause: str
    #: What the explanation and the fix must say.
    words: tuple[str, ...]
    #: The replacement in the source that the fix asks for.
    cure: tuple[str, str] | None = None
    proved: bool = True


PROGRAMS = {
    "numba": Program(
        """
import numba

@numba.njit
def jitter(x):
    return x + np.random.normal(0, 0.1, x.shape)

data = jitter(np.ones(8))  # origin
""",
        "unseeded-rng",
        ("jitter() of numba", "inside a compiled function"),
        ("    return x", "    np.random.seed(0)\n    return x"),
    ),
    "lazy polars": Program(
        """
import polars as pl
visits = pl.LazyFrame({"page": [f"p{n % 90}" for n in range(300)], "seconds": range(300)})
pages = visits.unique("page", keep="first")  # origin
data = pages.collect()["seconds"].to_list()
""",
        "hash-order",
        ("unique() of polars", "maintain_order=True"),
        ('"first"', '"first", maintain_order=True'),
        proved=False,
    ),
    "webdataset": Program(
        """
import webdataset as wds
with wds.TarWriter("rows.tar") as sink:
    for at in range(40):
        sink.write({"__key__": f"{at:03d}", "cls": at})
rows = wds.WebDataset(["rows.tar"], shardshuffle=1, seed=3)
rows = rows.shuffle(30)  # origin
rows = rows.decode()
data = [row["cls"] for row in rows]
""",
        "unseeded-rng",
        ("shuffle() of webdataset", "pass seed="),
        ("shuffle(30)", "shuffle(30, seed=1)"),
    ),
    "optuna": Program(
        """
import optuna
study = optuna.create_study()  # origin
trial = study.ask()
data = [trial.suggest_float("rate", 0, 1)]
""",
        "unseeded-rng",
        ("create_study() of optuna", "TPESampler(seed=0)"),
        ("create_study()", "create_study(sampler=optuna.samplers.TPESampler(seed=0))"),
    ),
    "gymnasium": Program(
        """
import gymnasium
game = gymnasium.make("CartPole-v1")
data, _ = game.reset()  # origin
""",
        "unseeded-rng",
        ("of gymnasium", "pass seed=... to reset()"),
        ("reset()", "reset(seed=1)"),
    ),
    "a part of an object": Program(
        """
import gymnasium
def make():
    game = gymnasium.make("CartPole-v1")  # origin
    return game
games = gymnasium.vector.SyncVectorEnv([make])
data = [games.single_action_space.sample() for _ in range(40)]
""",
        "unseeded-rng",
        ("make() of gymnasium", "call Discrete.seed("),
        ("    return game", "    game.action_space.seed(1)\n    return game"),
    ),
    "native threads": Program(
        """
import pyarrow as pa
days = [pa.table({"user": np.random.randint(0, 30_000, 40_000)}) for _ in range(30)]
events = pa.concat_tables(days)
users = events.group_by("user").aggregate([])  # origin
data = users["user"].to_pylist()
""",
        "scheduling-order",
        ("group_by().aggregate() of pyarrow", "on one thread"),
        ('group_by("user")', 'group_by("user", use_threads=False)'),
    ),
    # Each run is held up in a later trial than the one before, or two could get equally far.
    "a time limit": Program(
        """
import optuna, os, time
def score(trial):
    if trial.number == turn:
        time.sleep(1)
    return trial.suggest_float("rate", 0, 1)
turn = os.read(os.open(os.environ["TURNS"], os.O_RDONLY), 1)[0]
study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
optuna.logging.disable_default_handler()
study.optimize(score, timeout=1)  # origin
data = torch.nn.Tanh()(torch.tensor([trial.value for trial in study.trials])).tolist()
""",
        "clock",
        ("optimize() of optuna", "in place of a time limit"),
        ("timeout=1", "n_trials=20"),
    ),
    # Every microsecond counts here, so the times that are played must be the very ones that the library saw.
    "the times that a library measures": Program(
        """
import optuna
study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
optuna.logging.disable_default_handler()
study.optimize(lambda trial: trial.suggest_float("rate", 0, 1), n_trials=40, timeout=600)  # origin
costs = [trial.value * trial.duration.total_seconds() for trial in study.trials]
data = torch.nn.Tanh()(torch.tensor(costs)).tolist()
""",
        "clock",
        ("optimize() of optuna", "nothing by timings"),
    ),
    "a library's workers": Program(
        """
import time, torchdata.nodes as nodes
def load(at):
    time.sleep(0.001)
    return at
items = nodes.IterableWrapper(range(400))
items = nodes.ParallelMapper(items, load, num_workers=8, in_order=False)  # origin
data = torch.nn.Tanh()(torch.tensor(list(nodes.Loader(items))) / 400).tolist()
""",
        "scheduling-order",
        ("ParallelMapper() of torchdata runs load() on several workers", "keep the order"),
        (", in_order=False", ""),
        proved=False,
    ),
    "a library's pool, and a file between": Program(
        """
import os, time
from tqdm.contrib.concurrent import thread_map
def save(at):
    time.sleep(0.001)
    np.save(f"{at}.npy", sum(random.random() for _ in range(20_000)))
thread_map(save, range(24), max_workers=4, disable=True)  # origin
data = torch.nn.Tanh()(torch.tensor([float(np.load(f"{at}.npy")) % 1 for at in range(24)])).tolist()
""",
        "scheduling-order",
        ("thread_map() of tqdm",),
        ("max_workers=4", "max_workers=1"),
    ),
    "networkx": Program(
        """
import networkx as nx
ring = nx.cycle_graph([f"n{at}" for at in range(200)])
part = list(ring.subgraph(sorted(ring)[:40]).nodes)  # origin
data = [int(node[1:]) for node in part]
""",
        "hash-order",
        ("subgraph() of networkx", "sorting the arguments does not help"),
        ("part = list", "part = sorted"),
    ),
    "a set of the user's in networkx": Program(
        """
import networkx as nx
graph = nx.Graph()
graph.add_nodes_from({f"n{at}" for at in range(40)})  # origin
data = [int(node[1:]) for node in graph]
""",
        "hash-order",
        ("add_nodes_from() of networkx", "sorted(...)"),
        ('{f"n{at}" for at in range(40)}', 'sorted({f"n{at}" for at in range(40)})'),
    ),
    "a seed that is passed on is not the library's": Program(
        """
from sklearn.utils import shuffle
seed = random.Random().randrange(10**6)  # origin
data = shuffle(np.arange(30), random_state=seed)
""",
        "unseeded-rng",
        ("random.Random(seed)",),
    ),
    "a buffer": Program(
        """
model = torch.nn.Sequential(torch.nn.Linear(2, 2, device="meta"))
model[0].register_buffer("scale", torch.ones(2, device="meta"))
model.to_empty(device="cpu")  # origin
model[0].reset_parameters()
data = (model(torch.ones(2)) * model[0].scale).tolist()
""",
        "uninitialized-memory",
        ("nothing fills the buffer `0.scale`", "hides the bug"),
    ),
}


@pytest.fixture(autouse=True)
def turns(project, pipe_with):
    project.environment["TURNS"] = pipe_with("turns", bytes(range(3, 100)))


def only_finding(project, source):
    project.write("train.py", source)
    report = project.check("train.py")
    [finding] = report["findings"]
    assert finding["origin"] == {"file": "train.py", "line": project.line("train.py", "# origin")}
    return finding


@pytest.mark.parametrize(
    "name",
    swept(
        PROGRAMS,
        but=["lazy polars", "webdataset", "a buffer", "a time limit", "the times that a library measures"],
    ),
)
def test_the_cause_the_line_and_the_advice(project, name):
    program = PROGRAMS[name]
    finding = only_finding(project, START + program.source + END)
    assert (finding["cause"], finding["proved"]) == (program.cause, program.proved)
    assert [words for words in program.words if words not in f"{finding['explanation']} {finding['fix']}"] == []


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name, program in PROGRAMS.items() if program.cure])
def test_the_advice_works(project, name):
    program = PROGRAMS[name]
    assert program.source.count(program.cure[0]) == 1
    project.write("train.py", START + program.source.replace(*program.cure) + END)
    assert project.check("train.py")["verdict"] == "reproducible"


@pytest.mark.skipif(sys.platform != "linux", reason="It takes seccomp.")
def test_a_hash_table_in_native_code(project):
    source = """
from tokenizers import Tokenizer, models, trainers
words = ["".join(random.choices("abcdefghij", k=5)) for _ in range(300)]
tokenizer = Tokenizer(models.WordPiece())
tokenizer.train_from_iterator(words, trainers.WordPieceTrainer(vocab_size=200, show_progress=False))  # origin
data = [token for word in words for token in tokenizer.encode(word).ids]
"""
    project.environment["TOKENIZERS_PARALLELISM"] = "false"
    finding = only_finding(project, START + source + END)
    assert (finding["cause"], finding["proved"]) == ("hash-order", True)
    assert "train_from_iterator() of tokenizers" in finding["explanation"]


def test_a_librarys_pool_is_listed_as_not_forced(project):
    source = "from tqdm.contrib.concurrent import thread_map\ndata = thread_map(abs, range(9), max_workers=2)"
    project.write("train.py", START + source + END)
    [line] = project.check("train.py")["not_observed"]
    assert line.startswith("the order of the tasks that tqdm gives to a pool")


#: Each runs until its time is up. The verdict may depend on luck, but what is listed does not.
TIME_LIMITS = {
    "optuna": """
import optuna, time
study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
study.optimize(lambda trial: time.sleep(0.05) or 1.0, n_trials=2, timeout=600)
study.optimize(lambda trial: time.sleep(0.05) or 1.0, timeout=0.2)  # limit
data = [study.best_value]
""",
    "transformers": """
from transformers import GPT2Config, GPT2LMHeadModel
import time
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=9, eos_token_id=None)).eval()
model.register_forward_hook(lambda *_: time.sleep(0.3))
tokens = model.generate(torch.ones(1, 1, dtype=int), max_time=0.2)  # limit
data = tokens.tolist()
""",
    "lightning": """
import lightning, time
class Slow(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def training_step(self, batch):
        time.sleep(2)
        return self.weight.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
trainer = lightning.Trainer(max_time={"seconds": 2}, logger=False, enable_checkpointing=False, accelerator="cpu")
trainer.fit(model := Slow(), [0.0] * 9)  # limit
data = model.weight.tolist()
""",
}


@pytest.mark.parametrize("library", swept(TIME_LIMITS, but=["optuna"]))
def test_only_a_time_limit_that_runs_out_is_listed_as_not_forced(project, library):
    project.write("train.py", START + TIME_LIMITS[library] + END)
    [line] = [what for what in project.check("--max-runs=2", "train.py")["not_observed"] if "time limit" in what]
    assert f"the time limit of {library} at train.py:{project.line('train.py', '# limit')}:" in line


@pytest.mark.sweep
def test_one_that_only_changes_the_number_of_steps_is_the_cause(project):
    step = "    torch.nn.Linear(1, 1)(torch.ones(1)).backward()\n    return trial"
    source = PROGRAMS["a time limit"].source.replace("    return trial", step).rpartition("data =")[0]
    assert only_finding(project, START + source)["cause"] == "clock"


@pytest.mark.parametrize("choices", swept([2, 3, 4, 6], but=[3]))
def test_a_default_that_a_library_draws_on_import(project, choices):
    project.write(
        "site-packages/tilt.py",
        f"import random\nrandom.random()\ndef tilt(way=random.randrange({choices})): return [way]",
    )
    project.environment["PYTHONPATH"] = "site-packages"
    finding = only_finding(project, "import tilt\n" + START + "data = tilt.tilt()  # origin" + END)
    assert "the import at train.py:1 drew before there was a seed" in finding["explanation"]


def test_asking_an_empty_tensor_for_its_dtype_reads_nothing(project):
    project.write("train.py", START + "data = np.ones(2, torch.empty([]).numpy().dtype)" + END)
    assert project.check("train.py")["verdict"] == "reproducible"


SEEDS = {
    "an early return": """
        import random, numpy as np, torch as th

        def seed_all(seed=None):
            if seed is None:  # origin
                return
            random.seed(seed), np.random.seed(seed), th.manual_seed(seed)

        seed_all()
        print((th.rand(3) + np.random.rand()).tolist())
    """,
    "a helper under a condition": """
        import random, torch

        def fix_seeds(seed):
            random.seed(seed)

        seed = 0
        if seed > 0:  # origin
            fix_seeds(seed)
        print(torch.tensor(random.random()).item())
    """,
    "a helper that nothing calls": """
        import torch

        def set_seed(seed):  # origin
            torch.manual_seed(seed)

        print(torch.rand(3).tolist())
    """,
    "the seeding of something else is no excuse": """
        import random, torch

        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(0)
        if False or not random:
            random.seed(0)
        x = torch.rand(3)  # origin
        if x.numel() > 3:
            torch.manual_seed(0)
        print(x.tolist())
    """,
    "a generator that copies the global seed": """
        import torch

        generator = torch.Generator().manual_seed(torch.initial_seed())  # origin
        print(torch.rand(3, generator=generator).tolist())
    """,
}


@pytest.mark.parametrize("name", swept(SEEDS, but=["a helper that nothing calls"]))
def test_the_origin_is_where_the_seed_is_missing(project, name):
    finding = only_finding(project, SEEDS[name])
    assert (finding["cause"], finding["proved"]) == ("unseeded-rng", True)
