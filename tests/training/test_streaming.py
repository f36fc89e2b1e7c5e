"""`samebits.DataLoader` on iterable data sets."""

import io
import itertools
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import data
from worlds import agreed, on_ranks, rank

import samebits
from samebits import DataLoader
from samebits.training.accumulation import read_state
from samebits.training.feed import Feed

pytestmark = pytest.mark.filterwarnings("error::samebits.ReproducibilityWarning")


class Files(data.IterableDataset):
    """Files of unequal length, split among the workers, through a shuffle buffer, with a draw for each sample."""

    lengths = (150, 3, 41, 0, 77, 19, 90)

    def __iter__(self):
        info, buffer = data.get_worker_info(), []
        for file in range(info.id, len(self.lengths), info.num_workers):
            for line in range(self.lengths[file]):
                buffer.append(file * 1000 + line)
                if len(buffer) == 5:
                    yield buffer.pop(random.randrange(5)), np.random.rand() + torch.rand(()).item()
        yield from ((each, 0.0) for each in buffer)


class Whole(data.IterableDataset):
    def __iter__(self):
        return ((each, 0.0) for each in range(101))


class Counting(data.IterableDataset):
    reads = 0

    def __init__(self, *, forgets=False):
        self.at, self.forgets = 0, forgets

    def __iter__(self):
        info = data.get_worker_info()
        while (sample := self.at * info.num_workers + info.id) < 3000:
            self.at += 1
            Counting.reads += 1
            yield sample, random.random() + np.random.randn() + torch.rand(()).item()

    def state_dict(self):
        return {"at": self.at + self.forgets}

    def load_state_dict(self, state):
        self.at = state["at"]


def rows(first, count):
    yield from ({"id": each, "text": [each] * (1 + each % 3)} for each in range(first, first + count))


def sharded(firsts):
    for first in firsts:
        yield from rows(first, 30 + first % 7 * 5)


def pack(batch):
    texts = [list(itertools.chain(*batch["text"][at : at + 2])) for at in range(0, len(batch["id"]), 2)]
    return {"id": batch["id"][::2], "text": texts}


def from_hub(kind):
    import datasets
    from datasets.distributed import split_dataset_by_node

    if kind == "arrow":
        whole = datasets.Dataset.from_list(list(rows(0, 700))).to_iterable_dataset(num_shards=5)
        return split_dataset_by_node(whole.shuffle(seed=1, buffer_size=16), rank(), 3)
    sources = [
        datasets.IterableDataset.from_generator(sharded, gen_kwargs={"firsts": [first + 1000 * at for at in range(4)]})
        for first in (0, 10_000, 20_000)
    ]
    sources = [each.shuffle(seed=2, buffer_size=7) for each in sources]
    mixed = datasets.interleave_datasets(sources, [0.4, 0.3, 0.3], seed=0, stopping_strategy="all_exhausted")
    return mixed.map(pack, batched=True, batch_size=10).shuffle(seed=3, buffer_size=9)


def from_shards(folder):
    import webdataset

    urls = sorted(map(str, folder.glob("*.tar")))
    return webdataset.WebDataset(urls, shardshuffle=2, seed=0).shuffle(10).decode().to_tuple("cls", "txt")


def make(kind):
    if isinstance(kind, str):
        return from_hub(kind)
    return kind() if isinstance(kind, type) else from_shards(kind)


def loader_of(kind, workers=0, **options):
    return DataLoader(make(kind), 8, micro_batch_size=2, num_workers=workers, collate_fn=list, **options)


def whole_batch(batch):
    parts = [list(batch)] * (torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1)
    if len(parts) > 1:
        torch.distributed.all_gather_object(parts, list(batch))
    samples = [sample for part in parts for micro_batch in part for sample in micro_batch]
    assert len(samples) == batch.size
    return samples


def read(kind, workers=0, state=None, epochs=2):
    """Each batch, with the state after it."""
    loader = loader_of(kind, workers)
    if state:
        loader.load_state_dict(state)
    return [(whole_batch(batch), loader.state_dict()) for _ in range(loader.epoch, epochs) for batch in loader]


def batches(found):
    return [batch for batch, _ in found]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    import webdataset

    folder = tmp_path_factory.mktemp("shards")
    for shard, count in enumerate((90, 31, 70)):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for at in range(count):
                writer.write({"__key__": f"{shard}-{at}", "cls": shard * 1000 + at, "txt": "text"})
    return folder


