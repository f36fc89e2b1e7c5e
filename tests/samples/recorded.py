"""The program of the sample recordings. Its arithmetic is exact, so it gives the same bits anywhere."""

import sys

import torch

import samebits

model = torch.nn.Linear(2, 1)
model.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.zeros(1)})
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
for step in range(3):
    loss = model(torch.full((1, 2), 1.0 + step * len(sys.argv))).sum()
    loss.backward()
    optimizer.step()
    samebits.watch("seen", loss.item())
