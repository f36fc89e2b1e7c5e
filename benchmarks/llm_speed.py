"""The time of one decoding step with the portable kernels, beside stock PyTorch's. The sides take turns."""

import contextlib
import sys
import time

import torch
import transformers
from turns import in_turns, summary

import samebits
from samebits.llm.engine import Batch, Engine, Request

MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPT_TOKENS, TURNS, STEPS = 64, 16, 8


def compare(name, dtype, rows):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=dtype, attn_implementation="sdpa")
    engine = Engine(model, transformers.AutoTokenizer.from_pretrained(MODELS[name]), 0)
    tokens = torch.randint(1000, (rows, PROMPT_TOKENS + STEPS + 1), generator=torch.Generator().manual_seed(0))
    start = Batch(engine, [Request(row[:PROMPT_TOKENS].tolist(), 0, 1) for row in tokens]).prefill().dissolve()
    past, sides = [request.past for request in start], {"stock": contextlib.nullcontext, "portable": samebits.portable}

    def measure(side):
        cache, times = transformers.DynamicCache(), []
        for layer, pairs in enumerate(zip(*past, strict=True)):
            cache.update(*map(torch.cat, zip(*pairs, strict=True)), layer)
        with sides[side]():
            for at in range(PROMPT_TOKENS, tokens.shape[1]):
                started = time.perf_counter()
                engine.logits(tokens[:, at : at + 1], torch.ones(rows, at + 1, dtype=torch.int64), cache).argmax(1)
                times.append(time.perf_counter() - started)
        return sum(times[1:]) / STEPS

    turns = list(in_turns(TURNS + 1, sides, measure))[1:]
    ratios, stock = [turn["portable"] / turn["stock"] for turn in turns], [1000 * turn["stock"] for turn in turns]
    print(
        f"{name}, {dtype}, batch {rows}: {summary(ratios, 'x')}; stock {sorted(stock)[TURNS // 2]:.1f} ms", flush=True
    )


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        for name in [each for each in sys.argv[1:] if each in MODELS] or MODELS:
            for dtype in [each for each in sys.argv[1:] if "float" in each] or ("float32", "bfloat16"):
                for rows in (1, 8):
                    compare(name, dtype, rows)
