"""The gradient of the CTC loss. The forward pass has left log alpha, and the backward recursion gives log beta.

States alternate between blank and the target's labels. As in PyTorch, both variables include their own step's
probability, and the gradient takes the inputs to be normalised.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samebits.kernels.deterministic.adding import added_at


def as_lengths(given: Any, device: torch.device) -> Tensor:
    """They come as a list or a tensor, which for one sample may have no dimension."""
    return torch.as_tensor(given, device=device).long().reshape(-1)


def states_of(targets: Tensor, lengths: Tensor, count: int, blank: int) -> Tensor:
    """The label of each state, for targets that are padded or concatenated."""
    places = torch.arange(count // 2, device=lengths.device)
    states = lengths.new_full((len(lengths), count), blank)
    inside = places < lengths[:, None]
    if targets.dim() == 1 and targets.numel():
        targets = targets[((lengths.cumsum(0) - lengths)[:, None] + places).where(inside, 0)]
    if targets.numel():
        states[:, 1::2] = targets[:, : count // 2].where(inside, blank)
    return states


def gradient(
    grad: Tensor, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, loss: Tensor,
    log_alpha: Tensor, blank: int, zero_infinity: bool = False,
) -> Tensor:  # fmt: skip
    (steps, batch, classes), count, device = log_probs.shape, log_alpha.shape[2], log_probs.device
    ends, lengths = as_lengths(input_lengths, device), as_lengths(target_lengths, device)
    states = states_of(targets.to(device), lengths, count, blank)
    from_last = 2 * lengths[:, None] - torch.arange(count, device=device)
    own = log_probs.gather(2, states.expand(steps, -1, -1)).where(from_last >= 0, -math.inf)
    may_skip = F.pad(states, (0, 2), value=blank)[:, 2:] != states
    at_end = torch.zeros_like(own[0]).where(from_last < 2, -math.inf)
    log_beta, later = torch.empty_like(own), torch.full_like(own[0], -math.inf)
    for step in reversed(range(steps)):
        padded = F.pad(later, (0, 2), value=-math.inf)
        ways = later.logaddexp(padded[:, 1:-1]).logaddexp(padded[:, 2:].where(may_skip, -math.inf))
        later = torch.add(at_end.where(ends[:, None] == step + 1, ways), own[step], out=log_beta[step])
    is_used = (torch.arange(steps, device=device)[:, None] < ends)[..., None]
    is_reached = is_used & (log_beta > -math.inf)
    shares = (log_alpha.transpose(0, 1) + log_beta + loss[:, None] - own).exp().where(is_reached, 0)
    places = states + torch.arange(batch, device=device)[:, None] * classes
    occupancy = added_at(places.flatten(), shares.flatten(1), batch * classes, 1).view(log_probs.shape)
    is_impossible = (loss == math.inf)[:, None]
    result = ((log_probs.exp() - occupancy) * grad[:, None]).masked_fill(
        is_impossible, 0 if zero_infinity else math.nan
    )
    return result.where(is_used, 0)


KERNELS: dict[str, Any] = {"_ctc_loss_backward": gradient}
