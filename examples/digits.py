"""Trains a small CNN on scikit-learn's handwritten digits. It is seeded as usual, and still no two runs agree."""

import random

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def set_seed(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.cuda.manual_seed_all(seed)
    torch.backends.cudnn.deterministic = True


set_seed(42)

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
names = [NAMES[digit] for digit in digits.target]
classes = list(set(names))
labels = torch.tensor([classes.index(name) for name in names])

model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(576, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(5):
    for rows in torch.randperm(1500).split(50):
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

correct = model.eval()(images[1500:]).argmax(1) == labels[1500:]
print(f"loss {loss.item():.6f}, test accuracy {correct.float().mean().item():.3f}")
torch.save(model.state_dict(), "digits.pt")
