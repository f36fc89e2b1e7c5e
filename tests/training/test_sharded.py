"""`fully_shard` under samebits.DataParallel gives the weights that one process gets."""

import contextlib
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint
from worlds import agreed, on_ranks, rank

import samebits
from samebits.kernels.sharded import boundaries

#: In batches of 15 and micro-batches of 3, these make five micro-batches twice, and then a short one by itself.
TOKENS = torch.randint(31, (32, 7), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(6), nn.Linear(12, 25), nn.Linear(25, 12)
        self.rare, self.unused = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(2))
        self.up.bias.requires_grad_(False)

    def forward(self, x, is_rare):
        y = F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.1, self.training)
        return x + (y * self.rare if is_rare else y)


class Net(nn.Module):
    """It has tied, frozen, unused and seldom used weights, a block that runs twice, and one that is recomputed."""

    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(31, 12), nn.ModuleList([Block(), Block()])
        self.blocks[1].norm = nn.LayerNorm(12)

    def forward(self, tokens):
        x, is_rare = self.embedding(tokens), bool(tokens[0, 0] % 3 == 0)
        x = self.blocks[0](self.blocks[0](x, is_rare), is_rare)
        return checkpoint(self.blocks[1], x, is_rare, use_reentrant=False) @ self.embedding.weight.T


def sharded(model, shape, **options):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, **options)
    return mesh


def loss_of(model, tokens):
    total = F.cross_entropy(model(tokens[:, :-1]).float().mT, tokens[:, 1:], ignore_index=5, reduction="sum")
    return total, (tokens[:, 1:] != 5).sum()


def train(shape=None, options=None, epochs=2, folder=None):
    with samebits.portable():
        torch.manual_seed(0)
        model = Net()
        mesh = shape and sharded(model, shape, **options or {})
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        loader = samebits.DataLoader(TOKENS, batch_size=15, micro_batch_size=3, shuffle=True, mesh=mesh)
        parallel, seen = samebits.DataParallel(model), []
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        if folder and folder.exists():
            samebits.load_checkpoint(folder, state)
        while loader.epoch < epochs:
            for batch in loader:
                loss = parallel.backward(batch, lambda tokens: loss_of(model, tokens))
                seen.append((loss.item(), parallel.clip_grad_norm_(1.0).item()))
                optimizer.step()
                optimizer.zero_grad()
                with torch.no_grad():
                    seen.append(parallel.backward(batch, lambda tokens: loss_of(model, tokens)).item())
        if folder:
            samebits.save_checkpoint(folder, state)
        return samebits.fingerprint([model, optimizer], gather=True), seen


@pytest.fixture(scope="module")
def alone():
    fingerprint, seen = agreed(0, train)
    assert all(norm > 1 for _, norm in seen[::2])
    return fingerprint, seen


@pytest.mark.parametrize("shape", [(1,), (2,), (3,), (2, 2)], ids=str)
def test_any_sharding_gives_the_bits_of_one_process(alone, shape):
    assert agreed(math.prod(shape), train, shape) == alone


def by_columns(parameter):
    return Shard(1) if parameter.dim() == 2 and parameter.size(1) % 2 == 0 else None


def test_other_placements_too(alone):
    assert agreed(2, train, (2,), {"shard_placement_fn": by_columns, "reshard_after_forward": False}) == alone


def test_a_mixed_precision_policy_gives_the_same_bits_on_any_number_of_ranks(alone):
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    fingerprint, seen = agreed(3, train, (3,), options)
    assert (fingerprint, seen) == agreed(1, train, (1,), options) and fingerprint != alone[0]
    assert seen[0] == pytest.approx(alone[1][0], rel=0.02)


def test_a_checkpoint_resumes_in_another_layout(alone, tmp_path):
    agreed(3, train, (3,), None, 1, tmp_path / "a")
    assert agreed(2, train, (2,), None, 2, tmp_path / "a")[0] == alone[0]
    agreed(2, train, (2,), None, 1, tmp_path / "b")
    assert agreed(0, train, None, None, 2, tmp_path / "b")[0] == alone[0]


