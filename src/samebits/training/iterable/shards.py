"""Makes a virtual worker's copy of a webdataset pipeline independent of the clock, the process and the rank."""

from __future__ import annotations

import random
from typing import Any

import webdataset
from torch.utils.data import get_worker_info
from webdataset import compat, filters

from samebits.training import streams


def adapt(parts: list[Any], seed: int, epoch: int, *, is_shared: bool) -> None:
    """`parts` are the objects in the copy."""
    # There may well be more virtual workers than shards.
    left_out = [compat.check_empty, webdataset.split_by_node, webdataset.single_node_only] if is_shared else []
    # The same for all virtual workers, which must agree on an order of shards that they then split.
    seeds = random.Random(streams.words(("webdataset", seed, epoch), 8))
    for part in parts:
        if isinstance(part, webdataset.DataPipeline):
            part.pipeline = [stage for stage in part.pipeline if not any(stage is each for each in left_out)]
        elif isinstance(part, filters.FilterFunction) and part.f is filters.shuffle.f:
            if part.kw.get("seed") is None and part.kw.get("rng") is None:
                part.kw["rng"] = random.Random(seeds.getrandbits(64))
        elif isinstance(part, filters.detshuffle):
            part.epoch += epoch
        elif isinstance(part, webdataset.ResampledShards):
            part.epoch += epoch
            if not part.deterministic:
                part.deterministic, part.seed = True, seeds.getrandbits(31)
            if is_shared:
                part.worker_seed = _worker_number


def _worker_number() -> int:
    """Asking for their count shows that each worker has a stream of its own."""
    info = get_worker_info()
    return info.id % info.num_workers if info else 0
