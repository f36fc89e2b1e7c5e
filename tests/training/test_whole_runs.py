"""One digest on any number of ranks and workers, after any crash."""

import argparse
import contextlib
import itertools
import os
import random
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from worlds import agreed, rank, start

import samebits

EXAMPLE = Path(__file__).parents[2] / "examples/adding_gpt.py"


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 45

    def __getitem__(self, index):
        picture = torch.linspace(0, index, 3 * 64).sin().view(3, 8, 8).roll(np.random.randint(4), 1)
        return (picture.flip(2) if random.random() < 0.5 else picture) + 0.1 * torch.randn(3, 8, 8), index % 3


def cnn(workers=0, folder=None, epochs=2, threads=None):
    torch.set_num_threads(threads or 1)
    with samebits.portable() if threads else contextlib.nullcontext():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(288, 3)
        model = nn.Sequential(*layers)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = samebits.DataLoader(Pictures(), 20, True, num_workers=workers, micro_batch_size=3)
        parallel = samebits.DataParallel(model)
        state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader, "step": 0}
        if folder:
            samebits.load_checkpoint(folder, state)
            report(folder, "loaded", state["step"])
        for _ in range(loader.epoch, epochs):
            for batch in loader:
                optimizer.zero_grad()
                parallel.backward(batch, lambda micro: nn.functional.cross_entropy(model(micro[0]), micro[1]))
                optimizer.step()
                state["step"] += 1
                if folder:
                    samebits.save_checkpoint(folder, state, keep=1)
                    report(folder, "saved", state["step"])
            schedule.step()
        return samebits.fingerprint([model, optimizer])


def report(folder, event, step):
    if rank() == 0:
        with open(folder.with_name("log"), "a") as log:
            log.write(f"{event} {step}\n")


def events(folder):
    log = folder.with_name("log")
    return [line.split() for line in log.read_text().splitlines()] if log.exists() else []


def gpt(workers=0):
    return runpy.run_path(str(EXAMPLE))["train"](argparse.Namespace(workers=workers, epochs=1, folder=None))


@pytest.mark.parametrize("train", [cnn, gpt])
def test_ranks_and_workers_make_no_difference(train):
    assert len({agreed(ranks, train, workers) for ranks, workers in [(0, 0), (1, 2), (2, 0), (3, 2), (4, 0)]}) == 1


def test_with_portable_kernels_nor_do_threads():
    assert agreed(0, cnn, 0, None, 1, 3) == agreed(2, cnn, 2, None, 1, 1)


def kill_at_random(folder, kills, epochs):
    """Returns how many kills came in the middle of a save."""
    chance, in_saves = random.Random(0), 0
    for ranks in itertools.islice(itertools.cycle([4, 3, 0, 2, 1]), kills):
        seen = len(events(folder))
        with tempfile.TemporaryDirectory() as store:
            processes = start(store, ranks, cnn, chance.choice([0, 0, 2]), folder, epochs)
            aims_at_save, stale = chance.random() < 0.5, set(folder.glob(".*"))
            while len(events(folder)) == seen or (aims_at_save and set(folder.glob(".*")) <= stale):
                assert processes[0].is_alive()
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.005 if aims_at_save else 0.1))
            for process in chance.sample(processes, len(processes)):
                os.killpg(process.pid, signal.SIGKILL)
            for process in processes:
                process.join()
        in_saves += not set(folder.glob(".*")) <= stale
    return in_saves


@pytest.mark.parametrize("kills", [5, pytest.param(100, marks=pytest.mark.sweep)])
def test_kills_lose_no_finished_checkpoint_and_change_nothing(tmp_path, kills):
    folder = tmp_path / "checkpoints"
    print(kill_at_random(folder, kills, 10**6), "kills came in the middle of a save")
    epochs = int(events(folder)[-1][1]) // 3 + 2
    assert agreed(3, cnn, 0, folder, epochs) == agreed(0, cnn, 0, None, epochs)
    for (_, earlier), (_, later) in itertools.pairwise(events(folder)):
        assert int(later) >= int(earlier)
    assert len(os.listdir(folder)) == 1


def die_at_call(folder, number):
    calls = itertools.count()

    def deadly(original):
        return lambda *args, **kwargs: original(*args, **kwargs) if next(calls) != number else os.kill(os.getpid(), 9)

    for name in ("fsync", "rename", "unlink", "rmdir", "mkdir"):
        setattr(os, name, deadly(getattr(os, name)))
    samebits.save_checkpoint(folder, {"step": torch.tensor(number + 1)}, keep=1)


@pytest.mark.filterwarnings("ignore:.*thread count", "error:.*damaged")
def test_a_kill_before_each_change_to_the_disk_leaves_a_whole_checkpoint(tmp_path):
    are_new = []
    for number in itertools.count():
        samebits.save_checkpoint(folder := tmp_path / f"try-{number}", {"step": torch.tensor(0)})
        [process] = start(tmp_path, 0, die_at_call, folder, number)
        process.join()
        samebits.load_checkpoint(folder, state := {})
        are_new.append(bool(state["step"]))
        if process.exitcode == 0:
            break
    assert are_new == sorted(are_new) and are_new.count(False) > 4 and are_new.count(True) > 4


def test_the_example_is_killed_on_four_ranks_and_resumed_on_three(tmp_path):
    def command(ranks):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        return [sys.executable, *launcher, f"--nproc-per-node={ranks}", EXAMPLE, "--folder", tmp_path]

    job = subprocess.Popen([*command(4), "--workers=2"])
    while not any(tmp_path.glob("checkpoint-0000001*")):
        assert job.poll() is None
        time.sleep(0.01)
    for pid in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split():
        os.killpg(int(pid), signal.SIGKILL)
    assert job.wait() and not any(tmp_path.glob("checkpoint-00000030"))
    assert subprocess.check_output(command(3)) == subprocess.check_output([sys.executable, EXAMPLE])
