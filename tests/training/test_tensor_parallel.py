"""Ops on shards give the bits that one process gets on the whole tensors."""

import random
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint
from worlds import agreed, rank

import samebits
from samebits.kernels import refusal, relay
from samebits.kernels.sharded import boundaries

TOKENS = torch.randint(31, (6, 7), generator=torch.Generator().manual_seed(0))


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def spread(x, mesh, dim=None):
    return distribute_tensor(x, mesh, [Replicate() if dim is None else Shard(dim)], src_data_rank=None)


def same(sharded, plain):
    return samebits.fingerprint(sharded, gather=True) == samebits.fingerprint(plain)


def products():
    mesh, choose, wrong = line(), random.Random(0), []
    relay._LEAST_WORK = 1  # So that there are several blocks.
    torch.manual_seed(0)
    with samebits.portable():
        for k in (1, 2, 255, 256, 257, 300, 512, 513, 767, 768, 1100, 1536):
            for dtype in (torch.float32, torch.bfloat16, torch.float64):
                m, n = choose.choice([(1, 70), (7, 1), (131, 19), (13, 150)])
                a, b, bias = (torch.randn(shape).to(dtype) for shape in ((m, k), (k, n), (n,)))
                a, b = (x.T.contiguous().T if choose.random() < 0.5 else x for x in (a, b))
                left, right = spread(a.T, mesh, 0).T if m > 100 else spread(a, mesh, 1), spread(b.T, mesh, 1).T
                found = left @ spread(b, mesh, 0), torch.addmm(spread(bias, mesh), left, right)
                wrong += [] if same(found, (a @ b, torch.addmm(bias, a, b))) else [(m, k, n, dtype)]
        a, b = torch.randn(2, 5, 700), torch.randn(2, 700, 9)
        assert same(spread(a, mesh, 2).bmm(spread(b, mesh)), a.bmm(b))
        torch.testing.assert_close(a.bmm(b).double(), a.double().bmm(b.double()), rtol=0, atol=1e-4)
    assert not same(spread(a, mesh, 2).bmm(spread(b, mesh, 1)).full_tensor(), a.bmm(b))
    return wrong


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_product_whose_terms_are_shared_out(ranks):
    assert agreed(ranks, products) == []


def by_vocabulary():
    mesh = line()
    torch.manual_seed(0)

    def run(table, tokens, targets, options):
        table = table.detach().requires_grad_()
        rows = F.embedding(tokens, table, padding_idx=2)
        loss = F.cross_entropy((rows @ table.T).mT * 3, targets, **options)
        loss.sum().backward()
        return rows, loss, table.grad

    with samebits.portable():
        for count, dtype in ((31, torch.float32), (31, torch.bfloat16), (31, torch.float64), (4, torch.float32)):
            table, tokens, targets = torch.randn(count, 5).to(dtype), TOKENS % count, TOKENS.flip(0) % count
            table[1, 1] = -0.0
            weight = torch.rand(count).to(dtype)
            for options in ({}, {"ignore_index": 0, "reduction": "none"}, {"weight": weight}, {"reduction": "sum"}):
                found = run(spread(table, mesh, 0), spread(tokens, mesh), targets, options)
                assert same(found, run(table, tokens, targets, options)), (count, dtype, options)
                assert found[2].placements == (Shard(0),)
            found = run(spread(table, mesh, 0), spread(tokens, mesh), spread(targets, mesh), {"label_smoothing": 0.1})
            assert same(found, run(table, tokens, targets, {"label_smoothing": 0.1}))
    return True


def test_a_tied_embedding_and_a_loss_that_are_split_by_vocabulary():
    assert agreed(3, by_vocabulary)


