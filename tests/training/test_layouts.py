"""A Llama reaches one digest in every layout, and across a kill."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from worlds import agreed, start

import samebits

#: The fields of `llamas.Layout`. Only a process of the tests' own imports that, and its ranks then have Transformers.
SMALL = {
    "fsdp2": {"data": 2},
    "tensor2": {"tensor": 2},
    "sequence3": {"tensor": 3, "by_sequence": True},
    "fsdp2-tensor2": {"data": 2, "tensor": 2},
    "gpipe2": {"stages": 2, "gpipe": True},
    "1f1b2-fsdp2": {"stages": 2, "data": 2},
}
MORE = {
    "fsdp3": {"data": 3},
    "tensor3": {"tensor": 3},
    "sequence2": {"tensor": 2, "by_sequence": True},
    "replicas2-tensor2": {"data": 2, "tensor": 2, "fsdp": False},
    "1f1b2": {"stages": 2},
    "1f1b3": {"stages": 3},
    "1f1b2-replicas2": {"stages": 2, "data": 2, "fsdp": False},
    "all": {"stages": 2, "data": 2, "tensor": 2, "by_sequence": True},
}


def in_each(layouts, steps):
    from llamas import Layout, train

    alone = agreed(0, train, Layout(), steps)
    assert len(alone[1]) == steps and all(norm > 0.1 for _, norm in alone[1])
    return [name for name, x in layouts.items() if agreed(Layout(**x).ranks, train, Layout(**x), steps) != alone]


def test_a_few_steps_give_the_same_weights_losses_and_norms():
    assert agreed(0, in_each, SMALL, 3) == []


@pytest.mark.sweep
def test_so_do_twenty():
    assert agreed(0, in_each, SMALL | MORE, 20) == []


def killed_in_turn(layouts, steps, folder):
    """Each but the last is killed after its share of the steps."""
    from llamas import Layout, train

    layouts = [Layout(**each) for each in layouts]
    for number, layout in enumerate(layouts[:-1], 1):
        last = number * steps // len(layouts)

        def kill(step, last=last):
            if step == last:
                os.kill(os.getpid(), signal.SIGKILL)

        with tempfile.TemporaryDirectory() as store:
            for process in start(store, layout.ranks, train, layout, steps, folder, kill):
                process.join()
                assert process.exitcode == -signal.SIGKILL
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "samebits.load_checkpoint")
        return agreed(layouts[-1].ranks, train, layouts[-1], steps, folder) == agreed(0, train, Layout(), steps)


def test_a_run_that_is_killed_goes_on_in_another_layout(tmp_path):
    layouts = [SMALL["fsdp2-tensor2"], SMALL["1f1b2-fsdp2"], MORE["1f1b3"], {}]
    assert agreed(0, killed_in_turn, layouts, 4, tmp_path)


@pytest.mark.sweep
def test_and_so_through_many(tmp_path):
    layouts = [{}, MORE["all"], MORE["fsdp3"], MORE["1f1b2"], SMALL["sequence3"], SMALL["1f1b2-fsdp2"], MORE["tensor3"]]
    assert agreed(0, killed_in_turn, layouts, 20, tmp_path)


def test_the_example_in_the_manual(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/sharding.md").read_text()
    (tmp_path / "train.py").write_text(manual.partition("```python\n")[2].partition("```")[0])
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=4"]
    alone, sharded = (
        subprocess.check_output([sys.executable, *start, "train.py"], cwd=tmp_path, text=True)
        for start in ([], torchrun)
    )
    assert re.findall("[0-9a-f]{64}", sharded) == [alone.strip()] * 4


def stock(layout, steps):
    """Without dropout, whose masks would differ by more than rounding. All six micro-batches have one weight."""
    from llamas import TOKENS, build, cross_entropy, forward

    model, mesh, _ = build(layout, attention_dropout=0, intermediate_size=600)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.003), []
    for _ in range(steps):
        total = torch.zeros(())
        for tokens in TOKENS[:18].split(3)[mesh.get_local_rank() if mesh else 0 :: layout.data]:
            loss = cross_entropy(forward(model, tokens), tokens) / 6
            (loss * layout.data).backward()
            total += loss.detach()
        if mesh:
            dist.all_reduce(total, group=mesh.get_group())
        optimizer.param_groups[0]["foreach"] = False
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())
    return samebits.fingerprint(model, gather=True), losses


def ours(steps):
    from llamas import TOKENS, Layout, build, cross_entropy, forward

    with torch.random.fork_rng():
        model, *_ = build(Layout(), attention_dropout=0, intermediate_size=600)
    optimizer, parallel, losses = torch.optim.AdamW(model.parameters(), lr=0.003), samebits.DataParallel(model), []
    [batch] = samebits.DataLoader(TOKENS[:18], batch_size=18, micro_batch_size=3)
    with samebits.portable():
        for _ in range(steps):
            losses.append(parallel.backward(batch, lambda tokens: cross_entropy(forward(model, tokens), tokens)).item())
            optimizer.step()
            optimizer.zero_grad()
    return losses


def controls(layouts, steps):
    from llamas import Layout

    return agreed(0, ours, steps), [agreed(Layout(**x).ranks, stock, Layout(**x), steps) for x in layouts]


@pytest.mark.parametrize("steps", [2, pytest.param(20, marks=pytest.mark.sweep)])
def test_stock_gives_a_digest_for_each_layout_and_our_losses_within_rounding(steps):
    layouts = [{}, SMALL["fsdp2"], SMALL["tensor2"], *([MORE["fsdp3"], MORE["tensor3"]] if steps > 2 else [])]
    losses, runs = agreed(0, controls, layouts, steps)
    assert len({fingerprint for fingerprint, _ in runs}) == len(layouts)
    assert all(theirs == pytest.approx(losses, rel=2**-7) for _, theirs in runs)
