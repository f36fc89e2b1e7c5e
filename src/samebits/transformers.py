"""`samebits.transformers.Trainer`"""

from __future__ import annotations

import contextlib
import functools
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from samebits.errors import CheckpointError
from samebits.training import accumulation, directory, streams
from samebits.training.accumulation import Accumulation, warn
from samebits.training.feed import Feed
from samebits.training.ranks import from_first

__all__ = ["Trainer"]

_OURS, _WRITTEN_LAST = "samebits.json", "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Transformers' Trainer, which ends on the same weights with any number of ranks and workers, and after any kill.

    The per-device batch size, and accumulation x ranks, must stay the same. For a subclass such as TRL's, write
    `class Exact(samebits.transformers.Trainer, SFTTrainer): pass`.
    """

    _training: _Training | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As the stock method. A checkpoint that a kill left half written gives way to the one before it."""
        _check_settings(self)
        if self.args.device.type == "cpu":
            accumulation.pin_threads()
        checkpoint = from_first(lambda: _whole(resume_from_checkpoint, self.args.output_dir))
        training = _Training(self, checkpoint)
        with patch.object(self, "_training", training), training.taking_over():
            return super().train(checkpoint, *args, **kwargs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The loader has its position from the checkpoint."""
        return dataloader

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint begins with this call, and gets the position in the data."""
        is_checkpoint = _internal_call and output_dir and _CHECKPOINT.fullmatch(Path(output_dir).name)
        if self._training and output_dir and is_checkpoint and self.args.should_save:
            self._training.save(Path(output_dir))
        super().save_model(output_dir, _internal_call)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The stock files are one for each rank that there was, and a kill may have cut any of them short."""
        if self._training and self._training.saved:
            streams.set_states(self._training.saved["generators"])


class _Training:
    """One call of `train`. It wraps methods of the instance, so that it is outside those of any subclass."""

    def __init__(self, trainer: Any, checkpoint: Any) -> None:
        self._trainer, self._args = trainer, trainer.args
        self._accumulation: Accumulation | None = None
        self.saved: dict[str, Any] | None = None
        if isinstance(checkpoint, str) and Path(checkpoint, _WRITTEN_LAST).exists():
            if not Path(checkpoint, _OURS).exists():
                raise CheckpointError(
                    f"{checkpoint} was not written by samebits's Trainer, so its position in the data is in another "
                    "order; finish that run with the stock class, or begin a new one from its weights"
                )
            if not Path(checkpoint, "optimizer.pt").exists():
                warn(f"{checkpoint} has no optimizer, as with save_only_model, so this resume is not exact")
            self.saved = accumulation.read_state(Path(checkpoint, _OURS).read_text(), self._args.device)

    @contextlib.contextmanager
    def taking_over(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in ("get_train_dataloader", "get_batch_samples", "training_step"):
                ours = functools.partial(getattr(self, f"_{name}"), getattr(self._trainer, name))
                stack.enter_context(patch.object(self._trainer, name, ours))
            # This mode sets up mixed precision, and leaves DistributedDataParallel out.
            prepare = functools.partial(self._trainer.accelerator.prepare_model, evaluation_mode=True)
            stack.enter_context(patch.object(self._trainer.accelerator, "prepare_model", prepare))
            yield

    def _get_train_dataloader(self, usual: Callable[[], Any]) -> Feed:
        args, accelerator = self._args, self._trainer.accelerator
        count = args.gradient_accumulation_steps * args.world_size
        with (
            patch.object(args, "gradient_accumulation_steps", count),  # Grouping by length goes by it.
            patch.object(accelerator, "prepare_data_loader", lambda loader, *_, **__: loader),
        ):
            feed = Feed(usual(), count, args.seed if args.data_seed is None else args.data_seed)
        if not hasattr(self, "_feed"):  # A callback may ask for another.
            self._feed = feed
            if self.saved:
                feed.resume(*self.saved["loaders"][0])
        return feed

    def _get_batch_samples(self, usual: Callable[..., Any], batches: Any, count: int, device: Any) -> tuple[Any, Any]:
        """The tokens are counted over all ranks, and not in a stand-in."""
        ours = [batch for _, batch in zip(range(count), batches, strict=False)]
        has_stand_in = ours and self._feed.turns[-1].place is None
        counted = [*ours[:-1], _without_targets(ours[-1])] if has_stand_in else ours
        with patch.object(self._args, "average_tokens_across_devices", True):
            samples, items = usual(iter(counted), count, device)
        return [*samples[:-1], ours[-1]] if has_stand_in else samples, items

    def _training_step(self, usual: Callable[..., Any], *arguments: Any, **keywords: Any) -> torch.Tensor:
        """The loss is weighted as it would be in one process that accumulates the whole batch."""
        trainer, args = self._trainer, self._args
        if self._accumulation is None:
            self._accumulation = Accumulation(trainer.model, self.saved["seed"] if self.saved else args.seed)
        turn = self._accumulation.begin(self._feed)
        own = args.gradient_accumulation_steps, args.average_tokens_across_devices
        args.gradient_accumulation_steps, args.average_tokens_across_devices = self._feed.micro_batches, False
        trainer.current_gradient_accumulation_steps = turn.batch.micro_batches
        try:
            loss = self._accumulation.run(lambda: usual(*arguments, **keywords))
        finally:
            args.gradient_accumulation_steps, args.average_tokens_across_devices = own
        return torch.zeros((), device=args.device) if loss is None else loss.float().to(args.device)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _WRITTEN_LAST).unlink(missing_ok=True)  # It is being replaced, and is not whole until that is back.
        seed = self._accumulation.seed if self._accumulation else self._args.seed
        directory.write(folder / _OURS, accumulation.state_text(seed, {0: self._feed}))


def _without_targets(batch: Any) -> Any:
    names = [name for name in ("labels", "shift_labels") if isinstance(batch, Mapping) and name in batch]
    ignored = {name: torch.full_like(batch[name], -100) for name in names if torch.is_tensor(batch[name])}
    return {**batch, **ignored} if ignored else batch


def _check_settings(trainer: Any) -> None:
    args = trainer.args
    if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
        raise ImportError(f"samebits.transformers needs a newer Transformers than {transformers.__version__}")
    parallelism = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()
    refused = {
        "DeepSpeed, FSDP, or tensor, context or sequence parallelism, which add in orders of their own": (
            trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or parallelism > 1
        ),
        "several GPUs in one process; start one for each with torchrun": args.n_gpu > 1,
        "auto_find_batch_size, which changes the batch": args.auto_find_batch_size,
        "ignore_data_skip, which loses the position in the data": args.ignore_data_skip,
        "split_batches, which makes the per-device size depend on the ranks": args.accelerator_config.split_batches,
        "an optimizer that steps inside the backward pass": any(x in args.optim for x in ("lomo", "layerwise")),
        "a trainer that generates its own batches, as for GRPO": hasattr(args, "num_generations"),
    }
    for what, is_used in refused.items():
        if is_used:
            raise ValueError(f"samebits.transformers.Trainer cannot train exactly with {what}")
    if args.torch_compile:
        warn("torch_compile picks its kernels by the shapes that a rank has seen, so keep all batches of one shape")
    if args.save_only_model:
        warn("save_only_model leaves the optimizer out, so a resume will not be exact")
    if args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
        accumulation.warn_of_plateau("the schedule")
    if any(isinstance(each, transformers.EarlyStoppingCallback) for each in trainer.callback_handler.callbacks):
        accumulation.warn_of_plateau("EarlyStoppingCallback")


def _whole(given: Any, output_dir: str) -> Any:
    """The checkpoint to resume from. What is none of a Trainer's is left for the stock class to judge."""
    if given is True:
        candidates = _newest_first(Path(output_dir))
    elif given and Path(given).is_dir() and _CHECKPOINT.fullmatch(Path(given).name):
        candidates = _newest_first(Path(given).parent)
        candidates = candidates[[each.name for each in candidates].index(Path(given).name) :]
    else:
        return str(given) if given else None
    for folder in candidates:
        if not (flaw := _flaw_of(folder)):
            return str(folder)
        warn(f"{folder} is half written, and is passed over: {flaw}")
    if len(candidates) > 1 or any(_is_finished(each) for each in candidates):
        raise CheckpointError(f"no checkpoint in {candidates[0].parent} is whole")
    if candidates:
        warn("the only checkpoint is half written, so training begins anew")
    return None if candidates else given


def _newest_first(folder: Path) -> list[Path]:
    return [each for each in directory.newest_first(folder, _CHECKPOINT) if each.is_dir()]


def _is_finished(folder: Path) -> bool:
    """Whether its save came to an end. If it has a flaw all the same, it is damaged, and earlier ones may be gone."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return bool(json.loads((folder / _WRITTEN_LAST).read_bytes()))
    return False


def _flaw_of(folder: Path) -> str | None:
    """After a power cut, the last file may be whole and an earlier one not."""
    import safetensors

    for path in (folder / _WRITTEN_LAST, *folder.glob(_OURS), *folder.glob("*.pt"), *folder.glob("*.safetensors")):
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            else:
                with zipfile.ZipFile(path) if path.suffix == ".pt" else safetensors.safe_open(path, "pt"):
                    pass
        except FileNotFoundError:
            return f"it has no {path.name}"
        except (ValueError, zipfile.BadZipFile, safetensors.SafetensorError):
            return f"{path.name} is cut short"
    return None
