"""`samebits diff` on checkpoints."""

import argparse
import os
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from samebits.checkpoints.compare import compare
from samebits.errors import SamebitsError


def save_folder(state, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=path, no_dist=True)


def save_shards(state, path):
    path.mkdir()
    for name, tensor in state.items():
        save_file({name: tensor}, path / f"{name}.safetensors")


def save_arrays(state, path):
    with open(path, "wb") as file:
        np.savez_compressed(file, **{name: tensor.numpy() for name, tensor in state.items()})


SAVERS = {
    "pt": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "safetensors": save_file,
    "npz": save_arrays,
    "dcp": save_folder,
    "shards": save_shards,
}


def state():
    return {"weight": torch.tensor([[1.0, 2.0], [4.0, 0.0]]), "steps": torch.tensor(3), "none": torch.zeros(0)}


@pytest.mark.parametrize("kind", SAVERS)
def test_each_format_against_a_plain_file(tmp_path, kind):
    changed = state()
    changed["weight"][0] = torch.tensor([1 + 2**-22, 2 - 2**-23])
    changed["weight"][1, 1] = -0.0
    torch.save(state(), tmp_path / "a")
    SAVERS[kind](state(), tmp_path / "same")
    SAVERS[kind](changed, tmp_path / "b")
    assert compare(str(tmp_path / "a"), str(tmp_path / "same")).verdict == "reproducible"
    [row] = [row for row in compare(str(tmp_path / "a"), str(tmp_path / "b")).tensors if not row.is_same]
    assert (row.name, row.share, row.magnitude.max_ulp) == ("weight", 0.75, 2)
    assert row.mean_relative_difference == (2**-22 + 2**-24) / 3


@pytest.mark.parametrize("kind", [kind for kind in SAVERS if kind != "shards"])
def test_a_truncated_checkpoint_is_named(tmp_path, kind):
    SAVERS[kind](state(), tmp_path / "a")
    path = next((tmp_path / "a").glob("*.distcp")) if kind == "dcp" else tmp_path / "a"
    os.truncate(path, path.stat().st_size - 20)
    with pytest.raises(SamebitsError, match=r"cannot read .*a, which may be truncated"):
        compare(str(tmp_path / "a"), str(tmp_path / "a"))


def test_a_training_checkpoint_with_all_sorts_of_entries(project):
    def save(name, epoch, dtype):
        model = torch.nn.Linear(2, 2)
        model.weight.data, model.bias.data = torch.full((2, 2), torch.nan).t(), torch.ones(2, dtype=dtype)
        generators = {"numpy": np.random.RandomState(0).get_state(), "python": random.Random(0).getstate()}
        rest = {"epoch": epoch, "args": argparse.Namespace(lr=0.1), "best": np.float32(1), f"{name}\x1b": None}
        odd = {"sparse": torch.eye(2).to_sparse(), "half": torch.tensor([1, epoch], dtype=torch.bfloat16)}
        torch.save({"model": model.state_dict(), "rng": generators, **rest, **odd}, project.folder / name)

    save("a.pt", 1, torch.float32)
    save("b.pt", 2, torch.float64)
    report = project.report("diff", "a.pt", "b.pt")
    differing = {row["name"]: row["detail"] or row["max_ulp"] for row in report["tensors"] if not row["same"]}
    assert differing == {
        "model.bias": "float32[2] and float64[2]",
        "epoch": "1 and 2",
        "half": 128,
        "a.pt\ufffd": "only in a.pt",
        "b.pt\ufffd": "only in b.pt",
    }


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("kind", ["pt", "legacy", "pickle", "npz", "dcp"])
def test_no_code_in_a_file_is_run(tmp_path, kind):
    for side in "ab":
        path, payload = tmp_path / f"{side}.npz", Payload(tmp_path / f"ran-{side}")
        if kind == "pickle":
            path.write_bytes(pickle.dumps(payload))
        elif kind == "npz":
            np.savez(path, x=np.array([payload], object))
        else:
            SAVERS[kind](state() | {"extra": payload}, path)
    assert compare(str(tmp_path / "a.npz"), str(tmp_path / "a.npz")).verdict == "reproducible"
    assert compare(str(tmp_path / "a.npz"), str(tmp_path / "b.npz")).verdict == "diverges"
    assert not list(tmp_path.glob("ran-*"))


def test_no_code_in_the_metadata_of_a_folder_is_run(tmp_path):
    save_folder(state(), tmp_path / "a")
    (tmp_path / "a" / ".metadata").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    with pytest.raises(SamebitsError, match="does not describe a checkpoint"):
        compare(str(tmp_path / "a"), str(tmp_path / "a"))
    assert not (tmp_path / "ran").exists()


def test_what_is_no_comparison_is_no_pass(tmp_path):
    torch.save({}, tmp_path / "empty")
    torch.save({"model": state()}, tmp_path / "wrapped")
    torch.save(state(), tmp_path / "plain")
    (tmp_path / "text").write_text("version https://git-lfs.github.com/spec/v1")
    for pair in (["empty", "empty"], ["wrapped", "plain"]):
        assert "no tensor of the same name" in compare(*(str(tmp_path / name) for name in pair)).reason
    (tmp_path / "bare").mkdir()
    for name, message in {"text": "neither a samebits recording nor", "gone": "no file", "bare": "is a folder"}.items():
        with pytest.raises(SamebitsError, match=message):
            compare(str(tmp_path / "plain"), str(tmp_path / name))


@pytest.mark.sweep
def test_shards_of_two_ranks_equal_the_whole(project):
    project.write(
        "save.py",
        """
        import torch, torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        whole = torch.arange(15.0).view(3, 5)
        sharded = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(1)])
        dcp.save({"model": {"weight": sharded}, "epoch": 3}, checkpoint_id="sharded")
        if torch.distributed.get_rank() == 0:
            torch.save({"model": {"weight": whole}, "epoch": 3}, "whole.pt")
        torch.distributed.destroy_process_group()
        """,
    )
    project.python("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "save.py")
    assert project.report("diff", "sharded", "whole.pt")["verdict"] == "reproducible"


@pytest.mark.parametrize("changed", ["unet/model.safetensors", "optimizer.pt", None])
def test_every_file_of_a_folder_is_compared(tmp_path, changed):
    for side in "ab":
        (tmp_path / side / "unet").mkdir(parents=True)
        for name in ("model.safetensors", "unet/model.safetensors", "optimizer.pt"):
            tensors = {"weight": torch.ones(2) + (side == "b" and name == changed)}
            (torch.save if name.endswith("pt") else save_file)(tensors, tmp_path / side / name)
        torch.save(Payload("x"), tmp_path / side / "training_args.bin")
        (tmp_path / side / "config.json").write_text("{}")
    outcome = compare(str(tmp_path / "a"), str(tmp_path / "b"))
    names = {"unet/model.safetensors": ["unet/weight"], "optimizer.pt": ["optimizer.pt: weight"], None: []}
    assert [row.name for row in outcome.tensors if not row.is_same] == names[changed]
    assert (outcome.compared["entries"], outcome.not_observed) == (5, [])


def test_saved_secrets_are_not_shown(tmp_path):
    for side in "ab":
        options = argparse.Namespace(password=f"hunter-{side}", argv=["--token", f"hunter-{side}"], name=side)
        torch.save({"options": options, **state()}, tmp_path / side)
    details = [row.detail for row in compare(str(tmp_path / "a"), str(tmp_path / "b")).tensors if not row.is_same]
    assert len(details) == 3 and "hunter" not in str(details) and details[2] == "'a' and 'b'"
