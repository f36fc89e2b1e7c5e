"""Process groups that serve only some devices, and the end of a rank."""

import contextlib

import torch
import torch.distributed as dist
from worlds import agreed, rank

from samebits.training import ranks


def test_a_group_that_serves_only_an_accelerator(project):
    """PyTorch's `BackendConfig` gives a group without a backend only `cuda:nccl` where there is a GPU.

    The stand-in is a backend that has nccl in its name and does nothing. It is chosen by that same code.
    """
    source = """
        import warnings
        import torch, torch.distributed as dist
        from torch.testing._internal.distributed import fake_pg
        import samebits
        from samebits.training import ranks

        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        assert ranks.device_for() == "cpu" and ranks.greatest([3]) == [3]
        dist.destroy_process_group()

        dist.Backend.register_backend("nccl_alike", fake_pg._create_fake_pg, extended_api=True, devices=["cuda"])
        dist.Backend.default_device_backend_map["cuda"] = "nccl_alike"
        torch._C._get_accelerator = lambda *_: torch.device("cuda")
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        assert dist.get_backend() == "undefined" and ranks.device_for() == "cuda"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            samebits.seed(0)
        print(*(each.message for each in caught))
        """
    project.write("train.py", source)
    assert "the process group exists already" in project.python("train.py").stdout


def test_a_rank_lets_go_of_the_gil_once_before_it_ends(project):
    source = """
        import time
        import torch.distributed as dist
        from samebits.training import ranks

        time.sleep = lambda seconds: print("pause")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        print(ranks.greatest([1]), ranks.greatest([2]))
    """
    assert project.python(str(project.write("rank.py", source))).stdout == "[1] [2]\npause\n"


def test_a_rank_that_never_sets_its_device_talks_through_its_own(monkeypatch):
    """`all_gather_object` puts its tensors on the current device, as its docstring says, and that is the first until
    `set_device`. NCCL's init.cc refuses two ranks on one: "Duplicate GPU detected".
    """
    store = dist.HashStore()

    def device_of(*, is_initialized=True, current=0, used=(), local_rank="2"):
        entered = []
        stand_ins = {
            "is_initialized": lambda: is_initialized,
            "device_count": lambda: 4,
            "current_device": lambda: current,
            "memory_reserved": lambda index: index in used,
            "device": lambda index: entered.append(index) or contextlib.nullcontext(),
        }
        with monkeypatch.context() as patches:
            for name, function in stand_ins.items():
                patches.setattr(torch.cuda, name, function)
            patches.setenv("LOCAL_RANK", local_rank)
            patches.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
            patches.setattr(dist, "all_gather_object", lambda *_: entered.append("gather"))
            patches.setattr(ranks, "members", lambda group: [0, 1])
            ranks._own_gpu.cache_clear()
            ranks.gathered(None)
        ranks._own_gpu.cache_clear()
        assert entered[1:] == ["gather"]
        return entered[0]

    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert device_of(is_initialized=False) == device_of(used=[2]) == device_of(used=[0, 2]) == 2
        assert device_of(current=3, used=[2]) == device_of(used=[3]) == 3
        assert device_of() == 0  # It has chosen the first.
    finally:
        dist.destroy_process_group()


def copied_from_the_first():
    tensors = [torch.full((2, 3), rank() + 1, dtype=dtype).T for dtype in (torch.int16, torch.bfloat16, torch.uint16)]
    tensors += [torch.tensor(rank() + 1.0), torch.empty(0)]
    for each in tensors:
        ranks.copy_from_first(each)
    return [each.float().sum().item() for each in tensors]


def test_any_dtype_is_copied_from_the_first_rank():
    """Neither gloo nor `ncclDataType` in PyTorch's NCCLUtils has 16-bit integers."""
    assert agreed(2, copied_from_the_first) == [6, 6, 6, 1, 0]
