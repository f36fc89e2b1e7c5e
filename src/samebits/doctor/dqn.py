"""A small DQN on CartPole, in which each source of chance has a seed of its own."""

from __future__ import annotations

import copy
import importlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from samebits.recording.fingerprints import fingerprint

_WIDTH, _BATCH, _WARM_UP, _TRAIN_EVERY, _TARGET_EVERY, _DISCOUNT = 64, 64, 200, 2, 50, 0.98


@dataclass(frozen=True)
class Seeds:
    initialisation: int = 0
    exploration: int = 0
    environment: int = 0
    replay_sampling: int = 0
    #: It orders the rows of each batch. That changes no sum, only how it rounds, as another kernel would.
    kernel_rounding: int = 0


class Outcome(NamedTuple):
    #: The step at which each episode ended, and its return.
    returns: list[tuple[float, float]]
    weights: str


def train(seeds: Seeds, steps: int) -> Outcome:
    """For this many steps of the environment."""
    torch.default_generator.manual_seed(seeds.initialisation)
    net = nn.Sequential(nn.Linear(4, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 2))
    target, optimizer = copy.deepcopy(net), torch.optim.Adam(net.parameters(), lr=3e-3, fused=True)
    exploring, sampling, ordering = (
        np.random.default_rng([at, seed])
        for at, seed in enumerate((seeds.exploration, seeds.replay_sampling, seeds.kernel_rounding))
    )
    world = importlib.import_module("gymnasium").make("CartPole-v1", disable_env_checker=True)
    state, total, returns = world.reset(seed=seeds.environment)[0], 0.0, []
    memory = np.zeros((steps, 10), np.float32)  # The state, the next one, the action, and whether it goes on.
    for step in range(steps):
        chance, action = exploring.random(), int(exploring.integers(2))
        if chance > max(0.05, 1 - 3 * step / steps):
            with torch.no_grad():
                action = int(net(torch.from_numpy(state)).argmax())
        following, reward, has_fallen, is_cut, _ = world.step(action)
        memory[step], total, state = (*state, *following, action, not has_fallen), total + reward, following
        if has_fallen or is_cut:
            returns.append((float(step), total))
            state, total = world.reset()[0], 0.0
        if step >= _WARM_UP and step % _TRAIN_EVERY == 0:
            rows = ordering.permutation(sampling.integers(step + 1, size=_BATCH))
            _learn(net, target, optimizer, torch.from_numpy(memory[rows]))
        if step % _TARGET_EVERY == 0:
            target.load_state_dict(net.state_dict())
    return Outcome(returns or [(float(steps), total)], fingerprint(net))


def _learn(net: nn.Module, target: nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    states, following, actions, goes_on = batch.split([4, 4, 1, 1], 1)
    with torch.no_grad():
        wanted = 1 + _DISCOUNT * goes_on * target(following).amax(1, keepdim=True)
    optimizer.zero_grad()
    nn.functional.smooth_l1_loss(net(states).gather(1, actions.long()), wanted).backward()
    optimizer.step()