@pytest.mark.filterwarnings("ignore:.*has no state_dict")
@pytest.mark.parametrize("kind", [Files, Whole, "arrow", "mixed", "shards"])
def test_the_batches_depend_on_neither_ranks_nor_workers_nor_a_resume(kind, shards):
    kind = shards if kind == "shards" else kind
    expected = read(kind)
    assert agreed(3, read, kind, 2) == expected
    at = len(expected) // 3
    assert batches(agreed(2, read, kind, 1, expected[at][1])) == batches(expected[at + 1 :])
    first = [each for each in expected if each[1]["epoch"] == 0]
    for at in [*range(0, len(first), 1 + len(first) // 5), len(first) - 2, len(first) - 1]:
        assert batches(read(kind, 0, first[at][1], 1)) == batches(first[at + 1 :]), at


def test_no_sample_is_lost_or_repeated_and_only_the_last_batch_is_short(shards):
    in_files = [file * 1000 + line for file, length in enumerate(Files.lengths) for line in range(length)]
    in_shards = [shard * 1000 + at for shard, count in enumerate((90, 31, 70)) for at in range(count)]
    for kind, ids in [(Files, in_files), (Whole, range(101)), ("arrow", range(700)), (shards, in_shards)]:
        loader = loader_of(kind)
        first, second = ([whole_batch(batch) for batch in loader] for _ in range(2))
        assert sorted(x["id"] if kind == "arrow" else x[0] for batch in first for x in batch) == list(ids)
        assert {len(batch) for batch in first[:-1]} == {8} and (first != second or kind is Whole)
    assert [batch.size for batch in loader_of(Files, drop_last=True)] == [8] * (len(in_files) // 8)


def test_webdataset_shards_that_are_shuffled_before_the_split_or_resampled(shards):
    import webdataset as wds

    def keys(*stages, seed):
        pipeline = wds.DataPipeline(*stages, wds.tarfile_to_samples(), wds.to_tuple("__key__"))
        loader = DataLoader(pipeline, 4, micro_batch_size=2, collate_fn=list, seed=seed)
        return [key for batch in loader for (key,) in whole_batch(batch)]

    urls = sorted(map(str, shards.glob("*.tar")))
    for seed in range(4):
        found = keys(wds.SimpleShardList(urls), wds.shuffle(9), wds.split_by_worker, seed=seed)
        assert len(found) == len(set(found)) == 191
    first, again = (keys(wds.ResampledShards(urls[:1], nshards=1), seed=0) for _ in range(2))
    assert first == again and len(first) == 2 * 90


def test_more_ranks_than_micro_batches():
    assert agreed(5, read, Files, 0, None, 1) == read(Files, epochs=1)


@pytest.mark.parametrize("kind", ["arrow", "mixed"])
def test_one_virtual_worker_keeps_the_order_of_a_shuffled_hub_data_set(kind):
    dataset = from_hub(kind)
    expected = list(data.DataLoader(dataset, None, num_workers=1, collate_fn=dict))
    assert list(DataLoader(dataset, None, collate_fn=dict)) == expected


def test_a_state_dict_spares_the_replay_and_one_that_is_wrong_does_not(tmp_path):
    expected = read(Counting, epochs=1)
    torch.save(expected[300][1], file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loader = loader_of(Counting)
    loader.load_state_dict(state)
    samebits.save_checkpoint(tmp_path, {"loader": loader})
    samebits.load_checkpoint(tmp_path, {"loader": (loader := loader_of(Counting))})
    Counting.reads = 0
    assert whole_batch(next(iter(loader))) == expected[301][0] and Counting.reads <= 33 * 8

    loader = DataLoader(Counting(forgets=True), 8, micro_batch_size=2, collate_fn=list)
    list(itertools.islice(loader, 100))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(samebits.ReproducibilityWarning, match="does not bring the same samples back"):
        assert whole_batch(next(iter(loader))) == expected[100][0]


def test_a_replay_is_said_and_so_are_other_samples():
    state = read(Files, epochs=1)[9][1]
    with pytest.warns(UserWarning, match="Files has no state_dict, so to resume, the 80 samples"):
        read(Files, 0, state, 1)
    with pytest.warns(UserWarning) as caught:
        read(Whole, 0, state, 1)
    assert any("this resume is not exact" in str(each.message) for each in caught)


class ByClock(data.IterableDataset):
    def __iter__(self):
        return iter([time.perf_counter_ns()] * 8)


class ByRank(data.IterableDataset):
    def __iter__(self):
        return iter(range(rank(), 80, 2))


def test_a_data_set_that_goes_by_the_clock_or_the_rank_is_noticed():
    with pytest.warns(samebits.ReproducibilityWarning, match="other samples each time"):
        read(ByClock)
    assert all("gives each rank other samples" in str(error) for error in on_ranks(2, read, ByRank))


class Range(data.IterableDataset):
    def __init__(self):
        self.numbers = list(range(40))

    def __iter__(self):
        random.seed(0)  # The workers agree on an order through the global generator.
        random.shuffle(self.numbers)
        for at, each in enumerate(self.numbers):
            if random.randrange(self.step) == self.first or self.step == 1:
                yield at, each


def split(worker):
    info = data.get_worker_info()
    info.dataset.first, info.dataset.step = worker, info.num_workers


def test_each_virtual_worker_has_its_own_copy_its_own_generators_and_worker_init_fn():
    before = random.getstate(), torch.get_rng_state()
    samples = [sample for batch in loader_of(Range, worker_init_fn=split) for sample in whole_batch(batch)]
    assert sorted(at for at, _ in samples) == sorted(each for _, each in samples) == list(range(40))
    assert random.getstate() == before[0] and torch.equal(torch.get_rng_state(), before[1])
    assert data.get_worker_info() is None


def test_without_micro_batches_it_is_an_ordinary_loader():
    for workers in (0, 2):
        found = [batch[0].tolist() for batch in DataLoader(Whole(), 40, num_workers=workers)]
        assert found == [batch[0].tolist() for batch in data.DataLoader(Whole(), 40)]


def test_the_order_and_the_draws_never_change():
    assert samebits.fingerprint(batches(read(Files))).startswith("772d4c4fb0a3aff0")


def test_the_sample_of_what_a_frameworks_checkpoint_holds_in_format_1():
    text = (Path(__file__).parents[1] / "samples/framework-v1.json").read_text()
    feed = Feed(data.DataLoader(Counting(), 2, collate_fn=list), 2, 0)
    feed.resume(*read_state(text, torch.device("meta"))["loaders"][0])
    assert next(iter(feed)) == [(160, -0.2849826015176145), (162, 0.028877275019929316)]


def passes_of(dataset, shape):
    mesh = shape and init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))["data"]
    loader = DataLoader(dataset, batch_size=20, micro_batch_size=4, mesh=mesh)
    return [[(index, samebits.fingerprint(each)) for index, each in batch._even_passes()] for batch in loader]


@pytest.mark.parametrize("shape", [(3, 1), (2, 2)], ids=str)
@pytest.mark.parametrize("dataset", [Files(), Whole()], ids=["files", "whole"])
def test_the_ranks_of_a_mesh_take_the_same_micro_batches_in_turn(dataset, shape):
    alone = agreed(0, passes_of, dataset, None)
    for number, batches in enumerate(on_ranks(shape[0] * shape[1], passes_of, dataset, shape)):
        for passes, whole in zip(batches, alone, strict=True):
            assert [each for each in passes if each[0] is not None] == whole[number // shape[1] :: shape[0]]
            assert len(passes) == -(-len(whole) // shape[0])


def test_a_handler_that_draws_inside_pytorchs_own_collating_is_seeded(monkeypatch):
    class Noted(data.IterableDataset):
        def __iter__(self):
            return iter([b"sample"] * 8)

    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, bytes, lambda batch, **_: random.random())
    drawn = [[x for batch in DataLoader(Noted(), 2, micro_batch_size=2, num_workers=n) for x in batch] for n in (0, 1)]
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) == 4


class Drawing(data.IterableDataset):
    """It draws nothing for a while, and later after pauses."""

    def __init__(self, draw, first):
        self.draw, self.first = draw, first

    def __iter__(self):
        random.seed(5)
        return (self.draw() if at >= self.first and at % 7 < 3 else 0.0 for at in range(1500))


@pytest.mark.parametrize("first", [0, 2, 9])
@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: random.gauss(0, 1)], ids=["uniform", "normal"])
def test_a_data_set_finds_pythons_generator_as_it_left_it(draw, first):
    dataset = Drawing(draw, first)
    assert [batch.item() for batch in DataLoader(dataset, 1)] == list(dataset)
