"""`check --vary resume` and `--vary world-size`, on programs with checkpoint code of their own."""

import shutil
from pathlib import Path

import pytest
from support import swept

sweep = pytest.mark.sweep
EXAMPLE = Path(__file__).parents[1] / "examples/adding_gpt.py"
TORCHRUN = ("--", "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")

PROGRAM = """
    import os, random, sys
    import numpy as np
    import torch
    from torch import nn

    lost = set(sys.argv[1:])
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    x, y, noise = torch.randn(40, 4), torch.randn(40, 1), np.random.default_rng(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    step, position, average = 0, 0, torch.zeros(1, 8)
    if "--resume" in lost or (os.path.exists("last.pt") and "--on-request" not in lost):
        saved = torch.load("last.pt", weights_only=False)  # origin
        step = saved["step"]
        if "buffer" in lost:
            del saved["model"]["1.running_mean"]
        model.load_state_dict(saved["model"], strict=False)
        if "optimizer" not in lost:
            optimizer.load_state_dict(saved["optimizer"])
        if "schedule" not in lost:
            schedule.load_state_dict(saved["schedule"])
        if "torch" not in lost:
            torch.set_rng_state(saved["torch"])
        if "random" not in lost:
            random.setstate(saved["random"])
        if "private" not in lost:
            noise.bit_generator.state = saved["noise"]
        if "position" not in lost:
            position = saved["position"]
        if "average" not in lost:
            average = saved["average"]
    while step < 9:
        rows = slice(position % 40, position % 40 + 8)
        np.random.rand()  # Never restored, and of no consequence.
        optimizer.zero_grad()
        (model(x[rows] * random.random() + noise.random()) - y[rows]).square().mean().backward()
        optimizer.step()
        schedule.step()
        step, position, average = step + 1, position + 8, 0.9 * average + model[3].weight.detach()
        if step == 1:
            np.save("curve.npy", np.zeros(3))
        if step % 4 == 0:
            state = {"model": model, "optimizer": optimizer, "schedule": schedule}
            state = {name: each.state_dict() for name, each in state.items()}
            state.update(step=step, position=position, average=average, noise=noise.bit_generator.state)
            torch.save({**state, "torch": torch.get_rng_state(), "random": random.getstate()}, "last.pt")
"""


def axis(report):
    return report["axes"][-1]["verdict"], report["axes"][-1]["detail"]


def test_a_correct_program_passes_and_its_files_are_left_alone(project):
    project.write("train.py", PROGRAM)
    before = project.snapshot()
    report = project.check("--vary", "resume", "--resume-args", "--resume", "train.py", "--on-request")
    assert axis(report) == ("reproducible", "stopped and resumed at step 4 of 9")
    assert project.snapshot() == before


def test_a_program_that_starts_anew_is_not_tested(project):
    project.write("train.py", PROGRAM.replace("np.save", "print"))
    report = project.check("--vary", "resume,world-size", "train.py", "--on-request")
    assert report["verdict"] == "inconclusive" and "--resume-args" in report["axes"][1]["detail"]
    assert axis(report) == ("not tested", "the program is not started by torchrun, on one machine")


NAMES = {
    "torch": "PyTorch's global generator is not",
    "random": "the global generator of Python's random is not",
    "private": "the generator `noise` is not",
    "optimizer": "the optimizer's state is not restored: its momentum_buffer is missing",
    "schedule": "the learning rate is not restored: at step 6 it is 0.005 in place of 0.0025",
    "buffer": "a buffer is not restored: 1.running_mean",
    "position": "the variable `position` is not restored: it is 0 in place of 32",
    "average": "the variable `average` is not",
}


@pytest.mark.parametrize("lost", swept(["torch schedule", "buffer optimizer position", *NAMES], but=["optimizer"]))
def test_what_is_lost_is_named_and_nothing_else(project, lost):
    project.write("train.py", PROGRAM)
    findings = project.check("--vary", "resume", "train.py", *lost.split())["findings"]
    assert len(findings) == len(lost.split())
    for name, finding in zip(lost.split(), findings, strict=True):
        assert finding["cause"] == "lost-state" and finding["explanation"].startswith(NAMES[name])
        assert finding["proved"]
        assert finding["origin"] == {"file": "train.py", "line": project.line("train.py", "# origin")}
        if finding["proved"] and findings[1:]:  # Putting back only this one was not tried, and is not enough.
            assert "with all that differs put back" in finding["evidence"]


