"""The bytes that the ranks send in a step: a formula, checked on loopback, and what it says of a large model.

The count is the kernel's, for the loopback interface, so nothing else should be using that. It needs Linux.
"""

import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from sharded_speed import SIZES, build, launch

import samebits

CHAIN = 256


class Run(NamedTuple):
    hidden: int
    wide: int
    keys: int  # The width of the keys, and of the values.
    layers: int
    vocabulary: int
    tokens: int  # In a micro-batch.
    passes: int  # Micro-batches for each rank of the data.
    data: int
    tensor: int
    weight_bytes: int  # Of an element as FSDP2 gathers it.
    value_bytes: int  # Of an element of an activation.
    has_chains: bool = True  # Not so on the tensor cores.

    def contractions(self):
        """The terms that a layer's ranks share out: of o and down, and of the gradients of q, k, v, gate and up."""
        return [self.hidden, self.wide, self.hidden, self.keys, self.keys, self.wide, self.wide]

    def parameters(self):
        """That one rank of tensor parallelism has: in the layers, and outside them."""
        layer = self.hidden * sum(self.contractions()) // self.tensor + 2 * self.hidden
        return self.layers * layer, (2 * self.vocabulary + 1) * self.hidden


def fsdp_bytes(run):
    """Of all ranks. The layers are gathered twice in a pass, the rest once, and the gradients are sent in float32."""
    inside, outside = run.parameters()
    each = (2 * inside + outside) * run.weight_bytes + 4 * (inside + outside)
    return run.passes * run.tensor * (run.data - 1) * each


def tensor_bytes(run):
    """Of all ranks. At each border the sums go on, with the open chains if it cuts one, and then the result returns."""
    borders = [at * -(-terms // run.tensor) for terms in run.contractions() for at in range(1, run.tensor)]
    each = sum(4 + 4 * (run.has_chains and border % CHAIN > 0) + run.value_bytes for border in borders)
    return run.passes * run.data * run.layers * run.tokens * run.hidden * each


def sent_on_loopback():
    dist.barrier()
    [line] = [each for each in Path("/proc/net/dev").read_text().splitlines() if each.strip().startswith("lo:")]
    dist.barrier()
    return int(line.partition(":")[2].split()[8])


def count(data, tensor):
    dist.init_process_group("gloo")
    hidden, wide = SIZES["hidden_size"], SIZES["intermediate_size"]
    run = Run(hidden, wide, hidden, 2, 4096, 256, 2, data, tensor, 4, 2)
    with samebits.portable():
        model, mesh = build((data, tensor), num_hidden_layers=run.layers)
        tokens = torch.randint(run.vocabulary, (run.passes * data, run.tokens))
        [batch] = samebits.DataLoader(tokens, len(tokens), micro_batch_size=1, mesh=mesh)
        parallel, before = samebits.DataParallel(model), sent_on_loopback()
        with torch.autocast("cpu", torch.bfloat16):
            parallel.backward(batch, lambda micro: model(micro, labels=micro).loss)
        parallel.clip_grad_norm_(1.0)
        counted, expected = sent_on_loopback() - before, fsdp_bytes(run) + tensor_bytes(run)
    if dist.get_rank() == 0:
        print(f"data {data} x tensor {tensor}: {counted:,} bytes counted, and {expected:,} by the formula")
    dist.destroy_process_group()


def estimate():
    """Llama 3 70B. The speeds are assumptions: bytes a second within and between machines, and seconds a message."""
    run = Run(8192, 28672, 1024, 80, 128256, 8192, 4, 128, 8, 2, 2, has_chains=False)
    near, far, latency, flops = 400e9, 50e9, 10e-6, 600e12
    ranks, size, links = run.data * run.tensor, run.tokens * run.hidden, run.tensor - 1
    blocks, relays = 2 * links, run.passes * run.layers
    products = [2 * size * terms / run.tensor / flops for terms in run.contractions()]
    filling = (blocks + links) / blocks
    relayed = [
        filling * max(x, 4 * size / near) - x + 2 * size / near + (blocks + links + 1) * latency for x in products
    ]
    all_reduce = 2 * links / run.tensor * 2 * size / near + latency
    shard, whole = sum(run.parameters()) / run.data, sum(run.parameters())
    gradients = run.passes * 4 * whole * (1 - 1 / run.data)
    figures = {
        "computing, s": 6 * run.tokens * run.passes * (run.parameters()[0] + run.parameters()[1] / 2) / flops,
        "FSDP2, GB a rank": fsdp_bytes(run) / ranks / 1e9,
        "of which gradients, s": gradients / far,
        "relays, GB a rank": tensor_bytes(run) / ranks / 1e9,
        "relays, s": relays * sum(relayed),
        "7 all-reduces, GB a rank": relays * 7 * 2 * links * 2 * size / run.tensor / 1e9,
        "7 all-reduces, s": relays * 7 * all_reduce,
        "weights, gradients and AdamW, GB": 16 * shard / 1e9,
        "open nodes of the tree, GB": ((run.passes * run.data).bit_length() * 4 * shard) / 1e9,
        "a layer's all-to-all, GB": 2 * 4 * run.parameters()[0] / run.layers / 1e9,
        "that of the two ends, GB": 2 * 4 * run.parameters()[1] / 1e9,
        "a relay's sums, GB": 4 * size / 1e9,
    }
    for name, figure in figures.items():
        print(f"70B on {ranks} GPUs: {name}: {figure:.2f}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        count(*map(int, sys.argv[1:]))
        sys.exit()
    for data, tensor in ((2, 1), (3, 1), (1, 2), (1, 4), (2, 2)):
        launch(__file__, data * tensor, str(data), str(tensor))
    estimate()
