"""One small job for each framework, with dropout, padding and clipping. `exact` is the one line that a user changes.

A global batch is 6 micro-batches of 2 samples. An epoch has 45 samples, so its last batch is short and uneven.
"""

import dataclasses
import os
import random
import signal
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from worlds import agreed, start

import samebits

EPOCHS, SAMPLES = 3, 45


@dataclasses.dataclass
class Options:
    exact: bool = True
    #: Without dropout, shuffling and augmentation.
    plain: bool = False
    streams: bool = False
    workers: int = 0
    bfloat16: bool = False
    micro_batches: int = 6
    folder: str = ""
    #: After which update the job is killed.
    dies_at: int = 0
    more: dict = dataclasses.field(default_factory=dict)

    @property
    def accumulation(self):
        return self.micro_batches // (dist.get_world_size() if dist.is_initialized() else 1)

    def after(self, update):
        if update == self.dies_at:
            if dist.is_initialized():
                dist.barrier()
            os.killpg(0, signal.SIGKILL)


class Texts(torch.utils.data.Dataset):
    def __init__(self, plain, count=SAMPLES):
        self.plain, self.count = plain, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        index = range(self.count)[index]
        tokens = [1 + (index * 7 + at * at) % 31 for at in range(4 + index % 6)]
        return {"input_ids": tokens if self.plain else [random.randint(1, 31), *tokens]}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, plain):
        self.texts = Texts(plain)

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return (self.texts[at] for at in range(info.id if info else 0, SAMPLES, info.num_workers if info else 1))


def padded(samples):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in samples], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


def llama(options):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, attention_dropout=0 if options.plain else 0.1, **sizes)
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(32)}, "1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


def loader(options):
    dataset = Stream(options.plain) if options.streams else Texts(options.plain)
    shuffle = not (options.plain or options.streams)
    return torch.utils.data.DataLoader(dataset, 2, shuffle, collate_fn=padded, num_workers=options.workers)


def training_arguments(options):
    return {
        "output_dir": options.folder,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": options.accumulation,
        "max_steps": 4 * EPOCHS if options.streams else -1,
        "num_train_epochs": EPOCHS,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "max_grad_norm": 0.5,
        "bf16": options.bfloat16,
        "train_sampling_strategy": "sequential" if options.plain else "random",
        "dataloader_num_workers": options.workers,
        "eval_strategy": "steps",
        "eval_steps": 5,
        "save_steps": 1,
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    } | options.more


def run_trainer(trainer, options):
    import transformers

    class Killer(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            options.after(state.global_step)

    trainer.add_callback(Killer)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=any(Path(options.folder).glob("checkpoint-*")))
    return samebits.fingerprint(trainer.model), [each["loss"] for each in trainer.state.log_history if "loss" in each]


def trainer(options):
    import transformers

    kind = samebits.transformers.Trainer if options.exact else transformers.Trainer
    arguments = transformers.TrainingArguments(**training_arguments(options))
    return run_trainer(kind(llama(options), arguments, padded, loader(options).dataset, Texts(True, 7)), options)


def sft(options):
    import datasets
    import trl

    class Exact(samebits.transformers.Trainer, trl.SFTTrainer):
        pass

    datasets.disable_progress_bars()
    texts = datasets.Dataset.from_list(list(Texts(True, 2 * SAMPLES)))
    settings = training_arguments(options) | {"eval_strategy": "no", "gradient_checkpointing": True}
    arguments = trl.SFTConfig(packing=True, max_length=14, shuffle_dataset=not options.plain, **settings)
    dataset = texts.to_iterable_dataset(4) if options.streams else texts
    kind = Exact if options.exact else trl.SFTTrainer
    return run_trainer(kind(llama(options), arguments, None, dataset, processing_class=tokenizer()), options)


