"""Teaches a small GPT to add. It ends on one digest with any number of ranks and workers, however often it is killed.

python adding_gpt.py
torchrun --nproc-per-node 4 adding_gpt.py --workers 2 --folder checkpoints    # kill it, and then:
torchrun --nproc-per-node 3 adding_gpt.py --folder checkpoints
"""

import argparse
import contextlib
import os
import random

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import samebits

ALPHABET, LENGTH, IGNORED = "0123456789+=.", 10, -100


class Sums(torch.utils.data.Dataset):
    """Each sample is drawn afresh in each epoch. Only the answer's tokens count."""

    def __len__(self):
        return 250

    def __getitem__(self, index):
        a, b = index % 100, random.randrange(100)
        question, answer = f"{a}+{b}=", f"{a + b}."
        tokens = torch.tensor([ALPHABET.index(letter) for letter in (question + answer).ljust(LENGTH + 1, ".")])
        targets = torch.full((LENGTH + 1,), IGNORED)
        targets[len(question) : len(question + answer)] = tokens[len(question) : len(question + answer)]
        return tokens[:-1], targets[1:]


class GPT(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(len(ALPHABET), width), nn.Embedding(LENGTH, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, len(ALPHABET), bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens):
        x, mask = self.tokens(tokens) + self.positions.weight, nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


def train(options):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = samebits.DataLoader(Sums(), 48, shuffle=True, num_workers=options.workers, micro_batch_size=8, seed=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, options.epochs * len(loader))
    parallel = samebits.DataParallel(model)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader, "loss": None}

    def loss_of(micro_batch):
        tokens, targets = micro_batch
        total = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum")
        return total, (targets != IGNORED).sum()

    if options.folder:
        samebits.load_checkpoint(options.folder, state)
    for _ in range(loader.epoch, options.epochs):
        for batch in loader:
            optimizer.zero_grad()
            state["loss"] = parallel.backward(batch, loss_of).item()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            if options.folder:
                samebits.save_checkpoint(options.folder, state)
    return f"loss {state['loss']:.6f}, digest {samebits.fingerprint(model)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--folder", help="save a checkpoint there after each step, and resume from it")
    parser.add_argument("--threads", type=int, default=1, help="must stay the same, unless --portable is given")
    parser.add_argument("--portable", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with samebits.portable() if options.portable else contextlib.nullcontext():
        result = train(options)
    if int(os.environ.get("RANK", 0)) == 0:
        print(result)
    if dist.is_initialized():
        dist.destroy_process_group()
