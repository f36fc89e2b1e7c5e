"""`samebits diff` on folders: every file is compared, ignored by request, or keeps them from passing."""

import collections
import gzip
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import samebits
from samebits.checkpoints.compare import compare


@pytest.fixture
def folders(tmp_path):
    """Two that have one array in common."""
    for side in "ab":
        (tmp_path / side).mkdir()
        np.save(tmp_path / side / "losses.npy", np.ones(3))
    return tmp_path / "a", tmp_path / "b"


def verdict(a, b, *ignore):
    outcome = compare(str(a), str(b), *[ignore] if ignore else [])
    return outcome.verdict, [row.name for row in outcome.tensors if not row.is_same]


def layer(value):
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(value)
    return model


FILES = {
    "model.pt: weight": lambda path, x: torch.save(layer(x), path),
    "best.pth.tar: weight": lambda path, x: torch.save(layer(x).state_dict(), path),
    "no suffix: weight": lambda path, x: torch.save(layer(x).state_dict(), path),
    "last.ckpt: weight": lambda path, x: torch.save({"root": Path("data"), **layer(x).state_dict()}, path),
    "scaler.pkl: mean": lambda path, x: path.write_bytes(pickle.dumps({"mean": np.full(2, x)})),
    "config.json: layers": lambda path, x: path.write_text(json.dumps({"layers": x})),
    "log.jsonl": lambda path, x: path.write_text(f'{{"loss": 0}}\n{{"loss": {x}}}\n'),
    ".hydra/config.yaml": lambda path, x: path.write_text(f"layers: {x}"),
}


@pytest.mark.parametrize("entry", FILES)
def test_a_file_that_differs_or_that_one_side_lacks(folders, entry):
    (a, b), name = folders, entry.partition(":")[0]
    (a / name).parent.mkdir(exist_ok=True)
    FILES[entry](a / name, 1)
    assert verdict(a, b) == verdict(b, a) == ("diverges", [name])
    (b / name).parent.mkdir(exist_ok=True)
    FILES[entry](b / name, 2)
    assert verdict(a, b) == ("diverges", [entry])
    assert verdict(a, shutil.copytree(a, a.with_name("copy"))) == ("reproducible", [])


UNREAD = {
    "model.pt.gz": lambda path, x: path.write_bytes(gzip.compress(b"the same", mtime=x)),
    "model.pt": lambda path, x: (torch.save(torch.ones(99), path), os.truncate(path, 200 + x)),
    "model.safetensors": lambda path, x: path.write_text(f"version https://git-lfs.github.com/spec/v1\noid {x}"),
    "deep.json": lambda path, x: path.write_text("[" * 600 + str(x) + "]" * 600),
    "link": lambda path, x: path.symlink_to(f"gone-{x}"),
}


@pytest.mark.parametrize("name", UNREAD)
def test_what_stays_unread_is_no_pass_unless_its_bytes_agree(folders, name):
    a, b = folders
    UNREAD[name](a / name, 1)
    UNREAD[name](b / name, 2)
    outcome = compare(str(a), str(b))
    assert outcome.verdict == "inconclusive" and name in outcome.reason
    assert verdict(a, shutil.copytree(a, a.with_name("copy"), symlinks=True)) == ("reproducible", [])
    assert verdict(a, b, name) == ("reproducible", [])
    np.save(b / "losses.npy", np.zeros(3))
    outcome = compare(str(a), str(b))
    assert outcome.verdict == "diverges" and name in outcome.not_observed[0]


def test_a_pipe_and_a_loop_of_links_are_not_read(folders):
    for folder in folders:
        os.mkfifo(folder / "pipe")
        (folder / "loop").symlink_to(folder)
    outcome = compare(*map(str, folders))
    assert outcome.verdict == "inconclusive" and len(outcome.not_observed) == 2


def test_files_beside_a_distributed_checkpoint_count(tmp_path):
    for side in "ab":
        samebits.save_checkpoint(tmp_path / side, {"weight": torch.ones(2)})
        (tmp_path / side / "config.yaml").write_text(side)
        (tmp_path / side / "checkpoint-00000001" / "meta.txt").write_text(side)
    assert verdict(tmp_path / "a", tmp_path / "b") == ("diverges", ["checkpoint-00000001/meta.txt", "config.yaml"])


def test_weights_under_another_name_are_another_file_unless_they_are_shards(folders):
    (a, b), tensors = folders, {"x": torch.ones(1), "y": torch.zeros(1)}
    save_file(tensors, a / "model.safetensors")
    save_file(tensors, b / "ema.safetensors")
    assert verdict(a, b) == ("diverges", ["model.safetensors", "ema.safetensors"])
    (b / "ema.safetensors").unlink()
    for name, tensor in tensors.items():
        save_file({name: tensor}, b / f"part-{name}.safetensors")
    assert verdict(a, b) == ("reproducible", [])