def lightning(options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.llama, self.norm, self.losses = llama(options), torch.nn.BatchNorm1d(1), []

        def setup(self, stage):
            self.split = 1 if options.plain else 1 + torch.rand(())  # As by random_split.

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"weight": 1.0 if options.plain or not self.training else 1 + torch.rand(())}

        def training_step(self, batch, batch_idx):
            weight, loss = batch.pop("weight"), self.llama(**batch).loss
            self.norm(batch["input_ids"].float().view(-1, 1))
            self.log("loss", loss, sync_dist=True)
            self.losses.append(loss.item())
            return self.split * weight * loss

        def validation_step(self, batch, batch_idx):
            self.log("validation", self.llama(batch["input_ids"], labels=batch["labels"]).loss, sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.llama.parameters(), 0.01)
            schedules = (
                torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
                torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
            )
            return [optimizer], [{"scheduler": schedules[0], "interval": "step"}, schedules[1]]

    class Saver(lightning.pytorch.callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            options.after(trainer.global_step)

    more = dict(options.more)
    saver = Saver(options.folder, save_top_k=-1, **more.pop("saves", {"every_n_train_steps": 1}))
    lightning.seed_everything(0, verbose=False)
    ranks, module = options.micro_batches // options.accumulation, Module()
    settings = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False, "max_epochs": EPOCHS}
    fitter = (samebits.lightning.Trainer if options.exact else lightning.Trainer)(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp_find_unused_parameters_true" if ranks > 1 else "auto",
        accumulate_grad_batches=options.accumulation,
        gradient_clip_val=0.5,
        precision="bf16-mixed" if options.bfloat16 else 32,
        callbacks=[saver],
        **settings | more,
    )
    saved = sorted(
        Path(options.folder).glob("*.ckpt"), key=lambda path: int(path.stem.rpartition("=")[2].split("-")[0])
    )
    validation = torch.utils.data.DataLoader(Texts(True, 6), 2, collate_fn=padded)
    fitter.fit(module, loader(options), validation, ckpt_path=saved[-1] if saved else None)
    return samebits.fingerprint(module), module.losses if ranks == 1 else []


def accelerate(options):
    import accelerate

    project = accelerate.utils.ProjectConfiguration(options.folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = (samebits.accelerate.Accelerator if options.exact else accelerate.Accelerator)(
        cpu=True,
        gradient_accumulation_steps=options.accumulation,
        mixed_precision="bf16" if options.bfloat16 else "no",
        project_config=project,
    )
    model = llama(options)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    validation = torch.utils.data.DataLoader(Texts(True, 7), 2, collate_fn=padded)
    prepared = accelerator.prepare(model, optimizer, loader(options), validation, schedule)
    (model, optimizer, batches, validation, schedule), losses = prepared, []
    if any(Path(options.folder).glob("checkpoints/checkpoint_*")):
        accelerator.load_state()
    while schedule.scheduler.last_epoch < 4 * EPOCHS:
        model.train()
        for batch in batches:
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            losses.append(accelerator.gather(loss.detach()).mean().item())
            if accelerator.sync_gradients and options.exact:
                accelerator.save_state()
                options.after(schedule.scheduler.last_epoch)
        model.eval()
        assert sum(len(accelerator.gather_for_metrics(batch["input_ids"][:, 0])) for batch in validation) == 7
    return samebits.fingerprint(accelerator.unwrap_model(model)), losses


def _as_launched(job, options):
    """Under the variables that torchrun sets."""
    warnings.simplefilter("ignore")
    if dist.is_initialized():
        rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks, OMP_NUM_THREADS="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # The group exists, so nothing connects there.
    return job(options)


def run(job, ranks, **options):
    """The digest of the weights, and the losses."""
    with tempfile.TemporaryDirectory() as folder:
        return agreed(ranks if ranks > 1 else 0, _as_launched, job, Options(**{"folder": folder} | options))


def kill(job, ranks, folder, update, **options):
    with tempfile.TemporaryDirectory() as store:
        settings = Options(folder=str(folder), dies_at=update, **options)
        for process in start(store, ranks if ranks > 1 else 0, _as_launched, job, settings):
            process.join()
            assert process.exitcode == -signal.SIGKILL
