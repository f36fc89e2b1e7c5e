"""Random streams that are named by what they are for, and so are the same in whichever process draws from them.

People resume old runs and compare old results, so the stream of a name must never change between releases.
"""

from __future__ import annotations

import contextlib
import hashlib
import random
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy.random
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from samebits.recording import generators
from samebits.runtime.borrowing import borrowers

_WORDS, _KEY = struct.Struct("<QQI"), struct.Struct("=624I")
_UNKNOWN = -1


def words(name: tuple[object, ...], size: int) -> bytes:
    """The name holds integers, strings and tuples of them."""
    return hashlib.blake2b(repr(name).encode(), digest_size=size).digest()


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Inside, streams may be entered. Afterwards the global generators are as they were."""
    borrowers.append(token := object())
    try:
        with generators.restored():
            yield
    finally:
        borrowers.remove(token)


def _generators_of(device: torch.device | None) -> list[torch.Generator]:
    """The CPU's, and then that of the device if it has another."""
    found = generators.global_ones()
    names = ["torch"] if device is None else ["torch", f"cuda:{device.index or 0}"]
    return [found[name] for name in names if name in found]


def states(device: torch.device | None = None) -> tuple[Any, ...]:
    """Those of the global generators of the CPU and of a device, as plain values that any checkpoint can hold."""
    of_numpy: Any = numpy.random.get_state()
    _, key, *rest = of_numpy
    of_torch = (generators.state_of(each).numpy().tobytes() for each in _generators_of(device))
    return random.getstate(), (key.tobytes(), *rest), *of_torch


def set_states(saved: Sequence[Any], device: torch.device | None = None) -> None:
    """Put back what `states` gave. The device may be another one."""
    (version, of_python, gauss), (key, *rest), *of_torch = saved
    random.setstate((version, tuple(of_python), gauss))
    generators.set_state(numpy.random, ("MT19937", _KEY.unpack(key), *rest))
    for generator, state in zip(_generators_of(device), of_torch, strict=False):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class Private:
    """Inside, the global generators of the CPU go on from where they were when it was last left."""

    def __init__(self) -> None:
        # NumPy takes longer to give its state than a micro-batch may take to load, so its generator is swapped.
        self._of_numpy = numpy.random.MT19937(0)
        self._of_python, self._of_torch = random.getstate(), torch.default_generator.get_state()
        #: The word that `random` gives next. It is None once that has been drawn from, and `_UNKNOWN` at first.
        self._next_word: int | None = _UNKNOWN

    def __enter__(self) -> None:
        self._usual = get_bit_generator()
        set_bit_generator(self._of_numpy)
        random.setstate(self._of_python)
        torch.default_generator.set_state(self._of_torch)

    def __exit__(self, *_: object) -> None:
        set_bit_generator(self._usual)
        self._of_torch = torch.default_generator.get_state()
        if self._next_word is None:
            self._of_python = random.getstate()
        elif (word := random.getrandbits(32)) != self._next_word:  # Much quicker, and most data sets never draw.
            version, (*key, at), gauss = random.getstate()
            self._of_python = version, (*key, at - 1), gauss  # As before that word.
            self._next_word = word if self._next_word == _UNKNOWN and gauss is None else None


def enter(*name: object, devices: bool = False) -> None:
    """Seed the global generators of `random`, NumPy and PyTorch, each differently."""
    of_python, of_torch, of_numpy = _WORDS.unpack(words(name, _WORDS.size))
    random.seed(of_python)
    numpy.random.seed(of_numpy)
    torch.default_generator.manual_seed(of_torch)
    if devices and torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            generator.manual_seed(of_torch)
