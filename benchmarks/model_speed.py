"""The time of a training step in portable mode, eager and compiled, beside stock PyTorch's and Inductor's.

    python model_speed.py [llama] [convnext] [lstm] [gpt] [cnn] [mlp] [start]

Each side is a process of its own, with the usual threads and allocator. They stay alive and take turns, and there are
$SETS sets of them (by default 3), since a process keeps the heap that it happened to get. $SIDES picks sides.
The side "run" is the unchanged program under `samebits run --portable`.
"""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
import workloads
from turns import SAMEBITS, in_turns, summary

import samebits

SIDES = os.environ.get("SIDES", "stock inductor portable compiled run").split()
SETS, TURNS, WARM_STEPS = int(os.environ.get("SETS", 3)), 8, 4


def llama():
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=2000, num_hidden_layers=4, use_cache=False, **sizes)
    tokens = torch.randint(2000, (4, 128))
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def convnext():
    import transformers

    config = transformers.ConvNextConfig(hidden_sizes=[48, 96, 192, 384], depths=[2, 2, 2, 2], num_labels=10)
    inputs = {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.randint(10, (4,))}
    return transformers.ConvNextForImageClassification(config), inputs


def lstm():
    return torch.nn.LSTM(128, 256, 2, batch_first=True), {"input": torch.randn(16, 64, 128)}


def stepper(name, is_compiled=False):
    """The model, and the function that trains it for one step. Only the model is compiled."""
    torch.manual_seed(0)
    model, *data = (globals().get(name) or getattr(workloads, name))()
    optimizer, forward = torch.optim.AdamW(model.parameters()), torch.compile(model) if is_compiled else model

    def step():
        optimizer.zero_grad()
        if len(data) == 1:
            forward(**data[0])[0].mean().backward()
        else:
            F.cross_entropy(forward(data[0]).flatten(0, -2), data[1].flatten()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return model, step


def serve(name, side):
    """Prints the seconds of the first steps and the weights' digest, and then the time of a step for each line."""
    start = time.perf_counter()
    with samebits.portable() if side in ("portable", "compiled") else contextlib.nullcontext():
        model, step = stepper(name, side in ("inductor", "compiled"))
        for _ in range(WARM_STEPS):
            step()
        print(time.perf_counter() - start, samebits.fingerprint(model), flush=True)
        for _ in sys.stdin:
            marks = [time.perf_counter()]
            while len(marks) < 4 or marks[-1] < marks[0] + 0.15:
                step()
                marks.append(time.perf_counter())
            print(statistics.median(b - a for a, b in itertools.pairwise(marks[1:])), flush=True)


def started(name, side, **variables):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | variables}
    start = [SAMEBITS, "run", "--portable"] if side == "run" else [sys.executable]
    return subprocess.Popen([*start, __file__, "serve", name, side], **options)


def one_set(name, sides):
    servers = {side: started(name, side) for side in sides}
    digests = {side: server.stdout.readline().split()[1] for side, server in servers.items()}
    assert len({digests[side] for side in sides if side in ("portable", "compiled")}) == 1

    def measure(side):
        print(file=servers[side].stdin, flush=True)
        return float(servers[side].stdout.readline())

    turns = list(in_turns(TURNS, servers, measure))
    for server in servers.values():
        server.communicate()
    return turns


def compare(name):
    """`torch.compile` leaves an LSTM alone."""
    sides = [side for side in SIDES if name != "lstm" or side not in ("inductor", "compiled")]
    turns = [turn for _ in range(SETS) for turn in one_set(name, sides)]
    print(f"{name}: stock takes {summary([1e3 * turn['stock'] for turn in turns], ' ms')}")
    for side in sides[1:]:
        print(f"  {side}: {summary([turn[side] / turn['stock'] for turn in turns], 'x')}", flush=True)


def start():
    """From entering the context to the end of the fourth step, with the import of the compiler."""
    for side in ("portable", "compiled"):
        with tempfile.TemporaryDirectory() as cache:
            for state in ("empty", "filled"):
                seconds = float(started("gpt", side, SAMEBITS_CACHE=cache).communicate()[0].split()[0])
                print(f"gpt, {side}, {state} cache: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        serve(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as folder:  # Inductor would load code made for another instruction set.
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
            for part in sys.argv[1:] or ("llama", "convnext", "lstm", "gpt", "cnn", "mlp", "start"):
                start() if part == "start" else compare(part)
