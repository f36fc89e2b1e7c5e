"""The CTC loss, a step at a time in float64. A state adds the ways that stay, advance and skip, in that order."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.kernels.backend import converted
from samebits.kernels.deterministic import ctc
from samebits.kernels.operands import require_float
from samebits.kernels.ops.arguments import check, check_range
from samebits.kernels.table import decomposed


@decomposed("_ctc_loss")
def loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, blank: int = 0, zeroing: bool = False
) -> tuple[Tensor, Tensor]:
    require_float(log_probs.dtype)
    check(log_probs.dim() == 3 and log_probs.numel(), "log_probs must have three dimensions, and not be empty")
    (steps, batch, classes), device = log_probs.shape, log_probs.device
    ends, lengths = ctc.as_lengths(input_lengths, device), ctc.as_lengths(target_lengths, device)
    check(0 <= blank < classes, "blank must be in label range")
    check(ends.shape == lengths.shape == (batch,), "input_lengths and target_lengths must be of size batch_size")
    check(((ends >= 0) & (ends <= steps)).all(), f"Expected input_lengths to have values from 0 to {steps}")
    longest = int(lengths.max())
    if targets.dim() == 1:
        fits = len(targets) == int(lengths.sum())
    else:
        fits = targets.dim() == 2 and len(targets) == batch and targets.shape[1] >= longest
    check(fits and lengths.min() >= 0, f"target_lengths don't fit targets of size {list(targets.shape)}")
    states = ctc.states_of(targets.to(device), lengths, 2 * longest + 1, blank)
    check_range(states, 0, classes)
    from_last = 2 * lengths[:, None] - torch.arange(2 * longest + 1, device=device)
    own = log_probs.gather(2, states.expand(steps, -1, -1)).double().where(from_last >= 0, -math.inf)
    may_skip = F.pad(states, (2, 0), value=blank)[:, :-2] != states
    log_alpha = own.new_full((steps + 1, *states.shape), -math.inf)
    log_alpha[0, :, 0] = 0  # Before the first step.
    for step in range(steps):
        padded = F.pad(log_alpha[step], (2, 0), value=-math.inf)
        ways = padded[:, 2:].logaddexp(padded[:, 1:-1]).logaddexp(padded[:, :-2].where(may_skip, -math.inf))
        log_alpha[step + 1] = ways + own[step]
    last = F.pad(log_alpha[ends, torch.arange(batch, device=device)], (1, 0), value=-math.inf)
    total = torch.logaddexp(*(last.gather(1, 2 * lengths[:, None] + shift)[:, 0] for shift in (1, 0)))
    return converted(-total, log_probs.dtype), converted(log_alpha[1:].transpose(0, 1).contiguous(), log_probs.dtype)


@decomposed("_ctc_loss_backward")
def gradient(*arguments: Any) -> Tensor:
    widened: list[Any] = [x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in arguments]
    return converted(ctc.gradient(*widened), arguments[1].dtype)
