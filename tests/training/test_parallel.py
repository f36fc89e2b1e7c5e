import contextlib
import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from worlds import agreed, on_ranks, rank

import samebits
from samebits import DataLoader, DataParallel, fingerprint
from samebits.training import exchange, tree


class Mixed(nn.Module):
    """Tied, unused, frozen, complex and rarely used parameters; dropout, BatchNorm and buffers of its own."""

    def __init__(self, *, plain=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.head.weight = self.embed.weight
        self.unused, self.rare = nn.Linear(2, 2), nn.Parameter(torch.randn(6))
        self.frozen = nn.Parameter(torch.randn(6), requires_grad=False)
        self.phase = nn.Parameter(torch.randn(6, dtype=torch.complex64))
        self.conv = nn.Conv2d(6, 6, 3, padding=1).to(memory_format=torch.channels_last)
        self.noise = nn.Identity() if plain else nn.Sequential(nn.BatchNorm2d(6), nn.Dropout(0.3))
        self.register_buffer("mask", torch.tensor([0.0, -math.inf]))
        self.register_buffer("least", torch.tensor(math.inf))

    def forward(self, tokens):
        x = self.embed(tokens) * self.frozen + self.phase.abs()
        if (is_rare := tokens[:, :1, None] == 0).any():
            x = x + is_rare * self.rare
            self.least = torch.minimum(self.least, x.min())
        return self.head(self.noise(self.conv(x.transpose(1, 2)[..., None]))[..., 0].transpose(1, 2))


def samples(count=27):
    tokens = torch.randint(11, (count, 2, 5), generator=torch.Generator().manual_seed(1))
    tokens[:, 1][tokens[:, 1] > 6] = -100
    tokens[2:4, 1] = -100
    return torch.utils.data.TensorDataset(tokens[:, 0], tokens[:, 1])


def masked(model, micro):
    return F.cross_entropy(model(micro[0]).transpose(1, 2), micro[1], reduction="sum"), (micro[1] >= 0).sum()


def mean(model, micro):
    return model(micro[0]).float().square().mean()


def autocast(dtype):
    return torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext()


def trace(loss_of, dtype, batch_size):
    torch.manual_seed(0)
    model = Mixed()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, enabled=dtype == torch.float16)
    model.phase.requires_grad_(not scaler.is_enabled())  # It cannot unscale complex gradients.
    parallel, seen = DataParallel(model), []
    torch.manual_seed(rank())
    loader = DataLoader(samples(), batch_size, shuffle=True, micro_batch_size=2)
    for batch in (*loader, *loader):
        optimizer.zero_grad()
        with autocast(dtype):
            loss = parallel.backward(batch, functools.partial(loss_of, model), scaler=scaler)
        gradients = [(each.grad, each.grad is not None and each.grad.stride()) for each in model.parameters()]
        seen.append(fingerprint([loss, model, gradients if not scaler.is_enabled() else scaler]))
        if not scaler.is_enabled():
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert all(each.isfinite().all() for each in (loss, model.least, *model.parameters()))
    assert model.mask.tolist() == [0, -math.inf] and model.noise[0].num_batches_tracked == len(seen)
    assert optimizer.state[model.embed.weight]["step"] > 0 and (scaler.get_scale() < 2.0**20)
    return seen


def traces():
    exchange._BUCKET_ELEMENTS = exchange._LEAST_SLICE_ELEMENTS = 100  # Several buckets, and tensors that outgrow one.
    kinds = [(masked, None, 26), (mean, None, 14), (mean, torch.bfloat16, 4), (masked, torch.float16, 5)]
    return [trace(*kind) for kind in kinds]


def test_loss_gradients_and_buffers_are_the_same_on_any_number_of_ranks():
    alone = agreed(0, traces)
    for ranks in (1, 2, 3, 4):
        assert agreed(ranks, traces) == alone