OBJECTS = """
    import os, sys, time, torch

    class Warmup:
        def __init__(self):
            self.began, self.calls, self.recent = time.time(), 0, []

        def __call__(self, loss):
            self.calls, self.recent = self.calls + 1, [*self.recent[-2:], loss.item()]
            return loss * min(1, self.calls / 20) / sum(self.recent)

    class Meter:
        seen = 0

    def main(lost):
        torch.manual_seed(0)
        data, model, parts = torch.randn(24, 4), torch.nn.Linear(4, 1), {"warmup": Warmup(), "meter": Meter()}
        optimizer, step, position = torch.optim.SGD(model.parameters(), 0.1), 0, 0
        if os.path.exists("last.pt"):
            saved = torch.load("last.pt")
            model.load_state_dict(saved["model"])
            step, position = saved["step"], saved["step"] * ("position" not in lost)
            vars(parts["warmup"]).update({name: saved[name] for name in ("calls", "recent") if name not in lost})
        while step < 8:
            optimizer.zero_grad()
            parts["warmup"](model(data[3 * position : 3 * position + 3]).square().mean()).backward()
            optimizer.step()
            step, position, parts["meter"].seen = step + 1, position + 1, parts["meter"].seen + 3
            if step == 3:
                torch.save({"model": model.state_dict(), "step": step, **vars(parts["warmup"]), "began": 0}, "last.pt")

    main(sys.argv)
"""


def named(report):
    return sorted((each["explanation"].partition(" is not")[0], each["proved"]) for each in report["findings"])


@pytest.mark.parametrize("lost", swept(["calls", "calls recent"], but=["calls"]))
def test_a_plain_attribute_is_named_and_harmless_ones_are_not(project, lost):
    project.write("train.py", OBJECTS)
    report = project.check("--vary", "resume", "train.py", *lost.split())
    assert named(report) == [(f"the attribute `parts['warmup'].{name}`", True) for name in lost.split()]


@sweep
def test_a_position_that_is_out_of_reach(project):
    project.write("train.py", OBJECTS)
    assert named(project.check("--vary", "resume", "train.py", "position")) == [("the position in the data", False)]


WORKERS = """
    import os, sys, numpy as np, torch

    class Augmented(torch.utils.data.Dataset):
        def __init__(self):
            self.noise, self.fetched = np.random.default_rng(0), 0

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.fetched += 1
            added = {"noise": self.noise.random(), "counter": self.fetched}.get(sys.argv[1], 0)
            return torch.full([4], index + added, dtype=torch.float32)

    torch.manual_seed(0)
    shuffle = sys.argv[1] == "shuffle"
    loader = torch.utils.data.DataLoader(Augmented(), 2, shuffle, num_workers=2, persistent_workers=True)
    model, first = torch.nn.Linear(4, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    if os.path.exists("last.pt"):
        first, weights, generator = torch.load("last.pt")
        model.load_state_dict(weights), torch.set_rng_state(generator)
    for epoch in range(first, 3):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        torch.save((epoch + 1, model.state_dict(), torch.get_rng_state()), "last.pt")
"""
OF_WORKERS = {
    "noise": ("the generator of a loader's worker", True),
    "shuffle": ("PyTorch's global generator", True),  # New workers draw their seed from it, before the order.
    "counter": ("something that goes into a sample", False),
}


@pytest.mark.parametrize("form", swept(OF_WORKERS, but=["noise"]))
def test_what_persistent_workers_keep_is_not_the_position_in_the_data(project, form):
    project.write("train.py", WORKERS)
    assert named(project.check("--vary", "resume", "train.py", form)) == [OF_WORKERS[form]]


BY_EPOCH = """
    import os, sys
    from concurrent.futures import ThreadPoolExecutor
    import copy, time, torch

    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(torch.randn(12, 4), 4, shuffle=True)
    model, first, pool = torch.nn.Linear(4, 1), 0, ThreadPoolExecutor(1)
    optimizer = torch.optim.Adam(model.parameters())
    if os.path.exists("last.pt"):
        first, weights, moments, generator = torch.load("last.pt")
        model.load_state_dict(weights), optimizer.load_state_dict(moments)
        if "careless" not in sys.argv:
            torch.set_rng_state(generator)
    for epoch in range(first, 3):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        state = epoch + 1, model.state_dict(), optimizer.state_dict(), torch.get_rng_state()
        pool.submit(torch.save, state, "last.pt").result() if "thread" in sys.argv else torch.save(state, "last.pt")
"""


@pytest.mark.parametrize(
    "arguments", swept(["--steps=5 train.py", "train.py thread", "train.py careless"], but=["--steps=5 train.py"])
)
def test_a_shuffling_loader(project, arguments):
    project.write("train.py", BY_EPOCH)
    report = project.check("--vary", "resume", *arguments.split())
    found = [(each["explanation"].partition(" is not")[0], each["proved"]) for each in report["findings"]]
    assert found == [("PyTorch's global generator", True)] * ("careless" in arguments)
    assert axis(report)[1].startswith("stopped and resumed at step 3")


def test_a_forgotten_best_loss_shows_in_a_save_that_only_one_run_makes(project):
    source = BY_EPOCH.replace("    for epoch in", "    best = 9\n    for epoch in")
    project.write(
        "train.py",
        source + "        if epoch < best:\n            best = epoch\n            torch.save(state[1], 'best.pt')",
    )
    [finding] = project.check("--vary", "resume", "train.py")["findings"]
    assert finding["explanation"].startswith("the variable `best` is not restored: it is 9 in place of 0")
    assert finding["cause"] == "lost-state" and "only the resumed run saves" in finding["first_difference"]["result"]


