"""Under the probe, a program behaves as under plain Python and computes the same bits."""

import json
import subprocess

import pytest

WHO_AM_I = """
import json, os, pickle, sys, time

class Timer:
    clock = time.time

assert Timer().clock() > 0 and pickle.loads(pickle.dumps(time.time))() > 0
assert type(pickle.loads(pickle.dumps(Timer()))) is Timer
print(json.dumps({
    "argv": sys.argv, "name": __name__, "file": __file__, "path": sys.path, "package": __package__,
    "globals": sorted(globals()), "hash seed": os.environ.get("PYTHONHASHSEED"), "cwd": os.getcwd(),
    "heavy": [name for name in ("torch", "numpy") if name in sys.modules],
    "customized": getattr(sys, "customized", None),
}))
"""


@pytest.mark.parametrize("target", [["app/main.py"], ["-m", "app.main"]])
def test_the_program_sees_what_plain_python_shows_it(project, target):
    project.write("app/main.py", WHO_AM_I)
    project.write("site/sitecustomize.py", "import sys\nsys.customized = True")
    project.environment["PYTHONPATH"] = str(project.folder / "site")
    arguments = [*target, "--json", "--runs", "two words", "--", "-m"]
    plain = json.loads(project.python(*arguments).stdout)
    assert plain["customized"]
    assert json.loads(project.check(*arguments)["output"]) == plain


def test_a_traceback_has_none_of_our_frames(project):
    project.write("train.py", "import os\ndef main():\n    os.urandom(-1)\nmain()")
    with pytest.raises(subprocess.CalledProcessError) as plain:
        project.python("train.py")
    assert project.check("train.py")["output"] == plain.value.stderr.strip()


def test_every_run_gets_the_same_standard_input(project):
    project.write(
        "train.py", "import sys, torch\nprint(torch.tensor(len(sys.stdin.read())).item() == 200_000 or 1 / 0)"
    )
    assert project.check("train.py", input="x" * 200_000)["verdict"] == "reproducible"


def test_a_shell_script_that_sets_its_own_pythonpath_is_still_observed(project):
    project.write("src/helper.py", "import samebits\nVALUE = 1")
    project.write("job.py", "import helper, time\ntime.time()\nprint('seen')")
    project.write("run.sh", "PYTHONPATH=src python job.py")
    report = project.check("--", "sh", "run.sh")
    assert ("no result" in report["reason"], report["output"]) == (True, "seen")


DIGEST = """
import hashlib
print(hashlib.sha256(b"".join(p.detach().float().numpy().tobytes() for p in model.parameters())).hexdigest())
"""

FEATURES = """
import copy, pickle, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
with torch.device("meta"):
    assert torch.empty(2).is_meta and nn.Linear(2, 2).weight.is_meta
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
model = nn.Sequential(nn.Embedding(9, 16), encoder, nn.LazyLinear(3))
tokens = torch.randint(9, (4, 5))
model(tokens)
optimizers = [torch.optim.AdamW(model.parameters(), fused=True), torch.optim.SGD(model.parameters(), foreach=True)]
for step in range(4):
    with torch.autocast("cpu"):
        loss = checkpoint(model, tokens, use_reentrant=False).float().prod(-1).mean()
    loss.backward()
    optimizers[step % 2].step()
    model.zero_grad()
with torch.inference_mode():
    print(model.eval()(tokens).sum().item().hex(), torch.empty(2).fill_(1).numpy())
linear = nn.Linear(3, 3)
print(torch.jit.script(linear)(torch.ones(3)), torch.jit.trace(linear, torch.ones(3))(torch.ones(3)))
print(torch.fx.symbolic_trace(nn.Sequential(linear))(torch.ones(3)), torch.vmap(linear)(torch.ones(2, 3)))
print(torch.func.grad(lambda x: linear(x).sum())(torch.ones(3)), torch.eye(2).to_sparse(), torch.FloatTensor([1]))
torch.utils.swap_tensors(linear.bias, nn.Parameter(torch.zeros(3)))
assert pickle.loads(pickle.dumps(copy.deepcopy(linear))).bias.sum() == 0
"""