@pytest.mark.parametrize("loss_of", [mean, masked])
@pytest.mark.parametrize("scale", [None, 1024.0])
def test_gradients_match_plain_pytorch(loss_of, scale):
    torch.manual_seed(0)
    model = Mixed(plain=True)
    reference, parallel = copy.deepcopy(model), DataParallel(model)
    scaler = scale and torch.amp.GradScaler("cpu", init_scale=scale)
    wholes = torch.utils.data.DataLoader(samples(), 20)
    for batch, whole in zip(DataLoader(samples(), 20, micro_batch_size=2), wholes, strict=True):  # They accumulate.
        loss = parallel.backward(batch, functools.partial(loss_of, model), scaler=scaler)
        expected = torch.div(*masked(reference, whole)) if loss_of is masked else mean(reference, whole)
        (expected * (scale or 1)).backward()
        torch.testing.assert_close(loss, expected.detach())
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5 * (scale or 1))
    assert model.unused.weight.grad is None and model.rare.grad is not None


def test_batch_norm_gets_one_update_with_the_mean_of_the_batch():
    x, model, reference = torch.randn(10, 3), nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    [batch] = DataLoader(x, 10, micro_batch_size=4)
    DataParallel(model).backward(batch, lambda micro: model(micro).sum())
    reference(x)
    torch.testing.assert_close(model.running_mean, reference.running_mean)
    assert model.num_batches_tracked == 1


def test_each_micro_batch_has_a_stream_of_its_own_and_the_programs_is_left_alone():
    model, draws, before = nn.Linear(1, 1), [], torch.get_rng_state
    parallel, loader, state = DataParallel(model), DataLoader(torch.ones(8, 1), 4, micro_batch_size=2), before()

    def loss_of(micro):
        draws.append(torch.rand(()).item())
        return model(micro).sum()

    for batch in (*loader, *loader):
        parallel.backward(batch, loss_of)
        parallel.backward(batch, loss_of)
    assert len(set(draws)) == 16 and torch.equal(before(), state)


def test_all_tokens_masked_and_evaluation():
    model = Mixed(plain=True)
    parallel, batch = DataParallel(model), list(DataLoader(samples(), 2, micro_batch_size=1))[1]
    with torch.no_grad():
        assert parallel.backward(batch, functools.partial(mean, model)) > 0 and model.embed.weight.grad is None
    assert parallel.backward(batch, functools.partial(masked, model)) == 0
    assert not model.embed.weight.grad.any()


@pytest.mark.parametrize("count", [*range(1, 40), 1000, 4099])
def test_the_tree_is_one_for_all_ranks_and_few_sums_are_held(count):
    def joined(parts):
        sums, most = tree.Sums(count, lambda left, right: (left, right)), 0
        for span, value in parts:
            sums.push(span, value)
            most = max(most, len(sums.values))
        return list(zip(sums.spans, sums.values, strict=True)), most

    def of(rank, ranks):
        return joined(((at, at + 1), at) for at in range(*tree.share(count, rank, ranks)))

    [whole], most = of(0, 1)
    assert most <= math.log2(count) + 1
    for ranks in (2, 3, 4, 5, 7, 8, 64):
        shares = [of(rank, ranks)[0] for rank in range(ranks)]
        assert joined(part for share in shares for part in share)[0] == [whole]
        assert max(map(len, shares)) <= (1 if ranks in (2, 4, 8, 64) else 2 * math.log2(max(1, count / ranks)) + 2)


def test_the_order_never_changes():
    sums = tree.Sums(5, lambda left, right: (left, right))
    for at in range(5):
        sums.push((at, at + 1), at)
    assert sums.values == [(((0, 1), 2), (3, 4))]


def elements_sent():
    sent, exchange_all = [], torch.distributed.all_to_all_single
    torch.distributed.all_to_all_single = lambda *args: sent.append(args[1].numel()) or exchange_all(*args)
    model, totals = nn.Linear(50, 50), []
    for count in (2, 202):
        [batch] = DataLoader(torch.ones(count, 50), count, micro_batch_size=1)
        DataParallel(model).backward(batch, lambda micro: model(micro).sum())
        totals.append(sum(sent))
        sent.clear()
    return totals


def test_traffic_does_not_grow_with_the_micro_batches():
    few, many = agreed(2, elements_sent)
    assert 2550 < few == many