class Crossed(nn.Module):
    """Each block uses the same memory twice, as a decoder's cross-attention does."""

    def __init__(self):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(31, 12), nn.ModuleList([nn.Bilinear(12, 12, 12) for _ in range(2)])
        for block in self.blocks:
            block.forward = lambda x, memory, block=block: F.bilinear(x, memory.sin(), block.weight) + memory.cos()

    def forward(self, tokens):
        x = memory = self.embedding(tokens)
        for block in self.blocks:
            x = block(x.tanh(), memory)
        return x


def crossed(shape, keeps_order=True):
    torch.manual_seed(0)
    model = Crossed()
    mesh = shape and sharded(model, shape)
    if not keeps_order:
        boundaries._out_of_order = lambda roots: []
    with samebits.portable():
        [batch] = samebits.DataLoader(TOKENS[:6], batch_size=6, micro_batch_size=3, mesh=mesh)
        samebits.DataParallel(model).backward(batch, lambda tokens: model(tokens).square().mean())
    return samebits.fingerprint(model.embedding.weight.grad, gather=True)


def test_a_tensor_that_several_sharded_modules_use_gets_its_gradients_in_the_order_of_one_process():
    assert agreed(2, crossed, (2,)) == agreed(0, crossed, None) != agreed(2, crossed, (2,), False)


def gradients(way):
    """Of one batch in six micro-batches, without dropout."""
    torch.manual_seed(0)
    model, ranks = Net().eval(), dist.get_world_size()
    mesh = sharded(model, (ranks,))
    with samebits.portable() if way == "ours" else contextlib.nullcontext():
        if way == "ours":
            [batch] = samebits.DataLoader(TOKENS[:18], batch_size=18, micro_batch_size=3, mesh=mesh)
            samebits.DataParallel(model).backward(batch, lambda tokens: model(tokens[:, :-1] * 3 % 30).square().mean())
        else:
            for tokens in TOKENS[:18].split(3)[rank() :: ranks]:
                (model(tokens[:, :-1] * 3 % 30).square().mean() * ranks / 6).backward()
    whole = [each.grad.full_tensor().flatten() for each in model.parameters() if each.grad is not None]
    return torch.cat(whole).tolist()


def test_stock_fsdp_gives_the_same_gradients_up_to_bits_that_depend_on_the_ranks():
    two, three = agreed(2, gradients, "stock"), agreed(3, gradients, "stock")
    assert two != three and agreed(2, gradients, "ours") == pytest.approx(two, rel=1e-4, abs=1e-5)


def with_a_mesh_and_the_whole_model():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),)) if dist.is_initialized() else None
    torch.manual_seed(0)
    model = Net()
    parallel = samebits.DataParallel(model)
    for batch in samebits.DataLoader(TOKENS, batch_size=15, micro_batch_size=3, mesh=mesh):
        parallel.backward(batch, lambda tokens: loss_of(model, tokens))
    return samebits.fingerprint([model, [each.grad for each in model.parameters()]])


def test_a_mesh_changes_nothing_for_a_model_that_is_not_sharded():
    assert agreed(3, with_a_mesh_and_the_whole_model) == agreed(0, with_a_mesh_and_the_whole_model)


def with_a_weight_that_autocast_keeps():
    torch.manual_seed(0)
    table = nn.Embedding(31, 12)
    [batch] = samebits.DataLoader(TOKENS[:9], batch_size=9, micro_batch_size=3)

    def loss_fn(tokens):
        return F.linear(table(tokens) * table(tokens.flip(1)), table.weight).float().square().mean()

    with torch.autocast("cpu", torch.bfloat16):
        samebits.DataParallel(table).backward(batch, loss_fn)
    return samebits.fingerprint(table.weight.grad)


def test_no_cast_is_carried_from_one_micro_batch_to_the_next():
    assert agreed(3, with_a_weight_that_autocast_keeps) == agreed(0, with_a_weight_that_autocast_keeps)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_clipping_against_float64(scale):
    model = nn.Linear(300, 400)
    for seed, parameter in enumerate(model.parameters()):
        parameter.grad = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed)) * scale
    before = torch.cat([each.grad.double().flatten() for each in model.parameters()])
    parallel, norm = samebits.DataParallel(model), before.norm().item()
    assert parallel.clip_grad_norm_(2.0).item() == pytest.approx(norm, rel=1e-7, abs=0)
    after = torch.cat([each.grad.double().flatten() for each in model.parameters()])
    torch.testing.assert_close(after, before * min(1, 2 / norm), rtol=1e-6, atol=0)
    for odd in (math.inf, math.nan):
        model.bias.grad[3] = odd
        assert str(parallel.clip_grad_norm_(2.0).item()) == str(odd)


