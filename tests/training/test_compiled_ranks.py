"""`torch.compile` in portable mode on several ranks, with the bits of the same program without it."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from worlds import agreed

import samebits

LAYOUTS = {
    "DDP": DistributedDataParallel,
    "DDP with small buckets": lambda model: DistributedDataParallel(model, bucket_cap_mb=0.5),
    "tensor": lambda model: parallelize_module(
        model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    ),
}


class Model(nn.Sequential):
    def forward(self, x):  # `torch.compile` begins only at code of the program's own.
        return super().forward(x)


def train(layout):
    found = []
    for wrap in (lambda model: model, torch.compile):
        with samebits.portable():
            from samebits.kernels.compiling.graphs import calls

            torch.manual_seed(0)
            model = Model(nn.Linear(5, 8), nn.GELU(), nn.Linear(8, 5))
            call, optimizer = wrap(LAYOUTS[layout](model)), torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                call(torch.randn(4, 5)).square().mean().backward()
                optimizer.step()
            found.append(samebits.fingerprint(model, gather=True))
    return found[0] == found[1], calls["compiled"] > 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_bits_are_the_same(layout):
    is_same, was_compiled = agreed(2, train, layout)
    assert is_same
    assert layout == "DDP with small buckets" or was_compiled == (layout == "DDP")
