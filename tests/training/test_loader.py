import collections
import itertools
import random
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils import data
from worlds import on_ranks

import samebits
from samebits import DataLoader, fingerprint
from samebits.recording import generators
from samebits.training.order import shuffled


class Noisy(data.Dataset):
    def __init__(self, count=23):
        self.count, self.loaded = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return index, torch.tensor([random.random(), np.random.rand(), torch.rand(()).item(), torch.get_num_threads()])


def noisy_collate(samples):
    return *data.default_collate(samples), torch.rand(1)


def epochs(loader, count=2):
    return [batch for _ in range(count) for batch in loader]


def by_index(batches):
    return {int(index): row.tolist() for batch in batches for index, row in zip(*batch[:2], strict=True)}


def test_workers_make_no_difference_and_with_pytorchs_loader_they_do():
    def digests(cls, *options):
        torch.manual_seed(0)
        return {fingerprint(epochs(cls(Noisy(), 4, True, collate_fn=noisy_collate, **each))) for each in options}

    assert len(digests(DataLoader, {}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True})) == 1
    assert len(digests(data.DataLoader, {}, {"num_workers": 1})) == 2


def test_a_sample_depends_on_seed_epoch_and_index_alone():
    loader = DataLoader(Noisy(), 4, shuffle=True)
    first, second = by_index(loader), by_index(loader)
    assert first == by_index(DataLoader(Noisy(), 7)) and list(first) != list(second)
    other_seed = by_index(DataLoader(Noisy(), 4, seed=1))
    draws = [number for each in (first, second, other_seed) for row in each.values() for number in row[:3]]
    assert len(set(draws)) == len(draws) == 3 * 23 * 3


def test_the_main_process_is_left_alone():
    before = generators.digest(), torch.get_num_threads()
    epochs(DataLoader(Noisy(), 4, sampler=data.RandomSampler(range(23)), collate_fn=noisy_collate))
    assert (generators.digest(), torch.get_num_threads()) == before


def test_orders_and_streams_never_change():
    assert list(shuffled(8, 0, 0)) == [2, 4, 3, 5, 7, 0, 1, 6]
    assert list(itertools.islice(shuffled(10**9, 1, 2), 3)) == [145053256, 851397492, 408634218]
    assert fingerprint(epochs(DataLoader(Noisy(), 4, True, collate_fn=noisy_collate)))[:16] == "20194b0b62c8364b"


