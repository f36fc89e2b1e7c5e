"""`samebits.accelerate.Accelerator`"""

from __future__ import annotations

import contextlib
import copy
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import accelerate
import torch

from samebits.errors import CheckpointError
from samebits.training import accumulation, directory, staging, streams
from samebits.training.accumulation import Accumulation, warn
from samebits.training.feed import Feed
from samebits.training.ranks import from_first

__all__ = ["Accelerator"]

_OURS = "samebits.json"
_NUMBERED = re.compile(r"checkpoint_(\d+)")


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Accelerate's class, whose loop ends on the same weights with any number of ranks and workers, and after any kill.

    The loader's batch size, and `gradient_accumulation_steps` x ranks, must stay the same.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        kind = self.distributed_type.value
        if not (kind == "NO" or kind.startswith("MULTI_")) or self.parallelism_config:
            raise ValueError(f"samebits.accelerate.Accelerator cannot train exactly with {kind} or sharded models")
        if self.split_batches:
            raise ValueError("split_batches makes the per-device size depend on the ranks, so it cannot be exact")
        if self.device.type == "cpu":
            accumulation.pin_threads()
        self._exact = _Training(self)

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """It is not wrapped in DistributedDataParallel."""
        if not evaluation_mode:
            self._exact.add_model(model)
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        """A pass is for training if it begins with gradients on and a model in training mode. Others are as usual."""
        if isinstance(data_loader, _Loader):
            return data_loader
        return self._exact.add_loader(data_loader, super().prepare_data_loader(_copied(data_loader), *args, **kwargs))

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """It refuses gradients that have not come through `backward`, and so are one rank's own."""
        prepared = super().prepare_optimizer(optimizer, *args, **kwargs)
        prepared.optimizer.register_step_pre_hook(self._exact.before_step)
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """It steps once for an update, and not once for each rank."""
        prepared = super().prepare_scheduler(scheduler)
        prepared.split_batches = True
        if self.num_processes > 1 and self.step_scheduler_with_optimizer:
            warn("a schedule moves once for each update, so do not multiply its length by the number of ranks")
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            accumulation.warn_of_plateau("ReduceLROnPlateau")
        return prepared

    @contextlib.contextmanager
    def accumulate(self, *models: Any) -> Iterator[None]:
        """As the stock method."""
        self.sync_gradients, self._exact.accumulates = self._exact.turn().is_last, True
        yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """Once for each batch of the loader. `.grad` is set by the last of an update."""
        self._exact.backward(loss, kwargs)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """After `load_state`, the loader has its position already."""
        if isinstance(dataloader, _Loader) and dataloader.is_resumed:
            return dataloader
        raise ValueError("a loader of samebits's Accelerator resumes through load_state, and skips nothing else")

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The main process writes it all. The folder gets its name, or its new files, only once they are whole."""
        project = self.project_configuration
        is_numbered = project.automatic_checkpoint_naming
        if is_numbered:
            output_dir = Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
        folder = Path(output_dir)
        if not self.is_main_process:
            project.iteration += 1
            return folder
        if is_numbered and folder.exists():
            raise ValueError(f"the checkpoint {folder} exists already; call load_state() to go on from there")
        hidden = staging.begin(folder)
        with patch.object(project, "automatic_checkpoint_naming", False):
            super().save_state(str(hidden), *args, **kwargs)
        directory.write(hidden / _OURS, self._exact.state_text())
        staging.commit(hidden, folder)
        if is_numbered and project.total_limit:
            others = [each for each in directory.newest_first(folder.parent, _NUMBERED) if each != folder]
            for old in others[project.total_limit - 1 :]:
                directory.remove(old)
        return folder

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """Every rank must call it. It also puts the training loader where it was."""
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            folder = Path(self.project_dir, "checkpoints")
            if not (numbered := from_first(lambda: directory.newest_first(folder, _NUMBERED))):
                raise CheckpointError(f"there is no whole checkpoint in {folder}")
            input_dir = numbered[0]
            self.project_configuration.iteration = int(input_dir.name.partition("_")[2]) + 1
        if input_dir is not None:
            input_dir = os.path.expanduser(input_dir)
            from_first(lambda: staging.settle(Path(input_dir)))
        super().load_state(input_dir, *args, **kwargs)
        if Path(input_dir, _OURS).exists():
            self._exact.resume(accumulation.read_state(Path(input_dir, _OURS).read_text(), self.device))
        else:
            warn(f"{input_dir} was not written by samebits's Accelerator, so the data begins anew")


def _copied(loader: Any) -> Any:
    """With samplers of its own, since Accelerate gives them a generator if there are several ranks."""
    twin = copy.copy(loader)
    for name in ("sampler", "batch_sampler"):
        if name in getattr(loader, "__dict__", ()):
            vars(twin)[name] = _copied(getattr(loader, name))
    return twin


class _Training:
    """What has been prepared, and the micro-batch that the loop is at."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator, self._models, self.loaders = accelerator, torch.nn.ModuleList(), list[_Loader]()
        self._accumulation: Accumulation | None = None
        self.seed = 0
        self.accumulates = self._has_warned = False

    def add_model(self, model: torch.nn.Module) -> None:
        if model not in list(self._models):
            self._models.append(model)
            self._accumulation = None

    @property
    def is_training(self) -> bool:
        return torch.is_grad_enabled() and any(each.training for each in self._models)

    def add_loader(self, original: Any, prepared: Any) -> _Loader:
        if not self.loaders:
            self.seed = from_first(torch.initial_seed)
        self.loaders.append(_Loader(self, original, prepared))
        return self.loaders[-1]

    def micro_batches(self, feed: Feed, *, is_resumed: bool) -> Iterator[Any]:
        accelerator = self.accelerator
        self._accumulation = adding = self._accumulation or Accumulation(self._models, self.seed)
        adding.seed = self.seed
        for batch in feed:
            adding.begin(feed)
            yield accelerate.utils.send_to_device(batch, accelerator.device) if accelerator.device_placement else batch
            if adding.turn and is_resumed:
                raise RuntimeError("load_state has put the loader where it was, so the loop must not skip batches")
            if adding.turn:  # The loop has left this one out.
                adding.run(lambda: None)
            is_resumed = False

    def turn(self) -> Any:
        if self._accumulation is None or self._accumulation.turn is None:
            raise RuntimeError(
                "exact training takes one backward pass for each batch, in a loop over a prepared loader that begins "
                "after model.train(), and fetches no batch ahead"
            )
        return self._accumulation.turn

    def backward(self, loss: torch.Tensor, options: dict[str, Any]) -> None:
        accelerator, turn = self.accelerator, self.turn()
        if accelerator.gradient_accumulation_steps > 1 and not self.accumulates:
            raise RuntimeError("with gradient_accumulation_steps, put the step inside accelerator.accumulate(model)")
        earlier = (
            next((x.grad for x in self._models.parameters() if x.grad is not None), None) if turn.is_last else None
        )
        if earlier is not None and not self._has_warned and earlier.any():
            self._has_warned = True
            warn("gradients add up over several batches, which is not exact; use gradient_accumulation_steps")
        weighted = loss / (accelerator.gradient_accumulation_steps * accelerator.num_processes)
        assert self._accumulation is not None
        self._accumulation.run(
            lambda: (accelerator.scaler.scale(weighted) if accelerator.scaler else weighted).backward(**options)
        )

    def before_step(self, *_: object) -> None:
        is_open = self._accumulation is not None and self._accumulation.turn is not None
        if is_open and any(each.grad is not None and each.grad.any() for each in self._models.parameters()):
            raise RuntimeError("exact training needs accelerator.backward(loss), in place of loss.backward()")

    def state_text(self) -> str:
        feeds = {number: each.feed for number, each in enumerate(self.loaders) if each.feed is not None}
        return accumulation.state_text(self.seed, feeds)

    def resume(self, saved: dict[str, Any]) -> None:
        if saved["loaders"]:
            self.seed = saved["seed"]
        for number, each in saved["loaders"].items():
            if number < len(self.loaders):
                self.loaders[number].for_training().resume(*each)
                self.loaders[number].is_resumed = True
            elif self.loaders:
                raise CheckpointError("prepare the same loaders, in the same order, before load_state")
        streams.set_states(saved["generators"])


class _Loader:
    """A prepared loader, with the attributes of the stock one."""

    def __init__(self, training: _Training, original: Any, prepared: Any) -> None:
        self._training, self._original, self._prepared = training, original, prepared
        self.feed: Feed | None = None
        self.is_resumed = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._prepared, name)

    def __len__(self) -> int:
        # With drop_last, the stock loader drops a round that not all ranks have a batch for.
        return len(self.for_training() if self._original.drop_last else self._prepared)

    def for_training(self) -> Feed:
        if self.feed is None:
            accelerator = self._training.accelerator
            count = accelerator.gradient_accumulation_steps * accelerator.num_processes
            self.feed = Feed(self._original, count, self._training.seed)
        return self.feed

    def __iter__(self) -> Iterator[Any]:
        if not self._training.is_training:
            usual: Iterator[Any] = iter(self._prepared)
            return usual
        is_resumed, self.is_resumed = self.is_resumed, False
        return self._training.micro_batches(self.for_training(), is_resumed=is_resumed)