def test_training_features_give_the_plain_bits(project):
    project.write("train.py", FEATURES + DIGEST)
    printed, recording = project.trial("train.py", default=1)
    assert printed == project.python("train.py").stdout
    assert recording.steps() == 4
    _, recording = project.trial("train.py", ops=True)
    phases = {op.name: op.phase for op in recording.ops() if op.outputs and all(digest for _, digest in op.outputs)}
    assert phases["aten._fused_adamw_.default"] == phases["aten._foreach_add_.List"] == "optimizer"
    assert phases["aten.embedding_dense_backward.default"] == "backward"


COMPILED = """
import random, torch
from torch._dynamo.utils import counters

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Dropout(0.2))

    def forward(self, x):
        scratch = torch.empty(4, 8)
        scratch[:] = x
        return self.body(scratch).sin()

@torch.compile(backend=BACKEND)
def loss_of(y):
    print(y.sum().item() > 0)
    return y.square().mean()

torch.manual_seed(0)
model = Net()
compiled = torch.compile(model, fullgraph=True, backend=BACKEND)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    loss_of(compiled(torch.ones(4, 8))).backward()
    optimizer.step()
print(dict(counters["stats"]))
"""


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_torch_compile_builds_the_same_graphs(project, backend):
    project.write("train.py", COMPILED.replace("BACKEND", repr(backend)) + DIGEST)
    plain = project.python("train.py").stdout
    assert "unique_graphs" in plain
    for plan in ({"default": 1}, {"ops": True}):
        printed, recording = project.trial("train.py", **plan)
        assert printed == plain
        assert recording.steps() == 3


def test_the_compiler_takes_a_substitute_for_a_function_that_we_wrap(project):
    source = """
        import os, torch

        @torch.compiler.substitute_in_graph(os.listdir, skip_signature_check=True)
        def listdir(path):
            return ["a", "b", "c"]

        print(torch.compile(lambda x: x * len(os.listdir(".")), backend="eager", fullgraph=True)(torch.ones(())))
    """
    project.write("train.py", source)
    assert project.samebits("run", "train.py").stdout == project.python("train.py").stdout == "tensor(3.)\n"


def test_a_fault_inside_a_compiled_region(project):
    project.write(
        "train.py", COMPILED.replace("BACKEND", "'inductor'").replace("optimizer =", "torch.seed()\noptimizer =")
    )
    [finding] = project.check("train.py")["findings"]
    assert (finding["proved"], finding["origin"]["line"]) == (True, project.line("train.py", "torch.seed()"))
    assert finding["first_difference"]["op"] == "torch.compile region"


LIGHTNING = """
import lightning, numpy as np, torch

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 1))

    def training_step(self, batch, _):
        loss = self.net(batch * np.random.default_rng(SEED).random()).square().mean()  # origin
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

lightning.seed_everything(0)
saver = lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss")
trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=[saver])
trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(16, 4), 4, shuffle=True))
"""


def test_a_clean_lightning_program(project):
    project.write("train.py", LIGHTNING.replace("SEED", "0"))
    before = project.snapshot()
    report = project.check("train.py")
    assert (report["verdict"], report["runs"]) == ("reproducible", 2)
    assert project.snapshot() == before


def test_a_faulty_lightning_program(project):
    project.write("train.py", LIGHTNING.replace("SEED", ""))
    [finding] = project.check("train.py")["findings"]
    assert (finding["cause"], finding["origin"]["line"]) == ("unseeded-rng", project.line("train.py", "# origin"))


def test_distributed_data_parallel_with_steps(project):
    project.write(
        "train.py",
        """
        import torch
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(torch.distributed.get_rank())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
        optimizer = torch.optim.Adam(model.parameters())
        while True:
            model(torch.randn(8, 4)).square().sum().backward()
            optimizer.step()
        """,
    )
    launcher = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py")
    report = project.check("--steps", "3", "--", *launcher)
    assert (report["verdict"], report["runs"]) == ("reproducible", 2)