@pytest.mark.parametrize("count", [0, 1, 2, 4096, 4097, 16384, 16385, 50001])
def test_the_order_is_a_permutation_and_any_stretch_stands_alone(count):
    order = list(shuffled(count, 3, 1))
    assert sorted(order) == list(range(count))
    assert list(shuffled(count, 3, 1, count // 3)) == order[count // 3 :]
    if count > 100:
        assert abs(np.corrcoef([range(count), order, np.roll(order, 1)]) - np.eye(3)).max() < 0.06


def test_short_orders_are_equally_likely():
    counts = collections.Counter(tuple(shuffled(3, 0, epoch)) for epoch in range(3000))
    assert len(counts) == 6 and all(420 < count < 580 for count in counts.values())


def test_a_billion_samples_take_no_memory_and_resume_without_replaying():
    dataset = Noisy(10**9)
    loader = DataLoader(dataset, 8, shuffle=True)
    tracemalloc.start()
    loader.load_state_dict(loader.state_dict() | {"batches": len(loader) - 2})
    assert sum(1 for _ in loader) == 2
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21 and len(dataset.loaded) == 16


MAKERS = {
    "shuffled": lambda **options: DataLoader(Noisy(), 4, shuffle=True, **options),
    "dropping": lambda **options: DataLoader(Noisy(), 4, drop_last=True, **options),
    "weighted": lambda **options: DataLoader(Noisy(), 4, sampler=data.WeightedRandomSampler([1, 9, 1], 22), **options),
    "seeded sampler": lambda **options: DataLoader(
        Noisy(),
        batch_sampler=data.BatchSampler(data.RandomSampler(range(23), generator=torch.Generator()), 4, False),
        **options,
    ),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_resuming_anywhere_goes_on_as_the_unbroken_loop(make):
    def loop(loader):
        for epoch in range(loader.epoch, 2):
            for batch in loader:
                yield fingerprint(batch), loader.state_dict()
            yield f"the end of epoch {epoch}", loader.state_dict()

    unbroken = list(loop(make(num_workers=2)))  # Workers load ahead of the position.
    assert len({seen for seen, _ in unbroken}) == 2 * len(make()) + 2
    for at, (_, state) in enumerate(unbroken):
        loader = make(seed=99)
        loader.load_state_dict(state)
        assert list(loop(loader)) == unbroken[at + 1 :]


def test_a_sample_that_a_sampler_repeats_is_augmented_anew():
    [(indices, rows)] = DataLoader(Noisy(), 3, sampler=[5, np.int64(5), 5])
    assert indices.tolist() == [5] * 3 and len(set(rows[:, 0].tolist())) == 3


def test_leaving_a_pass_early():
    plain = [fingerprint(batch) for batch in epochs(MAKERS["shuffled"]())]
    loader = MAKERS["shuffled"]()
    next(iter(loader))  # A look, which does not count.
    assert [fingerprint(batch) for batch in itertools.islice(loader, 2)] == plain[:2]
    state = loader.state_dict()
    assert fingerprint(next(iter(loader))) == plain[6]
    loader.load_state_dict(state)
    loader.set_epoch(0)
    assert [fingerprint(batch) for batch in loader] == plain[2:6]
    loader.set_epoch(0)
    assert fingerprint(next(iter(loader))) == plain[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": None},
        {"batch_size": 3, "drop_last": True},
        {"batch_size": 3, "collate_fn": tuple},
        {"batch_sampler": [[1, 0], [6]]},
        {"batch_size": 2, "sampler": data.DistributedSampler(range(7), 2, 1, shuffle=False)},
    ],
    ids=" ".join,
)
def test_batches_are_those_of_pytorch(options):
    dataset = data.Subset([{"x": np.full(2, at), "name": f"n{at}", "pair": (at, 0.5)} for at in range(9)], range(7))
    ours, theirs = DataLoader(dataset, **options), data.DataLoader(dataset, **options)
    assert len(ours) == len(theirs) and repr(list(ours)) == repr(list(theirs))


def rename(worker):
    data.get_worker_info().dataset[0] = "changed"


def test_a_worker_sees_the_programs_data_set():
    assert list(DataLoader(["first"], None, num_workers=1, worker_init_fn=rename)) == ["changed"]


def micro_batches():
    return [[fingerprint(micro) for micro in batch] for batch in DataLoader(Noisy(), 10, True, micro_batch_size=4)]


def test_ranks_share_out_every_sample_once():
    shares = on_ranks(4, micro_batches)
    assert [[micro for share in shares for micro in share[at]] for at in range(3)] == micro_batches()
    assert [len(share[2]) for share in shares] == [1, 0, 0, 0]
    batches = list(DataLoader(Noisy(), 10, True, micro_batch_size=4))
    assert [batch.size for batch in batches] == [10, 10, 3]
    assert sorted(by_index(micro for batch in batches for micro in batch)) == list(range(23))


def test_a_generator_of_the_data_sets_own_is_reported():
    class Private(Noisy):
        def __getitem__(self, index):
            return self.transforms[0].random()

    dataset = Private()
    dataset.unused, dataset.transforms = random.Random(0), [np.random.default_rng(0)]
    with pytest.warns(samebits.ReproducibilityWarning) as caught:
        list(DataLoader(dataset, 4))
    assert ["dataset.transforms[0]" in str(each.message) for each in caught] == [True]


class Stream(data.IterableDataset):
    def __iter__(self):
        yield 1

    def __len__(self):
        return 1


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (Stream(), {"shuffle": True}, "IterableDataset"),
        (Stream(), {"batch_size": 5, "micro_batch_size": 2}, "a multiple of micro_batch_size"),
        (iter([1]), {}, "map-style"),
        ([1], {"micro_batch_size": 0}, "at least 1"),
        ([1], {"micro_batch_size": 1, "batch_size": None}, "needs a batch_size"),
        ([1], {"micro_batch_size": 1, "sampler": data.DistributedSampler([1], 2, 0)}, "DistributedSampler"),
        ([1], {"seed": "0"}, "seed must be an integer"),
        ([1], {"in_order": False}, "timings"),
        ([1], {"shuffle": True, "sampler": [0]}, "mutually exclusive"),
    ],
)
def test_refusals(dataset, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        DataLoader(dataset, **options)


def test_a_position_is_refused_where_it_would_mean_something_else():
    loader = DataLoader(Noisy(), 4)
    next(iter(loader))
    with pytest.raises(ValueError, match="samples=23, and now has samples=24"):
        DataLoader(Noisy(24), 4).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="not the state"):
        loader.load_state_dict({"epoch": 1})
    list(loader)
    (larger := DataLoader(Noisy(24), 8)).load_state_dict(loader.state_dict())
    assert larger.epoch == loader.epoch == 2


@pytest.mark.parametrize("make", [lambda: None, lambda: data.DistributedSampler(range(23), 1, 0)])
def test_the_epoch_may_be_set_through_the_sampler_even_after_iter(make):
    usual, told = (DataLoader(Noisy(), 4, sampler=make()) for _ in range(2))
    iterator = iter(told)
    told.sampler.set_epoch(2)
    assert fingerprint([*iterator, *told]) == fingerprint(epochs(usual, 4)[12:]) and len(told.sampler) == 23


def test_a_samplers_own_seed_counts():
    samplers = (data.RandomSampler(range(23), generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2))
    first, again, other = (list(DataLoader(range(23), None, sampler=each)) for each in samplers)
    assert first == again != other
