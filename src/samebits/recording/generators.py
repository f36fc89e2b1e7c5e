"""The states of the global generators. Import this only once torch is imported."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy.random
import torch

from samebits.recording.digest import digest_tensor
from samebits.recording.hashing import hash_text


def _of_torch() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def digest() -> str:
    tensors = [digest_tensor(generator.get_state()) for generator in _of_torch()]
    of_numpy = pickle.dumps(numpy.random.get_state(legacy=False))
    return hash_text(repr([[found and found[1] for found in tensors], random.getstate(), of_numpy]))


@contextlib.contextmanager
def restored() -> Iterator[None]:
    of_python, of_numpy = random.getstate(), numpy.random.get_state(legacy=False)
    of_torch = [(generator, generator.get_state()) for generator in _of_torch()]
    try:
        yield
    finally:
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)
        for generator, state in of_torch:
            generator.set_state(state)
