import argparse
import collections
import json
import os
import pickle
import random
import resource
import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from worlds import agreed, on_ranks, rank

import samebits
from samebits import CheckpointError, fingerprint, load_checkpoint, save_checkpoint
from samebits.checkpoints.compare import compare
from samebits.files.sums import sha256_of
from samebits.training import directory
from samebits.training.reader import Reader

SAMPLE = Path(__file__).parents[1] / "samples/checkpoint-v1"
VALUES = {
    "plain": [
        None,
        True,
        2**80,
        -0.0,
        float("inf"),
        1j,
        "\ud800é",
        b"\0",
        Path("a/b"),
        torch.bfloat16,
        torch.Size([2]),
    ],
    "containers": {1: (2, {3}), (4,): frozenset("a"), "c": collections.Counter("aab"), "": collections.deque([1], 5)},
    "more": [collections.defaultdict(list, a=[1]), collections.OrderedDict(), argparse.Namespace(lr=0.1), {"is": 1}],
    "arrays": [np.float32(0.1), np.array(1), np.arange(2000.0).reshape(2, -1).T, np.array(["ab"]), np.empty((0, 2))],
    "tensors": {"a.b": torch.ones(2, 3).T, "a": {"b": torch.tensor(True)}, "none": torch.empty(0, dtype=torch.half)},
}


def program(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.utils.spectral_norm(nn.Conv2d(2, 2, 2)), nn.BatchNorm2d(2))
    optimizer = torch.optim.Adam(model.to(memory_format=torch.channels_last).parameters())
    return {
        "model": model,
        "optimizers": [optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])],
        "loader": samebits.DataLoader(range(9), 2, True, seed=seed),
        "own": (torch.Generator().manual_seed(seed), random.Random(seed), np.random.default_rng(seed)),
        "history": [],
    }


def step(state):
    (optimizer, schedule), (of_torch, of_python, of_numpy) = state["optimizers"], state["own"]
    optimizer.zero_grad()
    state["model"](torch.randn(3, 2, 4, 4)).pow(3).sum().backward()
    optimizer.step()
    schedule.step()
    draws = [
        random.random(),
        np.random.rand(),
        torch.rand(1, generator=of_torch),
        of_python.random(),
        of_numpy.random(),
    ]
    state["history"].append(draws)
    strides = [each["exp_avg"].stride() for each in optimizer.state.values()]
    return fingerprint([state["model"], optimizer, state["loader"], state["history"], strides])


def test_a_resumed_program_goes_on_as_the_unbroken_one(tmp_path):
    state = program(0)
    assert load_checkpoint(tmp_path / "new/folder", state) is False
    step(state)
    save_checkpoint(tmp_path / "new/folder", state)
    expected = [step(state) for _ in range(3)]
    resumed = program(1)
    names = dict(resumed)
    assert load_checkpoint(str(tmp_path / "new/folder"), resumed) is True
    assert [step(names) for _ in range(3)] == expected


def test_values_come_back_as_they_were(tmp_path):
    save_checkpoint(tmp_path, VALUES | {"model": nn.Linear(1, 1)})
    assert load_checkpoint(tmp_path, state := {"plain": None})
    assert repr(sorted(state.items())) == repr(sorted(VALUES.items()))
    assert np.array_equal(state["arrays"][2], VALUES["arrays"][2]) and state["tensors"]["a.b"].stride() == (1, 3)


def test_the_sample_of_format_1_opens():
    state = program(1)
    with warnings.catch_warnings(), samebits.recording.generators.restored():
        warnings.simplefilter("ignore")  # The thread count.
        assert load_checkpoint(SAMPLE, state)
        draws = random.random(), np.random.rand(), torch.randint(1000, ()).item()
    assert repr([state[name] for name in VALUES]) == repr(list(VALUES.values()))
    found = fingerprint([state["model"], state["optimizers"], state["loader"], state["own"][1].random(), draws])
    assert found[:16] == "075242bfcd9e5616"