def initialised(shape):
    with samebits.portable():
        with torch.device("meta"):
            model = nn.Sequential(nn.Embedding(7, 6), nn.Linear(6, 13), nn.Linear(13, 6), nn.Linear(6, 1))
        if shape:
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
            parallelize_module(model, mesh["tensor"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
            fully_shard(model, mesh=mesh["data"])
            # As on CUDA, where DTensor's own way forks the generators around each op.
            dtensor._random._rng_tracker = type("Tracker", (), {"distribute_region_enabled": True})()
        model.to_empty(device="cpu")
        torch.manual_seed(0)
        for module in model:
            module.reset_parameters()
        drawn = [torch.randint_like(model[1].weight, 9), torch.empty_like(model[2].weight).exponential_()]
        nn.init.trunc_normal_(model[2].weight, std=0.5, a=-0.6, b=0.6)
        drawn.append(
            dtensor.randn(5, 3, device_mesh=mesh["data"], placements=[Shard(1)]) if shape else torch.randn(5, 3)
        )
        return [samebits.fingerprint(x, gather=True) for x in (*model.parameters(), *drawn, torch.rand(2))]


def test_a_model_that_is_initialised_after_sharding():
    assert agreed(4, initialised, (2, 2)) == agreed(3, initialised, (3, 1)) == agreed(0, initialised, None)


class Block(nn.Module):
    """Attention and the MLP stand side by side, as in GPT-J, and there is dropout on every kind of activation."""

    def __init__(self, heads, way):
        super().__init__()
        self.norm, self.way = nn.RMSNorm(12) if way == "written out" else nn.LayerNorm(12), way
        self.heads = heads
        self.attention = nn.ModuleDict({name: nn.Linear(12, heads * 4) for name in "qkv"})
        self.attention.forward = self.attend
        self.out, self.up, self.down = nn.Linear(heads * 4, 12), nn.Linear(12, 25), nn.Linear(25, 12)

    def attend(self, x):
        q, k, v = (each(x).view(*x.shape[:2], -1, 4).transpose(1, 2) for each in self.attention.values())
        if self.way == "written out":
            scores = torch.einsum("bhqd,bhkd->bhqk", q, k) if self.heads == 4 else q @ k.mT
            y = F.dropout(scores.softmax(-1), 0.2) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True)
        return F.dropout(y, 0.1).transpose(1, 2).flatten(2)

    def forward(self, x):
        y = self.norm(x)
        attended, widened = self.out(self.attention(y)), F.dropout(F.gelu(self.up(y)), 0.1)
        widened = F.dropout1d(widened.mT, 0.1).mT
        return x + F.dropout(attended, 0.1) + F.dropout(self.down(widened), 0.1)


def gpt(is_split, heads, way, keeps_order=True):
    if not keeps_order:
        boundaries._out_of_order = lambda roots: []
    with samebits.portable(), warnings.catch_warnings():
        warnings.simplefilter("error", samebits.NotPortableWarning)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(31, 12), Block(heads, way), Block(heads, way), nn.Linear(12, 31))
        mesh = None
        if is_split:
            mesh = init_device_mesh("cpu", (1, dist.get_world_size()), mesh_dim_names=("data", "tensor"))
            is_local = {"use_local_output": way != "DTensors"}
            plan = {
                "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1), **is_local),
                "[12].norm": SequenceParallel(),
                "[12].attention": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
                "[12].attention.*": ColwiseParallel(**is_local),
                "[12].up": ColwiseParallel(input_layouts=Shard(1), **is_local),
                **{f"[12].{name}": RowwiseParallel(output_layouts=Shard(1), **is_local) for name in ("out", "down")},
                "3": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
            }
            parallelize_module(model, mesh["tensor"], plan)

        def loss_fn(tokens):
            x = model[1](model[0](tokens))
            logits = model[3](checkpoint(lambda x: model[2](F.dropout(x * 2)), x, use_reentrant=way == "written out"))
            # The gradient of a product takes another formula under a dispatch mode.
            return F.cross_entropy(logits.mT, tokens.flip(1)) + (logits * 0.1 + 1).prod(-1).mean()

        [batch] = samebits.DataLoader(TOKENS[:4], batch_size=4, micro_batch_size=3, mesh=mesh and mesh["data"])
        loss = samebits.DataParallel(model).backward(batch, loss_fn)
        gradients = {name: samebits.fingerprint(x.grad, gather=True) for name, x in model.named_parameters()}
        return loss.item(), gradients


