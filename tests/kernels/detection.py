"""Checks torchvision's detection ops as test_ops.py checks PyTorch's. The library is imported inside the context."""

import torch
from bits import check_op

import samebits

with samebits.portable():
    from torchvision import ops

    try:
        ops.box_iou(torch.ones(1, 5), torch.ones(1, 5), fmt="cxcywhr")
    except samebits.NotPortableError:
        pass
    else:
        raise AssertionError("an op without a portable kernel has run")

torch.manual_seed(0)
CORNERS = torch.rand(300, 4).mul(30).round().cumsum(1) / 2 - 4
BOXES = torch.cat([torch.arange(40.0)[:, None] % 2, CORNERS[:40]], 1)
IMAGES = torch.randn(2, 12, 17, 21)
OPS = [
    (lambda x: ops.roi_align(x, BOXES.to(x), (3, 4), 0.5), IMAGES),
    (lambda x: ops.roi_align(x, BOXES.to(x), 5, 0.25, 2, aligned=True), IMAGES),
    (lambda x: ops.ps_roi_align(x, BOXES.to(x), 2, 0.5, 2), IMAGES),
    (lambda x: ops.roi_pool(x, BOXES.to(x), 3, 0.5), IMAGES),
    (lambda x: ops.ps_roi_pool(x, BOXES.to(x), 2, 0.5), IMAGES),
    (
        lambda x, offset, weight, bias, mask: ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask),
        *(IMAGES, torch.randn(2, 24, 9, 19), torch.randn(6, 4, 3, 2), torch.randn(6), torch.rand(2, 12, 9, 19)),
    ),
]
for function, *inputs in OPS:
    check_op(function, *inputs)
scores = torch.rand(300).mul(50).round()
expected = [ops.nms(CORNERS, scores, limit).tolist() for limit in (0.0, 0.5, 1.0)]
with samebits.portable():
    assert [ops.nms(CORNERS, scores, limit).tolist() for limit in (0.0, 0.5, 1.0)] == expected
print(len(OPS) + 1, "agree")
