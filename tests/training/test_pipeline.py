"""A pipeline gives the bits of one process, also where PyTorch's own stage could not run."""

import collections
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B
from worlds import agreed, rank

import samebits
from samebits.recording import generators
from samebits.training import streams

SAMPLES = [torch.randn(2, 3 + at % 4, generator=torch.Generator().manual_seed(at)) for at in range(13)]


def padded(samples):
    return torch.stack([nn.functional.pad(x, (0, max(y.shape[1] for y in samples) - x.shape[1])) for x in samples])


class Jitter(nn.Module):
    def forward(self, x):
        return x * random.uniform(0.5, 1)


def train(stages, schedule=None, epochs=2, folder=None):
    """The micro-batches differ in shape. There are buffers, a frozen stage, a skip connection and two groups."""
    with samebits.portable():
        torch.manual_seed(0)
        first = nn.Sequential(nn.Conv1d(2, 4, 1), nn.Dropout(0.3)).requires_grad_(False)
        first.register_parameter("scale", nn.Parameter(torch.ones(1)))
        second = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), Jitter())
        third = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Conv1d(4, 4, 1))
        steps = {
            "c": lambda batch: (first(batch) * first.scale,),
            "b": lambda batch, x: (second(x), x, x > 0),
            "a": lambda batch, y, x, mask: (third(y) + x).where(mask, 0).square().mean(),
        }
        own = list(steps)[-(-rank() * 3 // stages) : -(-(rank() + 1) * 3 // stages)]
        parts = {"a": third, "b": second, "c": first}  # The model's order is not that of the stages.
        model = nn.ModuleDict(collections.OrderedDict((name, x) for name, x in parts.items() if name in own))

        def loss_fn(batch, *received):
            for name in own:
                received = steps[name](batch, *received)
            return received

        free = [each for each in model.parameters() if each.requires_grad]
        groups = [
            {"params": [x for x in free if x.dim() == 1], "lr": 0.1},
            {"params": [x for x in free if x.dim() > 1]},
        ]
        optimizer, seen = torch.optim.AdamW(groups), []
        mesh = init_device_mesh("cpu", (stages, 1), mesh_dim_names=("stages", "data"))["data"] if stages > 1 else None
        loader = samebits.DataLoader(SAMPLES, batch_size=9, micro_batch_size=2, collate_fn=padded, mesh=mesh)
        stage = PipelineStage(model, rank(), stages, "cpu") if stages > 1 else model
        parallel = samebits.DataParallel(stage, schedule=schedule)
        state = {"model": model, "optimizer": optimizer, "loader": loader, "seen": seen}
        if folder:
            samebits.load_checkpoint(folder, state)
        while loader.epoch < epochs:
            for batch in loader:
                seen.append((parallel.backward(batch, loss_fn).item(), parallel.clip_grad_norm_(0.5).item()))
                optimizer.step()
                optimizer.zero_grad()
        if folder:
            samebits.save_checkpoint(folder, state)
        return samebits.fingerprint(model, gather=True), seen


@pytest.fixture(scope="module")
def alone():
    return agreed(0, train, 1)


@pytest.mark.parametrize(("stages", "schedule"), [(2, ScheduleGPipe), (3, Schedule1F1B)])
def test_the_bits_are_those_of_one_process(alone, stages, schedule):
    assert agreed(stages, train, stages, schedule) == alone


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2), (2, 1)])
def test_an_optimizer_finds_its_state_by_name_in_another_layout(alone, before, after, tmp_path):
    agreed(before, train, before, None, 1, tmp_path)
    assert agreed(after, train, after, None, 2, tmp_path) == alone


def refusals():
    def stage_of(**modules):
        return PipelineStage(nn.ModuleDict(modules), rank(), 2, "cpu")

    with pytest.raises(ValueError, match=r"several stages have layer\.weight"):
        samebits.DataParallel(stage_of(layer=nn.Linear(2, 2)))
    with pytest.raises(TypeError, match="ScheduleGPipe and Schedule1F1B"):
        samebits.DataParallel(stage_of(), schedule=ScheduleInterleaved1F1B)
    with pytest.raises(TypeError, match="needs a PipelineStage"):
        samebits.DataParallel(nn.Linear(2, 2), schedule=ScheduleGPipe)
    with pytest.raises(ValueError, match="one stage of its own number"):
        samebits.DataParallel(PipelineStage(nn.Linear(2, 2), rank(), 4, "cpu"))
    torch.manual_seed(0)
    table, head = nn.Embedding(3, 2), nn.Linear(2, 3, bias=False)
    head.weight = table.weight
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samebits.DataParallel(stage_of(head=head) if rank() else stage_of(table=table))
    assert rank() or "table.weight and head.weight are equal" in str(caught[0].message)
    return True


def test_what_would_train_another_model_is_refused_or_warned_of():
    assert agreed(2, refusals)


def save_stages_of_one_name(folder, seed):
    torch.manual_seed(seed * rank())
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stages", "data"))["data"]
    try:
        samebits.save_checkpoint(folder, {"model": fully_shard(nn.Linear(4, 4), mesh=mesh)})
    except samebits.CheckpointError as error:
        return str(error)


def test_stages_that_would_overwrite_each_other_are_not_saved(tmp_path):
    assert "different tensors as model.weight" in agreed(2, save_stages_of_one_name, tmp_path / "differ", 1)
    assert agreed(2, save_stages_of_one_name, tmp_path / "equal", 0) is None


def stock_resume(folder):
    torch.manual_seed(0)
    model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samebits.load_checkpoint(folder, {"model": model})
    samebits.save_checkpoint(folder, {"model": model})
    return any("goes on to other bits" in str(each.message) for each in caught)


def test_outside_the_exact_path_another_layout_is_warned_of(tmp_path):
    assert [agreed(ranks, stock_resume, tmp_path) for ranks in (2, 2, 1)] == [False, False, True]


def with_a_devices_generator(stages):
    """On CUDA, dropout draws from the device's own generator: `getDefaultCUDAGenerator` in native/cuda/Dropout.cu."""
    own, global_ones, enter = torch.Generator(), generators.global_ones, streams.enter
    generators.global_ones = lambda: global_ones() | {"cuda:0": own}
    streams.enter = lambda *name, **options: (enter(*name, **options), own.manual_seed(torch.initial_seed()))
    Jitter.forward = lambda self, x: x * torch.rand((), generator=own)
    nn.Dropout.forward = lambda self, x: x * torch.rand(x.shape, generator=own)
    return train(stages, epochs=1)


def test_a_stage_draws_on_from_where_its_neighbours_device_stopped():
    assert agreed(3, with_a_devices_generator, 3) == agreed(0, with_a_devices_generator, 1)
