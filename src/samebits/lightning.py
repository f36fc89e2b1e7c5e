"""`samebits.lightning.Trainer`"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.plugins.io import TorchCheckpointIO

from samebits.errors import CheckpointError
from samebits.training import accumulation, streams
from samebits.training.accumulation import Accumulation, warn
from samebits.training.feed import Feed
from samebits.training.ranks import from_first

__all__ = ["Trainer"]

_KEY = "samebits"


class Trainer(pl.Trainer):  # type: ignore[misc]
    """Lightning's Trainer, which ends on the same weights with any number of devices and workers, and after any kill.

    The loader's batch size, and `accumulate_grad_batches` x devices, must stay the same.
    """

    def fit(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """As the stock method. A checkpoint that is cut short gives way to the one before it."""
        if self.strategy.root_device.type == "cpu":
            accumulation.pin_threads()  # Before the launcher chooses a count.
        reset_seed()  # As with several devices, so that a random split in `setup` is the same with one.
        self.callbacks: list[Any] = [_Exact(), *(each for each in self.callbacks if not isinstance(each, _Exact))]
        super().fit(model, *args, **kwargs)


class _Exact(pl.Callback):  # type: ignore[misc]
    """For one call of `fit`, it wraps methods of the strategy, in each process that trains."""

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit":
            return
        _check_settings(trainer, module)
        self._trainer, self._own_count = trainer, trainer.accumulate_grad_batches
        self._seed = from_first(torch.initial_seed)
        self._feed: Feed | None = None
        self._saved: dict[str, Any] | None = None
        self._is_in_batch, self._wrapped = False, contextlib.ExitStack()
        strategy = trainer.strategy
        # The public `process_dataloader` comes too late: by then a DistributedSampler has replaced the user's.
        self._wrap(trainer._data_connector, "_prepare_dataloader", self._prepare_loader)
        self._wrap(strategy.precision_plugin, "convert_input", self._begin_turn)
        self._wrap(strategy, "training_step", self._training_step)
        self._wrap(strategy, "backward", self._backward)
        if isinstance(strategy, strategies.DDPStrategy):
            self._wrap(strategy, "configure_ddp", lambda usual: None)
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            self._wrap(strategy.checkpoint_io, "save_checkpoint", _save_whole)
            self._wrap(strategy.checkpoint_io, "load_checkpoint", _load_whole)

    def _wrap(self, owner: object, name: str, ours: Callable[..., Any]) -> None:
        self._wrapped.enter_context(patch.object(owner, name, functools.partial(ours, getattr(owner, name))))

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit" and hasattr(self, "_wrapped"):
            trainer.accumulate_grad_batches = self._own_count
            self._wrapped.close()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.teardown(trainer, module, "fit")

    def _prepare_loader(self, usual: Callable[..., Any], loader: Any, shuffle: bool, mode: Any) -> Any:
        if mode != "train":
            return usual(loader, shuffle=shuffle, mode=mode)
        trainer, limit, earlier = self._trainer, self._trainer.limit_train_batches, self._feed
        most = limit // self._own_count if isinstance(limit, int) else None
        self._feed = feed = Feed(loader, self._own_count * trainer.world_size, self._seed, most_batches=most)
        if self._saved and earlier is None:
            feed.resume(*self._saved["loaders"][0])
        else:
            feed.set_position({**feed.position, "epoch": trainer.current_epoch})
        return feed

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._feed is None or trainer.train_dataloader is not self._feed:
            raise ValueError("samebits.lightning.Trainer trains exactly on one DataLoader, and not on several")
        if any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers):
            raise ValueError("samebits.lightning.Trainer cannot train exactly with LBFGS, which repeats a micro-batch")
        if any(each.reduce_on_plateau for each in trainer.lr_scheduler_configs):
            accumulation.warn_of_plateau("ReduceLROnPlateau")
        self._accumulation = Accumulation(module, self._seed)
        if self._saved:
            streams.set_states(self._saved["generators"])

    def _begin_turn(self, usual: Callable[[Any], Any], batch: Any) -> Any:
        """This is the first that Lightning does with a batch, before the hooks that may augment it."""
        if self._trainer.training:
            assert self._feed is not None
            self._turn, self._is_in_batch = self._accumulation.begin(self._feed), True
        return usual(batch)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        is_in_step = self._turn.is_first == (batch_idx % self._own_count == 0)
        if trainer.accumulate_grad_batches != self._own_count or not is_in_step:
            raise RuntimeError("exact training needs every update to accumulate the same number of micro-batches")

    def _training_step(self, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (output := usual(*args, **kwargs)) is None:
            self._accumulation.run(lambda: None)
        else:  # Lightning now divides the loss by this, and is to do so as one process would.
            self._trainer.accumulate_grad_batches = self._own_count * self._trainer.world_size
        return output

    def _backward(self, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._trainer.accumulate_grad_batches = self._own_count
        self._accumulation.run(lambda: usual(*args, **kwargs))

    def on_train_batch_end(self, *_: Any) -> None:
        self._is_in_batch = False

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if (feed := getattr(self, "_feed", None)) is not None:
            more = {"is_in_batch": self._is_in_batch, "accumulation": self._own_count}
            checkpoint[_KEY] = accumulation.state_text(self._seed, {0: feed}, **more)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit" or not checkpoint.get("global_step"):
            return
        if _KEY not in checkpoint:
            warn("this checkpoint was not written by samebits's Trainer, so the data goes on from an epoch's start")
            _set_progress(checkpoint["loops"]["fit_loop"], checkpoint["epoch"] + 1, 0, 1)
            return
        self._saved = saved = accumulation.read_state(checkpoint[_KEY], trainer.strategy.root_device)
        self._seed, position = saved["seed"], saved["loaders"][0][1]
        if saved["is_in_batch"]:
            warn("this checkpoint was made in the middle of a micro-batch, so the resume may not be exact")
        batches, scale = position["batches"] * self._own_count, self._own_count / saved["accumulation"]
        _set_progress(checkpoint["loops"]["fit_loop"], position["epoch"], batches, scale)


def _set_progress(loop: dict[str, Any], epoch: int, batches: int, scale: float) -> None:
    """Lightning counts a rank's micro-batches, and resumes in another way for each hook that may have saved.

    So its counts are set to what they are between two updates, on the ranks that there are now.
    """
    begun = epoch + bool(batches)
    for counts in loop["epoch_progress"].values():
        counts.update(ready=begun, started=begun, processed=epoch, completed=epoch)
    progress = loop["epoch_loop.batch_progress"]
    before = round((progress["total"]["ready"] - (progress["current"]["ready"] if batches else 0)) * scale)
    progress["current"] = dict.fromkeys(progress["current"], batches)
    progress["total"] = dict.fromkeys(progress["total"], before + batches)
    progress["is_last_batch"] = False
    validation = loop["epoch_loop.val_loop.batch_progress"]
    validation.update({name: dict.fromkeys(validation[name], 0) for name in ("current", "total")}, is_last_batch=False)


def _check_settings(trainer: Any, module: Any) -> None:
    strategy, limit = trainer.strategy, trainer.limit_train_batches
    is_plain = isinstance(strategy, strategies.SingleDeviceStrategy | strategies.DDPStrategy)
    refused = {
        f"{type(strategy).__name__}, which adds in an order of its own": (
            not is_plain or strategy.handles_gradient_accumulation
        ),
        "manual optimization; use samebits.DataParallel there": not module.automatic_optimization,
        "a training_step that takes dataloader_iter": "dataloader_iter"
        in inspect.signature(module.training_step).parameters,
        "GradientAccumulationScheduler, which changes the batch": any(
            isinstance(each, callbacks.GradientAccumulationScheduler) for each in trainer.callbacks
        ),
        "a limit_train_batches that is no multiple of accumulate_grad_batches": (
            limit % trainer.accumulate_grad_batches if isinstance(limit, int) else limit != 1
        ),
    }
    for what, is_used in refused.items():
        if is_used:
            raise ValueError(f"samebits.lightning.Trainer cannot train exactly with {what}")
    if isinstance(limit, int) and not trainer.fast_dev_run:
        warn("limit_train_batches counts one rank's micro-batches, so keep its ratio to accumulate_grad_batches")
    if any(isinstance(each, callbacks.EarlyStopping) for each in trainer.callbacks):
        accumulation.warn_of_plateau("EarlyStopping")


def _save_whole(usual: Callable[..., None], checkpoint: Any, path: Any, **options: Any) -> None:
    """Lightning copies a file into place if its temporary folder is on another disk, and a kill may cut that short."""
    if "://" in str(path):
        usual(checkpoint, path, **options)
        return
    partial = Path(path).absolute().with_name(f".{Path(path).name}.partial")
    usual(checkpoint, partial, **options)
    os.replace(partial, path)


def _load_whole(usual: Callable[..., Any], path: Any, *args: Any, **options: Any) -> Any:
    if os.path.isfile(path) and _is_cut_short(Path(path)):
        others = sorted(Path(path).parent.glob(f"*{Path(path).suffix}"), key=os.path.getmtime, reverse=True)
        if not (whole := next((each for each in others if zipfile.is_zipfile(each)), None)):
            raise CheckpointError(f"{path} is cut short, and no other checkpoint beside it is whole")
        warn(f"{path} is cut short, so training resumes from {whole}")
        path = whole
    return usual(path, *args, **options)


def _is_cut_short(path: Path) -> bool:
    with path.open("rb") as file:
        return b"PK".startswith(file.read(2)) and not zipfile.is_zipfile(file)
