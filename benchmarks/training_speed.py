"""`samebits.DataParallel` beside DDP on 2 ranks, and `samebits.DataLoader` beside PyTorch's. The sides take turns."""

import contextlib
import copy
import os
import random
import subprocess
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import workloads
from turns import STEADY_HEAP, in_turns, summary

import samebits

MICRO_BATCHES, TURNS = 8, 40


def steps(name):
    """The workload's batch is one micro-batch, or for the GPT four, and each rank has four micro-batches a step."""
    torch.manual_seed(0)
    model, inputs, targets = getattr(workloads, name)()
    size = len(inputs) // (4 if name == "gpt" else 1)
    rows = torch.arange(size * MICRO_BATCHES) % len(inputs)
    dataset = torch.utils.data.TensorDataset(inputs[rows], targets[rows])
    [batch] = samebits.DataLoader(dataset, len(dataset), micro_batch_size=size)
    ddp, parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), samebits.DataParallel(model)
    optimizers = {"ddp": torch.optim.AdamW(ddp.parameters()), "ours": torch.optim.AdamW(model.parameters())}

    def loss_of(net, micro):
        return F.cross_entropy(net(micro[0]).flatten(0, -2), micro[1].flatten())

    def measure(side):
        dist.barrier()
        started = time.perf_counter()
        optimizers[side].zero_grad()
        if side == "ours":
            parallel.backward(batch, lambda micro: loss_of(model, micro))
        else:
            for micro in batch:
                with contextlib.nullcontext() if micro is batch[-1] else ddp.no_sync():
                    (loss_of(ddp, micro) / len(batch)).backward()
        optimizers[side].step()
        dist.barrier()
        return time.perf_counter() - started

    ratios = [turn["ours"] / turn["ddp"] for turn in in_turns(TURNS + 2, optimizers, measure)][2:]
    if dist.get_rank() == 0:
        print(f"{name}: a step takes {summary(ratios, 'x')} DDP's", flush=True)


class Images(torch.utils.data.Dataset):
    """A random crop, resized, then flipped, jittered, noised and normalised."""

    def __init__(self, side, count):
        self.side, self.count = side, count
        self.images = torch.randint(256, (64, 3, side * 8 // 7, side * 8 // 7), dtype=torch.uint8)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = self.images[index % 64]
        size = random.randint(self.side // 2, self.side)
        top, left = np.random.randint(image.shape[1] - size, size=2)
        image = F.interpolate(image[None, :, top : top + size, left : left + size] / 255, self.side, mode="bilinear")[0]
        image = image.flip(2) if random.random() < 0.5 else image
        image = ((image - image.mean()) * (0.8 + 0.4 * torch.rand(())) + image.mean()).clamp(0, 1)
        return (image + 0.01 * torch.randn(3, 1, 1) - 0.45) / 0.25, index % 10


def loading(side, count, workers):
    options = {"batch_size": 32, "shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    classes = {"torch": torch.utils.data.DataLoader, "ours": samebits.DataLoader}
    loaders = {name: cls(Images(side, count), **options) for name, cls in classes.items()}

    def measure(name):
        started = time.perf_counter()
        for _ in loaders[name]:
            pass
        return time.perf_counter() - started

    ratios = [turn["torch"] / turn["ours"] for turn in in_turns(22, loaders, measure)][2:]
    print(f"{side} pixels, {workers} workers: {summary(ratios, 'x')} PyTorch's throughput", flush=True)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["gpt", "cnn", "mlp", "loader"]
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        for part in parts:
            steps(part)
        dist.destroy_process_group()
        sys.exit()
    if models := [part for part in parts if part != "loader"]:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        environment = os.environ | STEADY_HEAP | {"OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, *launcher, __file__, *models], env=environment, check=True)
    if "loader" in parts:
        for side, count in ((224, 512), (32, 2048)):
            for workers in (2, 0):
                loading(side, count, workers)
