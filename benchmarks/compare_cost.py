"""What `samebits compare` costs: a step of gpt, the memory over a long run, and the time for a changed distilgpt2."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from search_cost import measured

GPT = """
import sys, torch, workloads
if sys.argv[2:]:  # The same function, with other bits.
    workloads.nn.GELU.forward = lambda self, x: x * torch.special.ndtr(x)
workloads.train("gpt", int(sys.argv[1]))
"""
NARROW = """
import sys, torch, workloads
from torch import nn

def gpt():
    blocks = [workloads.Block(32, 4) for _ in range(4)]
    tokens = torch.randint(64, (4, 17))
    return nn.Sequential(nn.Embedding(64, 32), *blocks, nn.Linear(32, 64)), tokens[:, :-1], tokens[:, 1:]

workloads.gpt = gpt
"""
DISTILGPT2 = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
if sys.argv[1:]:
    model.transformer.h[3].mlp.act = torch.nn.GELU()
ids = torch.randint(50257, (2, 64), generator=torch.Generator().manual_seed(0))
with torch.no_grad():
    print(model(ids, labels=ids).loss.item())
"""
FEW, MANY, MOST = 3, 13, 40


def gpt(folder):
    """A step is the difference between two lengths, so it leaves start-up out and counts the analysis."""
    shutil.copy(Path(__file__).with_name("workloads.py"), folder)
    Path(folder, "gpt.py").write_text(GPT)
    plain, compared = {}, {}
    for steps in (FEW, MANY, MOST):
        _, seconds, (memory, _) = measured(folder, "gpt.py", str(steps))
        plain[steps] = seconds
        report, compared[steps], most = measured(folder, *compare(f"gpt.py {steps}", f"gpt.py {steps} other"))
        assert '"verdict": "rounding"' in report, report
        print(
            f"{steps} steps: plain {seconds:.1f} s and {memory} MB; compare {compared[steps]:.1f} s, "
            f"samebits {most[0]} MB, a side {most[1]} MB ({most[1] / memory:.1f}x)",
            flush=True,
        )
    for first, last in ((FEW, MANY), (MANY, MOST)):
        ratio = (compared[last] - compared[first]) / 2 / (plain[last] - plain[first])
        print(f"a step of one side, from step {first} to {last}: {ratio:.1f}x")


def long_run(folder):
    """A narrow gpt has as many tensors a step, and reaches the most that samebits holds sooner."""
    shutil.copy(Path(__file__).with_name("workloads.py"), folder)
    Path(folder, "gpt.py").write_text(NARROW + GPT)
    for steps in (100, 200):
        report, seconds, most = measured(folder, *compare(f"gpt.py {steps}", f"gpt.py {steps} other"))
        assert '"verdict": "rounding"' in report and "training has magnified" not in report, report
        print(f"narrow gpt, {steps} steps: {seconds:.0f} s, samebits {most[0]} MB, a side {most[1]} MB", flush=True)


def distilgpt2(folder):
    Path(folder, "lm.py").write_text(DISTILGPT2)
    measured(folder, "lm.py")  # The download.
    report, seconds, most = measured(folder, *compare("lm.py", "lm.py changed"))
    assert '"module": "transformer.h.3.mlp.act"' in report, report
    print(f"distilgpt2 with one changed layer: {seconds:.0f} s; samebits {most[0]} MB, a side {most[1]} MB")


def compare(*targets):
    return "-m", "samebits", "compare", "--json", *targets


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "2"
    for part in (gpt, long_run, distilgpt2):
        if not sys.argv[1:] or part.__name__ in sys.argv:
            with tempfile.TemporaryDirectory() as folder:
                part(folder)