@pytest.mark.parametrize("way", ["fused", "written out", "DTensors"])
@pytest.mark.parametrize(("ranks", "heads"), [(2, 4), (3, 3)])
def test_dropout_and_norms_under_sequence_parallelism(ranks, heads, way):
    assert agreed(ranks, gpt, True, heads, way) == agreed(0, gpt, False, heads, way)


def test_the_order_of_gradients_needs_keeping():
    assert agreed(2, gpt, True, 4, "fused", False) != agreed(0, gpt, False, 4, "fused")


def refusals():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))

    def backward(loss_fn, model=None, data=mesh["data"], **options):
        [batch] = samebits.DataLoader(torch.ones(2, 4), batch_size=2, micro_batch_size=1, mesh=data)
        return samebits.DataParallel(model or layer).backward(batch, loss_fn, **options)

    def summed_by_hand(x):
        dist.all_reduce(y := layer(x).sum())
        return y

    torch.manual_seed(0)
    layer = parallelize_module(nn.Linear(4, 6), mesh["tensor"], ColwiseParallel())
    rows = parallelize_module(nn.Linear(6, 4), mesh["tensor"], RowwiseParallel())
    with pytest.raises(samebits.NotPortableError, match="parallelism outside"), pytest.warns(match="portable"):
        backward(lambda x: rows(layer(x)).sum())
    with samebits.portable():
        with pytest.raises(samebits.NotPortableError, match="allreduce would add floats"):
            backward(summed_by_hand)
        with pytest.raises(samebits.ReplicaMismatchError, match="different losses"):
            backward(lambda x: layer(x).sum())
        with pytest.raises(TypeError, match="even if its size is 1"):
            backward(None, data=None)
        with pytest.raises(ValueError, match="expert or context parallelism"):  # The ranks would have other tokens.
            backward(None, data=mesh["tensor"])
        with pytest.raises(ValueError, match="expert or context parallelism"):  # Nothing is known of the other rank.
            backward(None, model=nn.Linear(4, 4))
        with pytest.raises(TypeError, match="GradScaler"):
            backward(None, scaler=torch.amp.GradScaler("cpu"))
        experts = nn.ParameterList([distribute_tensor(torch.ones(2, 2), mesh, [Shard(0), Shard(1)])])
        with pytest.raises(TypeError, match="expert or context parallelism"):
            samebits.DataParallel(experts)
        with pytest.raises(samebits.NotPortableError, match="context parallelism"):
            F.scaled_dot_product_attention(*[spread(torch.ones(1, 2, 4, 4), mesh["tensor"], 2)] * 3)
        with pytest.warns(samebits.NotPortableWarning, match="depend on the layout"):
            F.dropout(layer(torch.ones(2, 4)).sum(-1))
        refusal.forget_warnings()
        with pytest.warns(samebits.NotPortableWarning, match="rand_like"):
            layer(torch.ones(2, 4)) * (torch.rand(2, 3) > 0.5)

        model = nn.Sequential(layer, nn.PReLU(), rows)  # Each rank has only a part of the slope's gradient.
        parallel, optimizer = samebits.DataParallel(model), torch.optim.SGD(model.parameters(), foreach=False)
        with pytest.raises(samebits.ReplicaMismatchError, match=r"1.weight.*must be in the parallel plan"):
            for batch in samebits.DataLoader(torch.randn(8, 4), batch_size=4, micro_batch_size=4, mesh=mesh["data"]):
                parallel.backward(batch, lambda x: model(x).sum() * 100)
                optimizer.step()
        if rank() == 0:
            assert isinstance(layer.weight.detach().sum(), DTensor)  # It waits for no other rank.
    dist.all_reduce(total := torch.ones(1))
    return total.item()


def test_what_is_not_exact_is_refused_by_name():
    assert agreed(2, refusals) == 2
