"""A Llama on 2 ranks, under `fully_shard` and under tensor parallelism, with `samebits.DataParallel` and without.

Both sides use portable kernels, but the stock side leaves DTensors to PyTorch.
The sides take turns in one job for the time. For the peak memory each has a job of its own.
"""

import contextlib
import os
import resource
import subprocess
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM
from turns import STEADY_HEAP, in_turns, summary

import samebits

MICRO_BATCHES, ROWS, LENGTH, TURNS = 2, 2, 128, 30
LAYOUTS = {"fsdp": (2, 1), "tensor": (1, 2)}
SIZES = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 6, "num_attention_heads": 8}


def build(layout, **sizes):
    """The model and the loader's mesh. `layout` has the numbers of ranks for the data and for the tensors."""
    mesh = init_device_mesh("cpu", layout, mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=4096, use_cache=False, **SIZES | sizes))
    plan = {name: ColwiseParallel() for name in ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj")}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers if layout[1] > 1 else ():
        parallelize_module(layer, mesh["tensor"], plan)
    for module in [*model.model.layers, model] if layout[0] > 1 else ():
        fully_shard(module, mesh=mesh["data"])
    return model, mesh["data"]


def stock_clip(model):
    """PyTorch's function takes DTensors and plain tensors only apart."""
    kinds = {type(x.grad): [y for y in model.parameters() if type(y.grad) is type(x.grad)] for x in model.parameters()}
    norms = [torch.nn.utils.get_total_norm([x.grad for x in each]) for each in kinds.values()]
    total = torch.stack([x.full_tensor() if hasattr(x, "full_tensor") else x for x in norms]).norm()
    for each in kinds.values():
        torch.nn.utils.clip_grads_with_norm_(each, 0.1, total)


def stepper(side, layout):
    model, mesh = build(layout)
    tokens = torch.randint(4096, (MICRO_BATCHES * ROWS * layout[0], LENGTH))
    [batch] = samebits.DataLoader(tokens, len(tokens), micro_batch_size=ROWS, mesh=mesh)
    optimizer, parallel = torch.optim.AdamW(model.parameters()), samebits.DataParallel(model)

    def step():
        handlers = mock.patch("samebits.kernels.sharded.install") if side == "stock" else contextlib.nullcontext()
        with handlers, samebits.portable():
            dist.barrier()
            started = time.perf_counter()
            if side == "ours":
                parallel.backward(batch, lambda micro: model(micro, labels=micro).loss)
                parallel.clip_grad_norm_(0.1)
            else:
                for micro in batch:
                    (model(micro, labels=micro).loss / len(batch)).backward()
                stock_clip(model)
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
            return time.perf_counter() - started

    return step


def on_a_rank(name, *sides):
    dist.init_process_group("gloo")
    steps = {side: stepper(side, LAYOUTS[name]) for side in sides}
    turns = list(in_turns(TURNS + 2 if sides[1:] else 3, steps, lambda side: steps[side]()))[2:]
    dist.all_reduce(peak := torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss), dist.ReduceOp.MAX)
    if dist.get_rank() == 0 and sides[1:]:
        ratio, seconds = (
            summary([x["ours"] / x["stock"] for x in turns], "x"),
            summary([x["stock"] for x in turns], " s"),
        )
        print(f"{name}: a step takes {ratio} stock's, which takes {seconds}")
    elif dist.get_rank() == 0:
        print(f"{name}, {sides[0]}: a rank's peak memory is {peak // 1024} MiB")
    dist.destroy_process_group()


def launch(script, ranks, *arguments, **variables):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    environment = os.environ | variables | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *launcher, script, *arguments], env=environment, check=True)


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_a_rank(*sys.argv[1:])
        sys.exit()
    for name in sys.argv[1:] or LAYOUTS:
        launch(__file__, 2, name, "stock", "ours", **STEADY_HEAP)
        # A fixed threshold has the allocator give large blocks back at once, so the peak is that of the live tensors.
        for side in ("stock", "ours"):
            launch(__file__, 2, name, side, MALLOC_MMAP_THRESHOLD_="65536")