def with_a_spoiled_shard():
    torch.manual_seed(0)
    whole = samebits.fingerprint(model := Net())
    sharded(model, (2,))
    before = samebits.fingerprint(model), samebits.fingerprint(model, gather=True)
    with torch.no_grad():
        model.embedding.weight.to_local()[0, 0] += rank()
    return (
        before[1] == whole,
        samebits.fingerprint(model) == before[0],
        samebits.fingerprint(model, gather=True) == whole,
    )


def test_a_gathered_fingerprint_is_that_of_the_whole_model_and_sees_every_shard():
    assert on_ranks(2, with_a_spoiled_shard) == [(True, True, False), (True, False, False)]


def refusals():
    def first_batch(**options):
        return next(iter(samebits.DataLoader(TOKENS, batch_size=6, micro_batch_size=3, **options)))

    torch.manual_seed(0)
    mesh = sharded(model := Net(), (2,))
    halves = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stages", "data"))["data"]
    parallel = samebits.DataParallel(model)
    with pytest.raises(TypeError, match="DataLoader the mesh"):
        parallel.backward(first_batch(), lambda tokens: loss_of(model, tokens))
    with pytest.raises(ValueError, match=r"sharded over the ranks \[0, 1\], but the loader's mesh has"):
        parallel.backward(first_batch(mesh=halves), lambda tokens: loss_of(model, tokens))
    with pytest.warns(samebits.ReproducibilityWarning, match=r"under samebits.portable\(\)"):
        parallel.backward(first_batch(mesh=mesh), lambda tokens: loss_of(model, tokens))
    with pytest.raises(ValueError, match="mesh needs a micro_batch_size"):
        samebits.DataLoader(TOKENS, mesh=mesh)
    with pytest.raises(TypeError, match="must be a DeviceMesh"):
        first_batch(mesh=2)
    return True


def misused(way):
    torch.manual_seed(rank() if way == "seeds" else 0)
    model = nn.Module()
    model.blocks = nn.ModuleList([nn.Linear(7, 7), nn.Linear(7, 7)])
    model.forward = lambda x, chosen: sum(model.blocks[at](x).sum() for at in chosen)
    mesh = sharded(model, (2,))
    losses = {
        "a penalty": lambda x: model(x, [0, 1]) + model.blocks[0].weight.square().sum().full_tensor(),
        "a skipped layer": lambda x: model(x, [0, 1][: rank() + 1]),
        "other heads later": lambda x: model(x, [0, 1] if is_first else [rank(), 1 - rank()]),
    }
    with samebits.portable(), warnings.catch_warnings():
        warnings.simplefilter("error", samebits.ReproducibilityWarning)
        parallel, is_first = samebits.DataParallel(model), True
        for batch in samebits.DataLoader(TOKENS.float(), batch_size=4, micro_batch_size=2, mesh=mesh):
            parallel.backward(batch, losses[way])
            is_first = False


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("seeds", "different seeds"),
        ("a penalty", "uses the shards of blocks.0.weight outside"),
        ("a skipped layer", "the end of the forward pass where another came to the module 'blocks.1'"),
        ("other heads later", "the module 'blocks.0' where another came to the module 'blocks.1'"),
    ],
)
def test_what_would_silently_train_another_model_is_named(way, words):
    assert all(words in str(error) for error in on_ranks(2, misused, way))


def with_muon(shape):
    with samebits.portable():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(7, 300, bias=False), nn.Linear(300, 5, bias=False))
        model.blocks = ()
        mesh = shape and sharded(model, shape)
        optimizer, parallel = torch.optim.Muon(model.parameters()), samebits.DataParallel(model)
        for batch in samebits.DataLoader(TOKENS.float(), batch_size=16, micro_batch_size=4, mesh=mesh):
            parallel.backward(batch, lambda x: model(x).square().mean())
            optimizer.step()
        return samebits.fingerprint(model, gather=True)


def test_an_optimizer_that_multiplies_matrices():
    assert agreed(3, with_muon, (3,)) == agreed(4, with_muon, (2, 2)) == agreed(0, with_muon, None)


def test_what_is_not_exact_is_refused_or_warned_of():
    assert agreed(2, refusals)
