"""Adds up the partial sums of all ranks in the order of the tree, which an all-reduce would not keep.

The tensors are packed into buckets, and each rank owns a slice of every bucket. An all-to-all brings it that slice of
every partial sum, it adds them up, and the totals are gathered. Adding is all that happens to the numbers, and every
processor adds alike.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from samebits.training import tree
from samebits.training.batches import GlobalBatch

#: A sum by its slot. A slot that no micro-batch contributed to is absent.
Partial = dict[int, torch.Tensor]

_BUCKET_ELEMENTS, _LEAST_SLICE_ELEMENTS = 1 << 21, 1 << 16
#: Kernels choose their path by a tensor's alignment, so one in a bucket is aligned as one on its own would be.
_ALIGNMENT = 128


def add(left: Partial, right: Partial) -> Partial:
    """The sum of two, which may reuse their tensors."""
    for slot, value in right.items():
        if slot in left:
            left[slot].add_(value)
    return right | left


@dataclass
class _Bucket:
    dtype: torch.dtype
    device: torch.device
    size: int = 0
    #: By slot, the offset and a tensor without data that has the shape and strides.
    places: dict[int, tuple[int, torch.Tensor]] = field(default_factory=dict)

    def views(self, flat: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        for slot, (offset, form) in self.places.items():
            yield slot, flat.as_strided(form.shape, form.stride(), flat.storage_offset() + offset)

    def pack(self, partial: Partial, flat: torch.Tensor) -> None:
        """Takes the tensors out of `partial`, so that their memory is freed bucket by bucket."""
        for slot, view in self.views(flat):
            if slot in partial:
                view.copy_(partial.pop(slot))
            else:  # Adding minus zero changes no bit of any number, whereas plus zero would change minus zero.
                (torch.view_as_real(view) if view.is_complex() else view).fill_(-0.0)


def total(partials: list[Partial], batch: GlobalBatch, forms: dict[int, tuple[torch.Tensor, torch.device]]) -> Partial:
    """The sum over all micro-batches, from this rank's nodes. `forms` describes each slot that any rank has."""
    count, ranks, group = batch.micro_batches, batch._world[1], batch._group
    spans = tree.spans_by_rank(count, ranks, in_turn=batch._in_turn)
    found: Partial = {}
    for bucket in _buckets(forms, ranks):
        width = -(-bucket.size // ranks)
        options: dict[str, Any] = {"dtype": bucket.dtype, "device": bucket.device}
        # Zeros as padding, since garbage may be slow to add, and would look like a difference between two runs.
        sent = torch.zeros(len(partials), ranks * width, **options)
        for partial, flat in zip(partials, sent, strict=True):
            bucket.pack(partial, flat)
        received = torch.empty(sum(map(len, spans)), width, **options)
        by_owner = sent.view(len(partials), ranks, width).transpose(0, 1).reshape(-1, width).contiguous()
        dist.all_to_all_single(received, by_owner, [len(each) for each in spans], [len(partials)] * ranks, group)
        sums = tree.Sums(count, torch.Tensor.add_)
        rows = dict(zip((span for each in spans for span in each), received, strict=True))
        for span in sorted(rows):
            sums.push(span, rows[span])
        whole = sent[0] if len(partials) == 1 else torch.empty(ranks * width, **options)
        dist.all_gather(list(whole.view(ranks, width)), sums.values[0], group)
        found.update(bucket.views(whole))
    return found


def _buckets(forms: dict[int, tuple[torch.Tensor, torch.device]], ranks: int) -> list[_Bucket]:
    most = max(_BUCKET_ELEMENTS, ranks * _LEAST_SLICE_ELEMENTS)
    buckets: list[_Bucket] = []
    filling: dict[object, _Bucket] = {}
    for slot, (form, device) in forms.items():
        bucket = filling.get((form.dtype, device))
        if bucket is None or bucket.size + form.numel() > most:
            buckets.append(bucket := _Bucket(form.dtype, device))
            filling[form.dtype, device] = bucket
        bucket.places[slot] = bucket.size, form
        bucket.size += -(-max(1, form.numel()) // _ALIGNMENT) * _ALIGNMENT
    return buckets
