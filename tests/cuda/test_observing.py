"""Whole commands, on programs whose tensors take the path of CUDA tensors."""

import os

import pytest
from both import DEVICE, needs_gpu

pytestmark = pytest.mark.usefixtures("simulated")
ON_THE_CPU = {"PYTHONPATH": os.environ.get("PYTHONPATH", ""), "DEVICE": "cpu"}
#: Its arithmetic is exact, so that it has the same bits on any device. It prints how often it waited in each step.
TRAIN = f"""
    import os, torch, samebits
    from samebits.recording.device import streams

    reads, read = [], streams._Stream.read
    streams._Stream.read = lambda *args: reads.append(1) or read(*args)
    device = os.getenv("DEVICE", "{DEVICE}")
    torch.manual_seed(0)
    model = torch.nn.Linear(9, 8)
    model.load_state_dict({{name: torch.randint(4, x.shape) for name, x in model.state_dict().items()}})
    model, x = model.to(device), torch.randint(4, (11, 9)).float().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5, foreach=False)
    for step in range(3):
        before = len(reads)
        if os.getenv("FAULT") and step == 1:
            x = x + (torch.tensor(list(os.urandom(9))) / 4).to(device)  # fault
        optimizer.zero_grad()
        loss = model(x).sum()
        loss.backward()
        samebits.watch("loss", loss)
        optimizer.step()
        print(len(reads) - before)
"""


@pytest.mark.parametrize("detail", [(), ("--detail", "ops", "--op-steps", "1:3")], ids=["steps", "ops"])
def test_a_recording_waits_once_a_step_and_equals_the_cpus(project, detail):
    project.write("train.py", TRAIN)
    assert project.record("device", *detail, "train.py").stdout.split()[1:] == ["1", "1"]
    assert project.record("host", *detail, "train.py", **ON_THE_CPU).stdout.split() == ["0", "0", "0"]
    assert project.report("diff", "host", "device")["verdict"] == "reproducible"
    if detail:
        project.record("other", *detail, "train.py", FAULT="1")
        assert project.report("diff", "host", "other")["findings"][0]["first_difference"]["step"] == 1


@pytest.mark.sweep
def test_check_finds_the_line_and_measures_the_difference(project):
    project.write("train.py", TRAIN)
    [finding] = project.check("train.py", env={"FAULT": "1"})["findings"]
    assert (finding["cause"], finding["proved"]) == ("entropy", True)
    assert finding["origin"]["line"] == project.line("train.py", "# fault")
    assert finding["first_difference"]["differing_elements"] > 0


def test_results_that_are_waiting_when_the_program_ends_are_kept(project):
    source = f"import os, torch, samebits; samebits.watch('x', torch.tensor(list(os.urandom(300))).to('{DEVICE}'))"
    project.write("once.py", source)
    project.record("a", "once.py"), project.record("b", "once.py")
    assert project.report("diff", "a", "b")["verdict"] == "diverges"


def test_an_async_collective_is_digested_after_its_wait(project):
    project.write(
        "ranks.py",
        f"""
        import os, torch, samebits, torch.distributed as dist
        dist.init_process_group("gloo")
        x, store, rank = torch.ones(99, device="{DEVICE}"), dist.FileStore("store"), dist.get_rank()
        if rank:
            store.wait(["started"])  # So the sum cannot be there when rank 0's call returns.
        work = dist.all_reduce(x, async_op=True)
        store.set("started", "")
        work.wait()
        samebits.watch("sum", x.neg())
        torch.full((99,), 2.0).neg()
        """,
    )
    _, recording = project.trial(
        "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "ranks.py", ops=True
    )
    ops = [op for op in recording.ops() if op.rank == 0]
    assert {digest for op in ops if "allreduce" in op.name for _, digest in op.outputs} == {""}
    after, known = (op.inputs[0][2] for op in ops if op.name == "aten.neg.default")
    assert after == known


@needs_gpu
def test_streams_and_graphs(project):
    project.write(
        "streams.py",
        """
        import torch, samebits
        torch.manual_seed(0)
        model, x = torch.nn.Linear(512, 512).cuda(), torch.randn(4096, 512).cuda()
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), torch.no_grad():
            for _ in range(20):
                x = model(x)
            host = x.to("cpu", non_blocking=True)
        side.synchronize()
        with torch.cuda.graph(graph), torch.no_grad():
            y = model(x)
        graph.replay()
        samebits.watch("y", [y, host])
        """,
    )
    report = project.check("streams.py")
    assert report["verdict"] == "reproducible"
    assert any("CUDA graphs" in each for each in report["not_observed"])


@pytest.mark.parametrize("size", [64, pytest.param(1 << 15, marks=pytest.mark.sweep)])
def test_compare_sees_what_a_triton_kernel_writes_in_place(project, size):
    source = f"""
        import sys, torch, triton, triton.language as tl

        @triton.jit
        def scale(x, factor, SIZE: tl.constexpr):
            places = x + tl.program_id(0) * SIZE + tl.arange(0, SIZE)
            tl.store(places, tl.load(places) * factor)

        torch.manual_seed(0)
        x = torch.randn({size}).to("{DEVICE}").exp()
        if sys.argv[1:]:
            scale[(len(x) // 64,)](x, float(sys.argv[1]), 64)
        else:
            x *= 3
        torch.save(x + 1, "x.pt")
    """
    project.write("scale.py", source)
    verdicts = [project.report("compare", "scale.py", f"scale.py {factor}")["verdict"] for factor in (3, 4)]
    assert verdicts[0] in ("identical", "rounding") and verdicts[1] == "diverges"
