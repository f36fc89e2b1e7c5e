"""Trainer, SFTTrainer, Lightning and Accelerate, each by one changed line."""

import functools
import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jobs
import pytest
import torch
from jobs import kill, run
from worlds import agreed, on_ranks

import samebits

IMPORTS = {
    jobs.trainer: ["samebits.transformers"],
    jobs.sft: ["samebits.transformers", "trl.trainer.sft_trainer"],
    jobs.lightning: ["samebits.lightning"],
    jobs.accelerate: ["samebits.accelerate"],
}


def _after_imports(name, job, arguments):
    for module in [*IMPORTS[job], "transformers.models.llama.modeling_llama"]:
        importlib.import_module(module)
    globals()[name].__wrapped__(job=job, **arguments)


def in_one_import(test):
    """The test runs in a process that has imported the framework, and forks its ranks from there."""

    @functools.wraps(test)
    def wrapper(job, **arguments):
        agreed(0, _after_imports, test.__name__, job, arguments)

    return wrapper


def each_job(*some):
    return pytest.mark.parametrize("job", some or IMPORTS, ids=lambda job: job.__name__)


@each_job()
@pytest.mark.parametrize("streams", [False, True])
@in_one_import
def test_one_digest_on_any_ranks_and_after_a_kill(job, streams, tmp_path):
    options = {"streams": streams, "bfloat16": streams}
    digest = run(job, 1, **options)[0]
    assert run(job, 2, workers=2, **options)[0] == digest == run(job, 3, **options)[0]
    kill(job, 3, tmp_path, 6, **options)
    assert run(job, 2, folder=str(tmp_path), **options)[0] == digest


@each_job()
@in_one_import
def test_the_stock_class_has_the_same_losses_and_no_one_digest(job):
    (_, ours), (_, theirs) = (run(job, 1, plain=True, exact=exact) for exact in (True, False))
    assert len(ours) >= 12 and ours == pytest.approx(theirs, rel=1e-4)
    assert run(job, 1, exact=False)[0] != run(job, 2, exact=False)[0]


@each_job(jobs.trainer)
@in_one_import
def test_so_it_is_with_a_stream(job):
    (_, ours), (_, theirs) = (run(job, 1, plain=True, streams=True, exact=exact) for exact in (True, False))
    assert len(ours) == 12 and ours == pytest.approx(theirs, rel=1e-4)
    options = {"exact": False, "streams": True, "more": {"accelerator_config": {"dispatch_batches": False}}}
    assert run(job, 1, **options)[0] != run(job, 2, **options)[0]


@each_job(jobs.trainer, jobs.lightning, jobs.accelerate)
@pytest.mark.parametrize("streams", [False, True])
@in_one_import
def test_a_kill_after_any_update_and_a_changed_batch(job, streams, tmp_path):
    for update in (1, 3, 4, 5, 8, 11):  # An epoch has four.
        kill(job, 1, tmp_path, update, streams=streams)
    with pytest.raises(samebits.CheckpointError, match="made with a global batch of 6 micro-batches of 2 samples"):
        run(job, 1, folder=str(tmp_path), streams=streams, micro_batches=4)
    assert run(job, 1, folder=str(tmp_path), streams=streams)[0] == run(job, 1, streams=streams)[0]


@each_job(jobs.lightning)
@in_one_import
def test_lightning_resumes_from_each_hook_that_saves(job, tmp_path):
    digest = run(job, 1)[0]
    at_epoch_end = {"saves": {}}
    at_validation = {"saves": {"save_on_train_epoch_end": False}, "val_check_interval": 3}  # Inside an update.
    for number, more in enumerate([at_epoch_end, at_validation, at_epoch_end | {"max_steps": 12, "max_epochs": -1}]):
        kill(job, 3, folder := tmp_path / str(number), 5 if more is at_validation else 4, more=more)
        assert run(job, 1, folder=str(folder), more=more)[0] == digest, more
    # The stock class opens them, and one that is cut short gives way.
    kill(job, 1, folder := tmp_path / "cut", 6)
    shutil.copytree(folder, tmp_path / "stock")
    assert run(job, 1, folder=str(tmp_path / "stock"), exact=False)[0] != digest
    os.truncate(next(folder.glob("*step=6.ckpt")), 1000)
    assert run(job, 1, folder=str(folder))[0] == digest
    with pytest.raises(ValueError, match="limit_train_batches"):
        run(job, 1, more={"limit_train_batches": 0.5})


@each_job(jobs.trainer)
@in_one_import
def test_the_trainer_passes_over_half_written_folders(job, tmp_path):
    digest = run(job, 1)[0]
    kill(job, 2, tmp_path / "cut", 6)
    shutil.copytree(tmp_path / "cut", tmp_path / "stock")
    assert run(job, 1, folder=str(tmp_path / "stock"), exact=False)[0] != digest
    (tmp_path / "cut/checkpoint-6/trainer_state.json").unlink()
    os.truncate(tmp_path / "cut/checkpoint-5/optimizer.pt", 100)
    os.truncate(tmp_path / "cut/checkpoint-4/rng_state_1.pth", 100)
    assert run(job, 2, folder=str(tmp_path / "cut"))[0] == digest
    (tmp_path / "first/checkpoint-1").mkdir(parents=True)
    assert run(job, 1, folder=str(tmp_path / "first"))[0] == digest
    with pytest.raises(samebits.CheckpointError, match="not written by samebits"):
        shutil.rmtree(tmp_path / "stock")
        run(job, 1, folder=str(tmp_path / "stock"), exact=False)
        run(job, 1, folder=str(tmp_path / "stock"))
    with pytest.raises(ValueError, match="auto_find_batch_size"):
        run(job, 1, more={"auto_find_batch_size": True})
    by_length = {"train_sampling_strategy": "group_by_length", "dataloader_drop_last": True}
    assert run(job, 1, plain=True, more=by_length)[0] == run(job, 3, plain=True, more=by_length)[0]