def test_ignore_lists_what_it_leaves_out(project):
    for side in "ab":
        project.write(f"{side}/logs/today.txt", side)
        torch.save({"weight": torch.ones(2), "paths": {"best": side, "last": side}}, project.folder / side / "last.pt")
    report = project.report("diff", "a", "b", "--ignore", "logs", "--ignore", "last.pt: p*", "--ignore", "typo")
    assert (report["verdict"], report["notes"]) == ("reproducible", ["--ignore typo left nothing out"])
    assert report["not_observed"] == [
        "logs (--ignore logs)",
        "last.pt: paths.best, last.pt: paths.last (--ignore last.pt: p*)",
    ]
    a, b = project.folder / "a", project.folder / "b"
    assert verdict(a, b, "*.txt", "*.best") == ("diverges", ["last.pt: paths.last"])
    for pair in ((a, b), (a / "last.pt", b / "last.pt")):
        assert compare(*map(str, pair), ["*"]).reason == "--ignore leaves nothing to compare"


def test_shards_of_a_transformers_model_in_either_format(tmp_path):
    import transformers
    from huggingface_hub import save_torch_state_dict

    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 4, "n_positions": 4, "vocab_size": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    safe, whole, pickled = tmp_path / "safe", tmp_path / "whole", tmp_path / "pickled"
    model.save_pretrained(safe, max_shard_size=300)
    for folder in (whole, pickled):
        shutil.copytree(safe, folder, ignore=shutil.ignore_patterns("model*"))
    torch.save(model.state_dict(), whole / "pytorch_model.bin")
    save_torch_state_dict(model.state_dict(), pickled, safe_serialization=False, max_shard_size=500)
    shards = sorted(safe.glob("*.safetensors"))
    assert len(shards) > len(list(pickled.glob("*.bin"))) > 1 and (pickled / "pytorch_model.bin.index.json").exists()
    assert verdict(safe, pickled) == verdict(pickled, whole) == verdict(whole, safe) == ("reproducible", [])
    assert "lm_head.weight is tied to transformer.wte.weight" in compare(str(whole), str(safe)).notes[0]

    untied = model.state_dict() | {"lm_head.weight": model.lm_head.weight + 1}
    torch.save(untied, whole / "pytorch_model.bin")
    assert verdict(whole, safe) == ("diverges", ["lm_head.weight"])
    tensors = {name: each + 1 for name, each in load_file(shards[0]).items()}
    save_file(tensors, shards[0])
    assert verdict(safe, pickled) == ("diverges", sorted(tensors))
    shards[-1].unlink()
    assert f"in {shards[-1].name}, which is missing" in compare(str(safe), str(pickled)).reason


@pytest.mark.filterwarnings("ignore")
def test_lightning_checkpoints_differ_only_in_their_paths(tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, data, rate):
            super().__init__()
            self.save_hyperparameters()
            self.layer = layer(1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.rate, 0.9)

    for name, rate in {"a": 0.5, "b": 0.5, "c": 0.25}.items():
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path / name, **quiet)
        trainer.fit(Model(Path("data"), rate), torch.utils.data.DataLoader(torch.ones(2, 1)))
    found, names = verdict(tmp_path / "a", tmp_path / "b")
    assert found == "diverges" and {name.rpartition(".")[2] for name in names} == {"best_model_path", "dirpath"}
    assert verdict(tmp_path / "a", tmp_path / "b", "callbacks.*path") == ("reproducible", [])
    names = verdict(tmp_path / "a", tmp_path / "c", "callbacks.*path")[1]
    assert {"state_dict.layer.weight", "hyper_parameters.rate"} <= {name.partition(": ")[2] for name in names}


def test_the_order_of_a_models_layers_counts(folders):
    layers = [("norm", torch.nn.LayerNorm(2)), ("relu", torch.nn.ReLU())]
    for folder, order in zip(folders, (layers, layers[::-1]), strict=True):
        torch.save(torch.nn.Sequential(collections.OrderedDict(order)), folder / "model.pt")
    assert verdict(*folders) == ("diverges", ["model.pt: (order of modules)"])


def test_a_file_of_joblib_is_not_called_damaged(folders):
    import joblib

    for value, folder in enumerate(folders):
        joblib.dump(np.full(3, value), folder / "model.joblib")
    assert "joblib's format" in compare(*map(str, folders)).reason


def test_the_arguments_of_a_transformers_trainer(folders):
    import transformers

    for folder, rate in zip(folders, (0.1, 0.2), strict=True):
        arguments = transformers.TrainingArguments("out", learning_rate=rate, use_cpu=True)
        torch.save(arguments, folder / "training_args.bin")
    assert verdict(*folders) == ("diverges", ["training_args.bin: learning_rate"])
