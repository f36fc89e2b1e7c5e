"""A program that evaluates and saves, with the changes that $CHANGES names. Its arithmetic is exact."""

import io
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import torch

import samebits

CHANGES = os.environ.get("CHANGES", "").split(",")
model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
model.load_state_dict({name: torch.full_like(x, at + 1) for at, (name, x) in enumerate(model.state_dict().items())})


def save(state, path):
    if "atomic" in CHANGES:
        torch.save(state, "draft")
        os.replace("draft", path)
    elif "buffer" in CHANGES:
        torch.save(state, buffer := io.BytesIO())
        Path("draft").write_bytes(buffer.getvalue())
        shutil.copyfile("draft", path)
        os.remove("draft")
    else:
        torch.save(state, path)


@torch.no_grad()
def evaluate(batches):
    return sum(model(torch.full((1,), float(batch))) for batch in range(batches))


def half():
    return {name: tensor.half() for name, tensor in model.state_dict().items()}


for step in range(4):
    if step == 1:
        evaluate(2 if "short validation" in CHANGES else 3)
    model(torch.ones(1))
    model[0].bias.data += 2 if step == 3 and "training" in CHANGES else 1
    if step == 2:
        state = {name: x for name, x in model.state_dict().items() if "layer" not in CHANGES or name[0] == "0"}
        save(state | ({"mask": torch.ones(2)} if "more" in CHANGES else {}), "best.pt")
    if step % 2 or "more" in CHANGES:
        save(model.state_dict(), "last.pt")
    if step == 1 and "half checkpoint" in CHANGES:
        save(half(), "last.pt")
    if "unwatched" not in CHANGES:
        samebits.watch("rate", 0.5)
    samebits.step()

total = evaluate(2 if "short test" in CHANGES else 4 if "long test" in CHANGES else 3)
if "unread" not in CHANGES:
    print(total.item())
save(model.state_dict(), "renamed.pt" if "more" in CHANGES else "model.pt")
np.save("model" if "same path" in CHANGES else "scores", np.zeros(1))
np.save("model", np.ones(1))
if "more" in CHANGES:
    print(evaluate(1).item())
    save(half(), "export.pt")
    threading.Thread(target=int).start()
if "half" in CHANGES:
    save(half(), "model.pt")
if "later half" in CHANGES:
    save(half(), "best.pt")
if "removed" in CHANGES:
    os.remove("best.pt")
if "no thread" not in CHANGES:
    threading.Thread(target=torch.save, args=(torch.ones(1), "aside.pt")).start()