TRAINER = """
    import glob, torch, transformers

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (16, 8))]
    options = transformers.TrainingArguments(
        "out", per_device_train_batch_size=4, num_train_epochs=2, save_steps=2, report_to=[], use_cpu=True, OPTIONS
    )
    trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), options, train_dataset=rows)
    trainer.train(resume_from_checkpoint=bool(glob.glob("out/checkpoint-*")))
"""

LIGHTNING = """
    import sys, lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(RATE), torch.nn.Linear(8, 1))

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lightning.seed_everything(0)
    saving = lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True)
    trainer = lightning.Trainer(max_epochs=3, logger=False, callbacks=[saving], accelerator="cpu")
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(12, 4), 4), ckpt_path=(sys.argv[1:] or [None])[0])
"""


@sweep
@pytest.mark.parametrize(
    ("source", "lost"),
    [
        (TRAINER.replace("OPTIONS", ""), []),
        (TRAINER.replace("OPTIONS", "ignore_data_skip=True"), ["the position in the data"]),
        (LIGHTNING.replace("RATE", "0.0"), []),
        (LIGHTNING.replace("RATE", "0.5"), ["PyTorch's global generator"]),
    ],
    ids=["trainer", "trainer without skipping", "lightning", "lightning with dropout"],
)
def test_frameworks(project, source, lost):
    project.write("train.py", source)
    report = project.check("--vary", "resume", "--resume-args", "out/last.ckpt", "train.py")
    assert [each["explanation"].partition(" is not")[0] for each in report["findings"]] == lost
    assert axis(report)[0] == ("diverges" if lost else "reproducible")


def test_the_example_passes_on_every_axis_that_it_promises(project):
    shutil.copy(EXAMPLE, project.folder)
    report = project.check("--vary", "workers,resume,world-size", *TORCHRUN, EXAMPLE.name, "--epochs=1", "--folder=c")
    assert [row["verdict"] for row in report["axes"]] == ["reproducible"] * 4


def test_stock_ddp_depends_on_the_number_of_ranks(project):
    source = """
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(40, 3))  # origin
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in torch.randn(3, 12, 40):
            model(batch[dist.get_rank() :: dist.get_world_size()]).square().mean().backward()
            optimizer.step()
        dist.destroy_process_group()
    """
    project.write("train.py", source)
    [finding] = project.check("--vary", "world-size", *TORCHRUN, "train.py")["findings"]
    assert (finding["cause"], finding["proved"], finding["first_difference"]["step"]) == ("world-size", True, 0)
    assert finding["origin"]["line"] == project.line("train.py", "# origin")


SHARDED = """
    import sys, torch, samebits, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    with samebits.portable():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Dropout(), torch.nn.Linear(7, 3))
        shape = (1, ranks) if "tensor" in sys.argv else (ranks, 1)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        if "tensor" in sys.argv and ranks > 1:
            parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        elif ranks > 1:
            fully_shard(model, mesh=mesh["data"])
        optimizer, parallel = torch.optim.SGD(model.parameters(), 0.1), samebits.DataParallel(model)
        loader = samebits.DataLoader(torch.randn(18, 4), batch_size=6, micro_batch_size=2, mesh=mesh["data"])
        for step, batch in enumerate(loader):
            parallel.backward(batch, lambda x: model(x).square().mean())
            if "spoiled" in sys.argv and (step, rank) == (2, 1):
                model[0].weight.grad.to_local()[0, 0] += 1
            if "unseeded" in sys.argv and (step, rank) == (1, 1):
                model[0].weight.grad.to_local().add_(__import__("random").random())  # origin
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()
"""


@pytest.mark.sweep
def test_a_sharded_model_is_compared_with_the_whole_one(project):
    project.write("train.py", SHARDED)
    report = project.check("--vary", "world-size", *TORCHRUN, "train.py", "tensor")
    assert [row["verdict"] for row in report["axes"]] == ["reproducible"] * 2


def test_and_a_shard_on_another_rank_counts(project):
    project.write("train.py", SHARDED)
    [finding] = project.check("--vary", "world-size", *TORCHRUN, "train.py", "spoiled")["findings"]
    assert (finding["cause"], finding["proved"], finding["first_difference"]["step"]) == ("world-size", True, 2)


def test_a_check_names_the_op_on_a_shard(project):
    project.write("train.py", SHARDED)
    [finding] = project.check(*TORCHRUN, "train.py", "tensor", "unseeded")["findings"]
    first = finding["first_difference"]
    assert (finding["origin"]["line"], finding["proved"]) == (project.line("train.py", "# origin"), True)
    assert (first["op"], first["rank"], first["step"]) == ("aten.add_.Tensor", 1, 1)


def test_resume_args_need_the_axis(project):
    project.write("train.py", "")
    done = project.samebits("check", "--resume-args", "--resume", "train.py")
    assert done.returncode == 2 and "needs --vary resume" in done.stderr
