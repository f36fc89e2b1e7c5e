"""What people do on a GPU, from end to end. test_like_cuda.py has stand-ins for what differs there.

Without a GPU these programs run on the CPU, which shows only that they are sound as tests.
"""

from both import DEVICE

START = f"""
    import sys, torch, samebits
    import torch.nn.functional as F

    torch.manual_seed(0)
    device = "{DEVICE}"
"""
ATTENTION = """
    x = torch.randn(2, 4, 1024, 32, device=device, requires_grad=True)
    y = F.scaled_dot_product_attention(x, x.flip(2), x * 2)  # attention
    samebits.watch("y", y)
"""


def is_clean_or(project, cause):
    """Whether a device really varies is a matter of luck, but the cause is not."""
    report = project.check("train.py")
    assert report["verdict"] != "inconclusive"
    assert {(each["cause"], each["proved"]) for each in report["findings"]} <= {(cause, True)}
    return report["findings"]


def test_attention_is_not_blamed_for_a_later_fault(project):
    fault = "    samebits.watch('z', y * __import__('random').random())  # fault\n"
    project.write("train.py", START + ATTENTION + fault)
    [finding] = project.check("train.py")["findings"]
    assert (finding["cause"], finding["origin"]["line"]) == ("unseeded-rng", project.line("train.py", "# fault"))


def test_the_backward_of_attention_is_a_parallel_reduction(project):
    project.write("train.py", START + ATTENTION + "    y.square().sum().backward(); samebits.watch('grad', x.grad)\n")
    for finding in is_clean_or(project, "parallel-reduction"):
        assert finding["origin"]["line"] == project.line("train.py", "# attention")


def test_cudnn_benchmark_is_autotuning(project):
    source = """
    torch.backends.cudnn.benchmark = True
    for size in range(24, 40):
        x, weight = torch.randn(8, 32, size, size, device=device), torch.randn(32, 32, 3, 3, device=device)
        samebits.watch("y", F.conv2d(x, weight))
    """
    project.write("train.py", START + source)
    is_clean_or(project, "autotuning")


def test_a_group_of_one_rank_without_a_backend(project):
    """On a GPU that is NCCL alone. One rank would skip most collectives, so the exchange is called by itself."""
    source = """
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from samebits.training import exchange, ranks

    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    samebits.seed(0)
    assert ranks.device_for() == device and ranks.greatest([3]) == [3]
    ranks.copy_from_first(torch.ones(3, dtype=torch.int16))
    samples = list(torch.randn(8, 4))

    def trained(epochs, folder, is_sharded=False):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.3)).to(device)
        mesh = dist.init_device_mesh(device, (1,)) if is_sharded else None
        model = fully_shard(model, mesh=mesh) if is_sharded else model
        optimizer, parallel = torch.optim.AdamW(model.parameters(), foreach=False), samebits.DataParallel(model)
        loader = samebits.DataLoader(samples, batch_size=4, micro_batch_size=2, mesh=mesh)
        samebits.load_checkpoint(folder, state := {"model": model, "optimizer": optimizer, "loader": loader})
        while loader.epoch < epochs:
            for batch in loader:
                parallel.backward(batch, lambda x: model(x.to(device)).square().mean())
                parallel.clip_grad_norm_(0.5), optimizer.step(), optimizer.zero_grad()
        samebits.save_checkpoint(folder, state)
        return samebits.fingerprint(model, gather=True)

    assert trained(1, "a") != trained(2, "a") == trained(2, "b") == trained(2, "c", is_sharded=True)
    batch, x = next(iter(samebits.DataLoader(samples, batch_size=2, micro_batch_size=2))), torch.randn(9, device=device)
    assert torch.equal(exchange.total([{0: x.clone()}], batch, {0: (x.to("meta"), x.device)})[0], x)
    dist.destroy_process_group()
    print("done")
    """
    project.write("train.py", START + source)
    assert project.python("train.py").stdout == "done\n"


def test_labels_that_stay_on_the_cpu_index_a_portable_tensor(project):
    source = """
    logits, labels, found = torch.randn(4, 5), torch.tensor([0, 3, 3, 1]), []
    for place in ("cpu", device):
        with samebits.portable():
            (x := logits.to(place, copy=True).requires_grad_()).log_softmax(1)[torch.arange(4), labels].sum().backward()
        found.append(samebits.fingerprint(x.grad))
    print(len(set(found)))
    """
    project.write("train.py", START + source)
    assert project.python("train.py").stdout == "1\n"


def test_compare_on_a_training_run(project):
    source = """
    layers = torch.nn.Conv1d(2, 8, 3), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.1)
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(4, 2, 18, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, fused=bool(sys.argv[1:]) or None)
    for step in range(2):
        y = model(x)
        if sys.argv[1:]:
            y = (y @ y.mT * float(sys.argv[1])).softmax(-1) @ y  # scale
        else:
            y = F.scaled_dot_product_attention(y, y, y)
        y.square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    """
    project.write("train.py", START + source)
    assert project.report("compare", "train.py", "train.py 0.25")["verdict"] == "rounding"
    [finding] = project.report("compare", "train.py", "train.py 0.3")["findings"]
    assert finding["origin"]["line"] == project.line("train.py", "# scale")