def with_own_step(options):
    import transformers

    class Own(samebits.transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model.train()(**inputs).loss / self.args.gradient_accumulation_steps
            self.accelerator.backward(loss)
            return loss.detach()

    arguments = transformers.TrainingArguments(**jobs.training_arguments(options) | {"eval_strategy": "no"})
    return jobs.run_trainer(Own(jobs.llama(options), arguments, jobs.padded, jobs.Texts(False)), options)


def with_our_loader(options):
    import transformers

    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            return samebits.DataLoader(jobs.Texts(False), 2, True, collate_fn=jobs.padded, num_workers=options.workers)

    arguments = transformers.TrainingArguments(**jobs.training_arguments(options))
    return jobs.run_trainer(
        Own(jobs.llama(options), arguments, jobs.padded, jobs.Texts(False), jobs.Texts(True, 2)), options
    )


@each_job(jobs.trainer)
@in_one_import
def test_a_training_step_of_the_users_and_our_loader_under_the_stock_trainer(job, tmp_path):
    assert run(with_own_step, 1)[0] == run(with_own_step, 3)[0]
    kill(with_our_loader, 1, tmp_path, 6)
    kill(with_our_loader, 1, tmp_path, 7, workers=1)
    assert run(with_our_loader, 1, folder=str(tmp_path))[0] == run(with_our_loader, 1)[0]


def first_batch_under_accelerate(options):
    import warnings

    import accelerate

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        next(iter(accelerate.Accelerator(cpu=True).prepare(samebits.DataLoader(range(8), 2, **options.more))))
    return [str(each.message) for each in caught if each.category is samebits.ReproducibilityWarning]


@each_job(jobs.accelerate)
@in_one_import
def test_a_loader_that_gives_each_rank_the_same_samples_warns(job):
    [message] = run(first_batch_under_accelerate, 2)
    assert "gives every rank the same samples" in message
    assert not run(first_batch_under_accelerate, 2, more={"micro_batch_size": 1}) + run(first_batch_under_accelerate, 1)


def mistaken_loop(options):
    accelerator, model = samebits.accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
    samples = torch.arange(8.0)[:, None] + accelerator.process_index * options.more["by_rank"]
    optimizer, loader = torch.optim.SGD(model.parameters()), torch.utils.data.DataLoader(samples, 2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()


@each_job(jobs.accelerate)
@in_one_import
def test_a_data_set_for_each_rank_and_a_plain_backward_are_refused(job):
    with pytest.raises(samebits.ReplicaMismatchError, match="different training sets"):
        run(mistaken_loop, 2, more={"by_rank": True})
    with pytest.raises(RuntimeError, match=r"needs accelerator\.backward"):
        run(mistaken_loop, 2, more={"by_rank": False})


def test_lightning_moves_a_batch_of_micro_batches():
    from lightning.fabric.utilities import move_data_to_device

    batch = next(iter(samebits.DataLoader(jobs.Texts(True), 4, collate_fn=jobs.padded, micro_batch_size=2)))
    moved = move_data_to_device(batch, torch.device("meta"))
    assert (moved.size, len(moved)) == (4, 2) and all(each["labels"].is_meta for each in moved)


def die_in_a_save(folder, number):
    import itertools

    accelerator, model = samebits.accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
    if number < 0:
        accelerator.load_state(folder)
        return model.bias.item(), optimizer.param_groups[0]["lr"]
    calls = itertools.count(1)

    def deadly(usual):
        return lambda *args, **kwargs: os._exit(0) if next(calls) == number else usual(*args, **kwargs)

    torch.nn.init.constant_(model.bias, number)
    optimizer.param_groups[0]["lr"] = number
    os.replace, os.rename, torch.save = deadly(os.replace), deadly(os.rename), deadly(torch.save)
    accelerator.save_state(folder)
    return "saved"


@each_job(jobs.accelerate)
@in_one_import
def test_accelerate_overwrites_a_folder_wholly_or_not_at_all(job, tmp_path):
    on_ranks(0, die_in_a_save, folder := tmp_path / "latest", 0)
    (folder / "notes.txt").write_text("mine")
    found = []
    for number in range(1, 8):
        with pytest.raises(FileNotFoundError):
            on_ranks(0, die_in_a_save, folder, number)
        found.append(agreed(0, die_in_a_save, folder, -1))
    assert all(bias == rate for bias, rate in found) and found[0][0] == 0 and found[-1][0] == 7
    assert (folder / "notes.txt").read_text() == "mine"


def test_the_example_is_killed_on_two_ranks_and_resumed_on_one(project):
    example, torchrun = Path(__file__).parents[2] / "examples/finetune.py", "-m torch.distributed.run --standalone"

    def finetune(launcher, *arguments):
        command = [sys.executable, *launcher.split(), example, "--steps", "4", *arguments]
        done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
        return re.findall(r"fingerprint (\w+)", done.stdout) or done.stderr

    assert "SIGKILL" in finetune(f"{torchrun} --nproc-per-node 2", "--kill-after", "3")
    assert os.listdir(project.folder / "finetuned") == ["checkpoint-3"]
    [resumed] = finetune("")
    shutil.rmtree(project.folder / "finetuned")
    assert [resumed] == finetune("")
    shutil.rmtree(project.folder / "finetuned")
