"""`samebits.trl.GRPOTrainer`. TRL has no public hook for log-probabilities, so this overrides private methods."""

from __future__ import annotations

import contextlib
import functools
import warnings
from types import SimpleNamespace
from typing import Any

import torch
import trl

from samebits.errors import ReproducibilityWarning
from samebits.kernels.context import portable
from samebits.runtime.portability import is_portable

__all__ = ["GRPOTrainer"]

_METRIC = "sampling/differing_logps"


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's class, on portable kernels, with the same bits in the rollout's log-probabilities and in the trainer's.

    It compares the two whenever the weights have not moved, logs how many differ, and warns if any does.
    """

    _rollout_step: int | None = None
    _has_warned = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As the stock method."""
        if self.use_vllm or self.use_transformers_continuous_batching:
            raise ValueError("samebits.trl.GRPOTrainer needs the rollouts of plain generate, and no other engine's")
        with contextlib.nullcontext() if is_portable() else portable():
            return super().train(*args, **kwargs)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        rollout, is_training = _Rollout(self.temperature), self.model.training
        with model.register_forward_hook(rollout.see, with_kwargs=True), self.accelerator.autocast():
            completions, _, *rest = super()._generate_single_turn(*args, **kwargs)
        if is_training:
            self._rollout_step = self.state.global_step
        return completions, rollout.of(completions), *rest

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Any, attention_mask: Any, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> Any:
        if kwargs.get("images") is None:  # With images, a model has its own way to count positions.
            model = functools.partial(_scored, model, logits_to_keep, self.temperature)
        found = super()._get_per_token_logps_and_entropies(
            model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
        )
        self._scores = found[0].detach()
        return found

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        loss = super()._compute_loss(model, inputs)
        is_on_policy = self.model.training and self._rollout_step == self.state.global_step
        if is_on_policy and "sampling_per_token_logps" in inputs:
            sampled = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
            gaps = (self._scores - inputs["sampling_per_token_logps"])[sampled].abs()
            self._metrics["train"][_METRIC].append(count := int(gaps.ne(0).sum()))
            if count and not self._has_warned:
                self._has_warned = True
                _warn(
                    f"{count} of {len(gaps)} log-probabilities differ between the rollout and the trainer, by up to "
                    f"{gaps.max():.2g}; if the model has dropout, set disable_dropout"
                )
        return loss


def _warn(message: str) -> None:
    warnings.warn(f"samebits.trl.GRPOTrainer: {message}", ReproducibilityWarning, stacklevel=2)


def _log_probabilities(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    return (logits.float() / temperature).log_softmax(-1)


def _scored(
    model: Any, count: int, temperature: float, *, labels: torch.Tensor, fused_lm_head: bool, **inputs: Any
) -> SimpleNamespace:
    """In place of TRL's chunked head, the model's own, with the positions that `generate` gives padded rows."""
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    output = model(**inputs, position_ids=positions, logits_to_keep=count + 1, use_cache=False)
    every, labels = _log_probabilities(output.logits[:, -count - 1 : -1], temperature), labels[:, -count:]
    chosen = every.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    entropy = -(every.exp() * every.clamp(min=torch.finfo(every.dtype).min)).sum(-1)
    chosen, entropy = (each.masked_fill(labels < 0, 0) for each in (chosen, entropy))
    return SimpleNamespace(log_probs=chosen, entropy=entropy, aux_loss=getattr(output, "aux_loss", None))


class _Rollout:
    """Reads the log-probabilities off the calls that `generate` makes. A call's input is the token chosen before it."""

    def __init__(self, temperature: float) -> None:
        self._temperature, self._chosen = temperature, list[torch.Tensor]()
        self._last: torch.Tensor | None = None

    def see(self, model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if self._last is not None:
            self._chosen.append(self._last.gather(1, kwargs["input_ids"][:, -1:]))
        self._last = _log_probabilities(output.logits[:, -1], self._temperature)

    def of(self, completions: list[list[int]]) -> list[list[float]]:
        assert self._last is not None
        ends = torch.tensor([each[-1:] for each in completions], device=self._last.device)
        rows = torch.cat([*self._chosen, self._last.gather(1, ends)], 1).tolist()
        return [row[: len(each)] for row, each in zip(rows, completions, strict=True)]
