"""Makes a virtual worker's copy of a Hugging Face `IterableDataset` resume exactly, and ignore the rank.

Its own `state_dict` loses what is in a shuffle buffer. A buffer is filled, and half of it is given out, round after
round, so no sample stays for long. Ours saves the source's state as of the round that brought in the oldest sample that
it holds. A resume goes through the rounds from there, and passes over what has been given.

This uses private parts of `datasets`. If they change, the digest of a snapshot shows it, and the epoch is read again.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import numpy
import pyarrow
from datasets.iterable_dataset import BufferShuffledExamplesIterable


def adapt(parts: list[Any], *, is_shared: bool) -> None:
    """`parts` are the objects in the copy."""
    for part in parts:
        if type(part) is BufferShuffledExamplesIterable:
            _resumable(part)
        elif is_shared and isinstance(part, datasets.IterableDataset):
            part._distributed = None  # As before `split_dataset_by_node`.


def _resumable(shuffled: Any) -> Any:
    shuffled.__class__ = _Shuffled
    return shuffled


class _Shuffled(BufferShuffledExamplesIterable):  # type: ignore[misc]
    def shift_rngs(self, *args: Any, **kwargs: Any) -> Any:
        return _resumable(super().shift_rngs(*args, **kwargs))

    def shuffle_data_sources(self, *args: Any, **kwargs: Any) -> Any:
        return _resumable(super().shuffle_data_sources(*args, **kwargs))

    def shard_data_sources(self, *args: Any, **kwargs: Any) -> Any:
        return _resumable(super().shard_data_sources(*args, **kwargs))

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        self._state_dict: dict[str, Any] = {"mark": None, "given": 0}
        return self._state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._init_state_dict().update(state_dict)
        return self._state_dict

    def __iter__(self) -> Iterator[Any]:
        def join(pieces: list[Any]) -> list[Any]:
            return [row for piece in pieces for row in piece]

        state = self._state_dict
        for rows in self._rounds(([row] for row in self._rows()), join, lambda rows, at: [rows[i] for i in at]):
            for row in rows:
                state["given"] += 1
                yield row

    def _iter_arrow(self) -> Iterator[Any]:
        state = self._state_dict
        for table in self._rounds(self._tables(), pyarrow.concat_tables, pyarrow.Table.take):
            state["given"] += len(table)
            yield state["given"], table

    def _rows(self) -> Iterator[Any]:
        yield from self.ex_iterable  # Not before `_rounds` has loaded its state.

    def _tables(self) -> Iterator[Any]:
        for _, table in self.ex_iterable.iter_arrow():
            yield table

    def _rounds(self, chunks: Iterator[Any], join: Callable[..., Any], take: Callable[..., Any]) -> Iterator[Any]:
        """What each gives out, and has not been given before."""
        state, generator = self._state_dict, copy.deepcopy(self.generator)
        mark = state["mark"] or self._mark(generator, held=0, given=0)
        if state["mark"]:
            self.ex_iterable.load_state_dict(mark["source"])
            generator.bit_generator.state = mark["generator"]
        #: For each sample in the buffer, the round that brought it in. Those of earlier ones are only stood in for.
        born = numpy.full(mark["held"], -1)
        marks, given, kept = {0: mark}, mark["given"], list[Any]()
        for number in itertools.count():
            pieces, size = [], len(born)
            while size < self.buffer_size and (chunk := next(chunks, None)) is not None:
                pieces.append(chunk)
                size += len(chunk)
            if not size:
                return
            if len(born) and not kept:
                kept = [take(join(pieces), numpy.zeros(len(born), int))]
            order, is_last = generator.permutation(size), size < self.buffer_size
            born = numpy.concatenate([born, numpy.full(size - len(born), number)])[order]
            rows, count = take(join(kept + pieces), order), size if is_last else size - self.buffer_size // 2
            marks = {at: each for at, each in marks.items() if at >= born.min()}
            marks[number + 1] = self._mark(generator, held=size - count, given=given + count)
            if given + count > state["given"]:
                state["mark"] = marks[born.min()]
                yield rows[state["given"] - given : count]
            if is_last:
                return
            born, kept, given = born[count:], [rows[count:]], given + count

    def _mark(self, generator: Any, *, held: int, given: int) -> dict[str, Any]:
        """Of the moment before a round."""
        source = self.ex_iterable.state_dict()
        return {"source": source, "generator": generator.bit_generator.state, "held": held, "given": given}
