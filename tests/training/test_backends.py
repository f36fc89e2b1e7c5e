"""Process groups that serve only some devices, and the end of a rank."""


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