def mismatches():
    messages = []
    for fault in ("start", "drift", "buffer", "loader"):
        torch.manual_seed(0)
        model, is_odd = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), rank() == 1
        loader = DataLoader(torch.randn(12, 2), 4, micro_batch_size=2, seed=int(is_odd and fault == "loader"))
        model[0].weight.data[0, 0] += is_odd and fault == "start"
        with pytest.raises(samebits.ReplicaMismatchError) as caught:
            parallel = DataParallel(model)
            for batch in loader:
                parallel.backward(batch, lambda micro, model=model: model(micro).sum())
                if is_odd:
                    (model[0].bias.data if fault == "drift" else model[1].running_var).view(torch.int32)[1] ^= 1
        messages.append(str(caught.value))
    return messages


def test_ranks_that_differ_are_named_on_every_rank():
    start, drift, buffer, loader = agreed(3, mismatches)
    assert "start from different weights: rank 1 differs from rank 0 in 0.weight;" in start
    assert "before batch 1 of epoch 0: rank 1 differs from rank 0 in 0.bias;" in drift
    assert "rank 1 differs from rank 0 in 1.running_var;" in buffer
    assert "rank 1 is at batch 0 of epoch 0 (seed 1" in loader


def mixed_returns():
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    [batch] = DataLoader(torch.ones(2, 1), 2, micro_batch_size=1)
    DataParallel(model).backward(batch, lambda micro: (model(micro), 1) if rank() else model(micro))


def test_means_and_sums_do_not_mix():
    assert all("for every micro-batch" in str(error) for error in on_ranks(2, mixed_returns))


@pytest.mark.parametrize(
    ("loss_of", "words"),
    [
        (lambda output: output, r"shape \[2, 3\]"),
        (lambda output: output.sum().item(), "is float"),
        (lambda output: output.sum().detach(), "depends on no parameter"),
        (lambda output: (output.sum(), output.sum()), "the count"),
    ],
)
def test_a_bad_loss_leaves_the_model_as_it_was(loss_of, words):
    model = nn.BatchNorm1d(3)
    model.bias.grad, before = torch.ones(3), fingerprint(model)
    [batch] = DataLoader(torch.randn(4, 3), 4, micro_batch_size=2)
    with pytest.raises((TypeError, ValueError), match=words):
        DataParallel(model).backward(batch, lambda micro: loss_of(model(micro)))
    assert fingerprint(model) == before and model.bias.grad.tolist() == [1] * 3 and model.weight.grad is None


def test_refusals_and_a_parameter_outside_the_model():
    for model, words in [(nn.LazyLinear(2), "no values yet"), (nn.SyncBatchNorm(2), "SyncBatchNorm"), ([], "Module")]:
        with pytest.raises((TypeError, ValueError), match=words):
            DataParallel(model)
    model, outside = nn.Linear(1, 1), nn.Parameter(torch.ones(7))
    with pytest.raises(TypeError, match="micro_batch_size"):
        DataParallel(model).backward(torch.ones(1), model)
    [batch] = DataLoader(torch.ones(2, 1), 2, micro_batch_size=1)
    with pytest.warns(samebits.ReproducibilityWarning, match=r"shape \[7\] outside"):
        DataParallel(model).backward(batch, lambda micro: (model(micro) * outside).sum())


def out_of_step(folder):
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    parallel, [batch] = DataParallel(model), DataLoader(torch.ones(2, 1), 2, micro_batch_size=1)
    with pytest.raises(samebits.ReplicaMismatchError, match="rank 0 is in save_checkpoint, and rank 1 in backward"):
        parallel.backward(batch, model) if rank() else samebits.save_checkpoint(folder, {})
    [batch] = DataLoader(torch.ones(2, 1), 2, micro_batch_size=1)
    with torch.set_grad_enabled(rank() == 1), pytest.raises(samebits.ReplicaMismatchError, match="under no_grad"):
        parallel.backward(batch, model)
    with pytest.raises(Exception, match="division by zero" if rank() else "failed on rank 1: ZeroDivisionError"):
        parallel.backward(batch, lambda micro: model(micro) * (1 / (1 - rank())))
    parallel.backward(batch, model)
    return model.bias.grad.item()


def test_a_rank_that_is_out_of_step_leaves_none_waiting(tmp_path):
    assert agreed(2, out_of_step, tmp_path) == 1