def saved(folder, count, **options):
    for number in range(count):
        save_checkpoint(folder, {"step": number, "weights": torch.full((500,), number)}, **options)
    return sorted(folder.glob("checkpoint-*"))


def loaded_step(folder):
    state = {"step": None, "weights": None}
    assert load_checkpoint(folder, state)
    assert (state["weights"] == state["step"]).all()
    return state["step"]


def test_the_last_few_are_kept_and_other_tools_read_them(tmp_path):
    (tmp_path / "checkpoint-500").mkdir()  # Another program's.
    old, new, foreign = saved(tmp_path, 4, keep=2)
    assert (old.name, foreign.name) == ("checkpoint-00000003", "checkpoint-500")
    assert (loaded_step(tmp_path), loaded_step(old)) == (3, 2)
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=new, check=True)
    with pytest.warns(UserWarning, match="single process"):
        torch.distributed.checkpoint.load(state := {"weights": torch.zeros(500, dtype=int)}, checkpoint_id=new)
    assert (state["weights"] == 3).all()
    assert [row.name for row in compare(str(old), str(tmp_path)).tensors if not row.is_same] == ["weights", "step"]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "values.json", "SHA256SUMS"])
@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)])
def test_a_damaged_one_is_named_and_the_one_before_is_used(tmp_path, name, harm):
    old, new = saved(tmp_path, 2)
    harm(new / name)
    with pytest.warns(samebits.ReproducibilityWarning, match=f"{new} is damaged.*using {old.name}"):
        assert loaded_step(tmp_path) == 0
    assert old in saved(tmp_path, 1, keep=2)
    with pytest.raises(CheckpointError, match="no checkpoint is whole"):
        shutil.rmtree(old)
        shutil.rmtree(tmp_path / "checkpoint-00000003")
        loaded_step(tmp_path)


def rewrite(checkpoint, name, data):
    (checkpoint / name).write_bytes(data)
    names = sorted(set(os.listdir(checkpoint)) - {directory.SUMS})
    (checkpoint / directory.SUMS).write_text("".join(f"{sha256_of(checkpoint / n)}  {n}\n" for n in names))


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_loading_runs_no_code(tmp_path, name):
    [checkpoint] = saved(tmp_path, 1)
    rewrite(checkpoint, name, pickle.dumps(Planted(tmp_path / "ran"), 2))
    with pytest.raises(CheckpointError):
        loaded_step(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_what_does_not_fit_is_an_error_and_no_reason_to_go_back(tmp_path):
    save_checkpoint(tmp_path, {"model": nn.Linear(1, 1), "step": 1})
    for state, words in [
        ({"ema": nn.Linear(1, 1)}, "has no 'ema'; it has model, step"),
        ({"model": nn.Linear(2, 1)}, "'model' in .* does not fit"),
        ({"model": None}, "saved from an object"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            load_checkpoint(tmp_path, state)
    [checkpoint] = tmp_path.iterdir()
    with pytest.raises(CheckpointError, match="is a file"):
        load_checkpoint(checkpoint / "values.json", {})
    rewrite(checkpoint, "values.json", json.dumps({"format": 2}).encode())
    with pytest.raises(CheckpointError, match="format version 2"):
        load_checkpoint(tmp_path, {})


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    for value, words in [({"f": print}, r"x\.f, which is a builtin"), (torch.eye(2).to_sparse(), "dense")]:
        with pytest.raises(TypeError, match=words):
            save_checkpoint(tmp_path, {"x": value})
    with pytest.raises(ValueError, match="keep"):
        save_checkpoint(tmp_path, {}, keep=0)
    assert not os.listdir(tmp_path)


def fill_the_disk(folder):
    save_checkpoint(folder, {"step": 0, "weights": torch.zeros(9)})
    for room in (0, 3000, 100_000):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if rank() == torch.distributed.get_world_size() - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        with pytest.raises(OSError, match="earlier ones are untouched"):
            save_checkpoint(folder, {"step": 1, "weights": torch.ones(100_000) + rank()}, keep=1)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return loaded_step(folder)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_loses_nothing(tmp_path, ranks):
    assert agreed(ranks, fill_the_disk, tmp_path) == 0
    assert os.listdir(tmp_path) == ["checkpoint-00000001"]


def own_values(folder, is_saving):
    torch.manual_seed(rank() if is_saving else 9)
    state = {"shared": torch.ones(3), "own": torch.full((3,), rank() if is_saving else 9), "number": rank()}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (save_checkpoint if is_saving else load_checkpoint)(folder, state)
    notes = [str(each.message) for each in caught if each.category is samebits.ReproducibilityWarning]
    return state["own"][0].item(), state["number"], torch.rand(()).item(), notes


def test_what_differs_by_rank_comes_back_by_rank(tmp_path):
    before = on_ranks(2, own_values, tmp_path, True)
    assert on_ranks(2, own_values, tmp_path, False) == before
    after = on_ranks(3, own_values, tmp_path, False)
    assert [each[:3] for each in after[:2]] == [each[:3] for each in before]
    assert after[2][:2] == (0, 0) and len({each[2] for each in after}) == 3
    assert "(generators), number, own differed between the 2 ranks" in after[0][3][0]


def sharded(folder, is_saving):
    torch.manual_seed(is_saving)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 2))
    if torch.distributed.is_initialized():
        torch.distributed.fsdp.fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters())
    if is_saving:
        model(torch.ones(5)).sum().backward()
        optimizer.step()
    (save_checkpoint if is_saving else load_checkpoint)(folder, {"model": model, "optimizer": optimizer})
    tensors = [*model.parameters(), *(each for state in optimizer.state.values() for each in state.values())]
    found = fingerprint([each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors])
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    return found


