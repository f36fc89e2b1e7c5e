"""Trains whole models under `portable()`, initialisation included, and prints a JSON object of digests.

python programs.py [--threads 1,2] [--steps N] NAME ...
"""

import argparse
import contextlib
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import samebits
from samebits.doctor.known_answers import computed, digest

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import workloads

SMALL = ["small_gpt", "small_cnn", "mlp", "lstm", "small_gpt_autocast", "encoder"]
FULL = ["gpt", "cnn", "gcn", "gpt2", "llama"]
gpt, cnn, mlp = workloads.gpt, workloads.cnn, workloads.mlp


class Through(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def small_gpt():
    tokens = torch.randint(50, (2, 21))
    layers = nn.Embedding(50, 32), workloads.Block(32, 2), nn.LayerNorm(32), nn.Linear(32, 50)
    return nn.Sequential(*layers), tokens[:, :-1], tokens[:, 1:]


def small_gpt_autocast():
    model, *data = small_gpt()
    return Through(torch.autocast("cpu", torch.bfloat16)(lambda x, model: model(x).float()), model), *data


def small_cnn():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10)), torch.randn(8, 3, 12, 12), torch.randint(10, (8,))


def lstm():
    model = Through(lambda x, rnn, head: head(rnn(x)[0]), nn.LSTM(10, 24, 2, dropout=0.1), nn.Linear(24, 7))
    return model, torch.randn(6, 5, 10), torch.randint(7, (6, 5))


def encoder():
    layers = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 7)
    return nn.Sequential(*layers), torch.randn(3, 9, 16), torch.randint(7, (3, 9))


def gcn():
    from torch_geometric.nn import GCNConv

    edges = torch.randint(500, (2, 6000))
    model = Through(lambda x, a, b: b(F.dropout(a(x, edges).relu()), edges), GCNConv(40, 64), GCNConv(64, 7))
    return model, torch.randn(500, 40), torch.randint(7, (500,))


def gpt2_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=100, n_embd=96, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))


def llama_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 96, "intermediate_size": 300, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes))


def language_model(model):
    tokens = torch.randint(100, (4, 101))
    return Through(lambda x, model: model(x).logits, model), tokens[:, :-1], tokens[:, 1:]


def gpt2():
    return language_model(gpt2_model())


def llama():
    return language_model(llama_model())


def build(name):
    torch.manual_seed(0)
    return globals()[name]()


def train(model, inputs, targets, steps):
    """The step of benchmarks/workloads.py. Returns the losses."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def trained_digest(name, steps):
    model, *data = build(name)
    train(model, *data, steps)
    return digest(model.state_dict().values())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--threads", default="1")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("names", nargs="+")
    options, found = parser.parse_args(), {}
    with contextlib.nullcontext() if options.stock else samebits.portable():
        for threads in options.threads.split(","):
            torch.set_num_threads(int(threads))
            found[threads] = {name: trained_digest(name, options.steps) for name in options.names if name != "ops"}
            found[threads] |= computed() if "ops" in options.names else {}
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()
