"""`check` and `record` on PyTorch's own ways of spreading a model, with a fault on rank 1 alone."""

import pytest
from support import swept

TORCHRUN = ("--", "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py")

PROGRAM = """
    import os, sys
    import numpy as np
    import torch, torch.distributed as dist
    from torch import nn

    kind = sys.argv[1]
    dist.init_process_group("gloo")
    rank, step, kept = dist.get_rank(), 0, []

    class Middle(nn.Module):
        def forward(self, x):
            if rank == 1 and step == 2 and "FAULT" in os.environ:
                x = x * np.random.default_rng().random()  # origin
                kept.append(x)  # No later tensor gets its address, which could lead to it by luck.
            return x.tanh()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), Middle(), nn.Linear(8, 4))
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        from torch.distributed.fsdp import fully_shard
        for part in (model[0], model[2], model):
            fully_shard(part)
    elif kind == "tensor":
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
        for _ in range(2):  # The fault passes through three all-reduces.
            model.extend([nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)])
        plan = {"[036]": ColwiseParallel(), "[258]": RowwiseParallel()}
        parallelize_module(model, dist.init_device_mesh("cpu", (2,)), plan)
    elif kind == "gather":
        class Exchange(nn.Module):
            def forward(self, x):
                dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x.detach())
                return sum(parts) @ self.weight
        for _ in range(3):
            model.append(Exchange())
            model[-1].weight = nn.Parameter(torch.randn(4, 4))
    else:
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        model = model[1:] if rank else model[:1]
        schedule = ScheduleGPipe(PipelineStage(model, rank, 2, torch.device("cpu")), 2, nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step in range(4):
        x = torch.randn(6, 4) + rank * (kind in ("ddp", "fsdp"))
        optimizer.zero_grad()
        if kind == "pipeline":
            schedule.step(target=x) if rank else schedule.step(x)
        else:
            model(x).square().mean().backward()
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()
"""
KINDS = ["ddp", "fsdp", "tensor", "gather", "pipeline"]


def assert_blames_rank_1(project, finding):
    first = finding["first_difference"]
    assert (first["rank"], first["step"], first["op"]) == (1, 2, "aten.mul.Tensor")
    assert first["line"] == project.line("train.py", "# origin")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sweep  # test_findings.py has a case under torchrun.
def test_check(project, kind):
    project.write("train.py", PROGRAM)
    assert project.check(*TORCHRUN, kind)["verdict"] == "reproducible"
    [finding] = project.check(*TORCHRUN, kind, env={"FAULT": "1"})["findings"]
    assert (finding["cause"], finding["proved"]) == ("unseeded-rng", True)
    assert finding["origin"]["line"] == project.line("train.py", "# origin")
    assert_blames_rank_1(project, finding)


@pytest.mark.parametrize("kind", swept(KINDS, but=["tensor"]))
def test_record(project, kind):
    project.write("train.py", PROGRAM)
    for name in "ab":
        project.record(name, "--detail=ops", *TORCHRUN, kind, FAULT="1")
    assert_blames_rank_1(project, project.report("diff", "a", "b")["findings"][0])
    assert project.report("diff", "--steps=2", "a", "b")["verdict"] == "reproducible"
