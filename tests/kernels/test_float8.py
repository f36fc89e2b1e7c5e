"""Casts to float8, and its scaled products."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import samebits

KINDS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("dtype", KINDS, ids=str)
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_cast_rounds_to_nearest_and_ties_to_even(dtype, source):
    codes = torch.arange(128, dtype=torch.uint8)
    codes = codes[codes.view(dtype).float().isfinite()]
    values = codes.view(dtype).double()
    ties = ((values[:-1] + values[1:]) / 2).to(source)
    below, above = (ties.nextafter(torch.full_like(ties, each)) for each in (0, torch.inf))
    expected = torch.cat([codes, codes[:-1], codes[1:], codes[:-1] + codes[:-1] % 2])
    with samebits.portable():
        given = torch.cat([values.to(source), below, above, ties])
        assert torch.equal(given.to(dtype).view(torch.uint8), expected)
        assert torch.equal((-given).to(dtype).float(), -expected.view(dtype).float())
        assert [each.to(dtype).view(torch.uint8).item() for each in ties] == expected[-len(ties) :].tolist()


def operands(by_row):
    torch.manual_seed(0)
    a, b = torch.randn(32, 528).to(torch.float8_e4m3fn), torch.randn(48, 528).to(torch.float8_e5m2).T
    return a, b, torch.rand((32, 1) if by_row else ()), torch.rand((1, 48) if by_row else ())


@pytest.mark.parametrize("by_row", [False, True])
def test_a_scaled_product_is_right_and_does_not_depend_on_the_batch(by_row):
    a, b, left, right = operands(by_row)
    bias = torch.randn(48)
    expected = a.double() @ b.double() * left.double() * right.double() + bias.double()
    recipe = F.ScalingType.RowWise if by_row else F.ScalingType.TensorWise
    with samebits.portable():
        found = torch._scaled_mm(a, b, left, right, bias, out_dtype=torch.float32)
        alone = torch._scaled_mm(a[-1:], b, left[-1:] if by_row else left, right, bias, out_dtype=torch.float32)
        assert torch.equal(found, a.float() @ b.float() * left * right + bias) and torch.equal(alone, found[-1:])
        assert torch.equal(F.scaled_mm(a, b, left, recipe, right, recipe, bias=bias), found.bfloat16())
        assert torch.equal(torch._scaled_mm(a, b, left, right, bias).float(), found.to(a.dtype).float())
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-5)


def test_scales_by_block_are_refused():
    a, b, _, right = operands(False)
    with samebits.portable(), pytest.raises(samebits.NotPortableError, match="by tensor, or by row and column"):
        torch._scaled_mm(a, b, torch.ones(32, 5), right, out_dtype=torch.float32)


PROGRAM = """
import torch, samebits
with samebits.portable():
    torch.manual_seed(0)
    a, b = (torch.randn(64, 528) * 50).to(torch.float8_e4m3fn), torch.randn(48, 528).to(torch.float8_e5m2).T
    print(samebits.fingerprint([a, b, torch._scaled_mm(a, b, torch.rand(()), torch.rand(()), out_dtype=torch.float32)]))
"""


def test_the_bits_do_not_depend_on_the_instruction_set():
    def printed(**variables):
        return subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | variables, text=True)

    assert printed() == printed(ATEN_CPU_CAPABILITY="default", ONEDNN_MAX_CPU_ISA="SSE41", OMP_NUM_THREADS="1")
