"""A Llama under `fully_shard` on 2 ranks, with `samebits.DataParallel` and without. Both sides use portable kernels.

The sides take turns in one job for the time. For the peak memory each has a job of its own.
"""

import os
import resource
import subprocess
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM
from turns import STEADY_HEAP, in_turns, summary

import samebits

MICRO_BATCHES, ROWS, LENGTH, TURNS = 4, 2, 128, 12
SIZES = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 6, "num_attention_heads": 8}


def stepper(side, mesh):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=4096, use_cache=False, **SIZES))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    tokens = torch.randint(4096, (MICRO_BATCHES * ROWS, LENGTH))
    [batch] = samebits.DataLoader(tokens, len(tokens), micro_batch_size=ROWS, mesh=mesh)
    optimizer, parallel = torch.optim.AdamW(model.parameters()), samebits.DataParallel(model)

    def step():
        dist.barrier()
        started = time.perf_counter()
        if side == "ours":
            parallel.backward(batch, lambda micro: model(micro, labels=micro).loss)
            parallel.clip_grad_norm_(0.1)
        else:
            for micro in batch:
                (model(micro, labels=micro).loss / len(batch)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        return time.perf_counter() - started

    return step


def on_a_rank(sides):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with samebits.portable():
        steps = {side: stepper(side, mesh) for side in sides}
        turns = list(in_turns(TURNS + 2 if sides[1:] else 3, steps, lambda side: steps[side]()))[2:]
    dist.all_reduce(peak := torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss), dist.ReduceOp.MAX)
    if dist.get_rank() == 0 and sides[1:]:
        print(f"a step takes {summary([turn['ours'] / turn['stock'] for turn in turns], 'x')} stock FSDP2's")
    elif dist.get_rank() == 0:
        print(f"{sides[0]}: a rank's peak memory is {peak // 1024} MiB")
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_a_rank(sys.argv[1:])
        sys.exit()
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    # A fixed threshold has the allocator give large blocks back at once, so that the peak is that of the live tensors.
    lean = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    for sides, heap in ((["stock", "ours"], STEADY_HEAP), (["stock"], lean), (["ours"], lean)):
        environment = os.environ | heap | {"OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, *launcher, __file__, *sides], env=environment, check=True)