def test_sharded_state_loads_on_another_number_of_ranks(tmp_path):
    assert agreed(2, sharded, tmp_path, True) == agreed(3, sharded, tmp_path, False) == agreed(0, sharded, tmp_path, 0)


def test_a_block_is_read_from_only_the_shards_that_hold_it(tmp_path):
    agreed(2, sharded, tmp_path, True)
    [checkpoint] = tmp_path.iterdir()
    whole = (reader := Reader(checkpoint)).tensor("model.0.weight")
    (checkpoint / "__0_0.distcp").unlink()
    reader.fill(block := torch.empty(2, 3), "model.0.weight", (5, 1))
    assert block.any() and torch.equal(block, whole[5:, 1:4])
    with pytest.raises(ValueError, match="do not cover"):
        reader.fill(block, "model.0.weight", (6, 1))


def test_another_thread_count_is_reported(tmp_path):
    agreed(0, saved, tmp_path, 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    with pytest.warns(samebits.ReproducibilityWarning, match="thread count was 1 and is 2"):
        loaded_step(tmp_path)
    torch.set_num_threads(threads)


def test_entries_that_are_one_thing_now_and_two_in_the_checkpoint(tmp_path):
    model, placeholder, empty = nn.Linear(1, 1), torch.zeros(1), []
    kept = {"model": nn.Linear(1, 1), "best": nn.Linear(1, 1).state_dict(), "two": list(torch.eye(2)[:, :1])}
    save_checkpoint(tmp_path, kept := kept | {"a": [1], "b": [2]})
    state = {"model": model, "best": model.state_dict(), "two": [placeholder] * 2, "a": empty, "b": empty}
    load_checkpoint(tmp_path, state)
    assert fingerprint(state) == fingerprint(kept) and placeholder == 1


def test_another_programs_folder_stays_and_a_named_checkpoint_must_exist(tmp_path):
    (foreign := tmp_path / "checkpoint-00001000").mkdir()
    assert saved(tmp_path, 3, keep=1) == [foreign, tmp_path / "checkpoint-00001003"]
    with pytest.raises(CheckpointError, match="there is no checkpoint"):
        load_checkpoint(tmp_path / "checkpoint-00001001", {})
