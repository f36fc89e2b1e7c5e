"""torchao's float8 training, and which of its recipes give the same bits in every layout."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from worlds import agreed

import samebits

#: Where `make` installs torchao. Among the other packages, Transformers would import it in every test.
APART = Path(sys.prefix, "apart")
SAMPLES = torch.randn(48, 32, generator=torch.Generator().manual_seed(0))


def train(recipe, shape=None, gathers_float8=False):
    from torchao import float8

    with samebits.portable():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 608), nn.GELU(), nn.Dropout(0.1), nn.Linear(608, 32))
        if recipe:
            config = float8.Float8LinearConfig.from_recipe_name(recipe)
            config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True) if gathers_float8 else config
            float8.convert_to_float8_training(model, config=config)
        mesh = shape and init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        if shape and shape[1] > 1:
            parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "3": RowwiseParallel()})
        if shape and shape[0] > 1:
            fully_shard(model, mesh=mesh["data"])
        optimizer, parallel, losses = torch.optim.AdamW(model.parameters()), samebits.DataParallel(model), []
        [batch] = samebits.DataLoader(SAMPLES, batch_size=48, micro_batch_size=16, mesh=mesh and mesh["data"])
        for _ in range(3):
            losses.append(parallel.backward(batch, lambda x: (model(x) - x).square().mean()).item())
            parallel.clip_grad_norm_(0.1)
            optimizer.step()
            optimizer.zero_grad()
        return samebits.fingerprint([model(SAMPLES), optimizer], gather=True), losses


def layouts(recipe):
    sys.path.append(str(APART))
    import torchao.float8  # noqa: F401  The ranks are forked from here.

    alone = agreed(0, train, recipe)
    assert alone[1] == pytest.approx(plain := agreed(0, train, None)[1], rel=0.02) and alone[1] != plain
    runs = {"fsdp": agreed(2, train, recipe, (2, 1)), "both": agreed(4, train, recipe, (2, 2))}
    if recipe == "tensorwise":
        runs["gathered in float8"] = agreed(2, train, recipe, (2, 1), True)
    return [name for name, run in runs.items() if run != alone]


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_a_recipe_gives_the_bits_of_one_process(recipe):
    assert agreed(0, layouts, recipe) == []
