"""Softmax and attention give the same bits wherever masked positions stand, and however the queries are split."""

import math

import pytest
import torch
import torch.nn.functional as F
from bits import GRAD_MODES, run_python, same, with_gradients

import samebits

DTYPES = [torch.float32, torch.bfloat16, pytest.param(torch.float64, marks=pytest.mark.sweep)]
attend = F.scaled_dot_product_attention


def places(count, total):
    """Padding on the left, on the right, and all over."""
    return torch.arange(total - count, total), torch.arange(count), torch.randperm(total)[:count].sort().values


def spread(x, dim, where, total, filler):
    shape = list(x.shape)
    shape[dim] = total
    return x.new_full(shape, filler).index_copy(dim, where, x)


def softmax_agrees(dtype, function):
    x = (3 * torch.randn(20, 300)).to(dtype)
    expected = with_gradients(lambda x: function(x, -1), x)
    return all(
        same(with_gradients(lambda x, w=where, f=filler: function(spread(x, 1, w, 707, f), -1)[:, w], x), expected)
        for where in places(300, 707)
        for filler in (-math.inf, torch.finfo(dtype).min)
    )


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_softmax(portable, dtype, function):
    assert softmax_agrees(dtype, function)


def test_stock_softmax_depends_on_them():
    assert not softmax_agrees(torch.float32, torch.softmax)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("filler", [1.5, math.nan])
def test_masked_keys_do_not_count_whatever_they_hold(portable, dtype, filler):
    q, k, v = (torch.randn(2, 2, length, 24).to(dtype) for length in (31, 300, 300))
    expected = with_gradients(attend, q, k, v)
    for where in places(300, 607):
        mask = spread(torch.ones(1, 300, dtype=torch.bool), 1, where, 607, False)
        lowest = -math.inf if math.isnan(filler) else torch.finfo(dtype).min
        for given in (mask, torch.zeros(1, 607, dtype=dtype).masked_fill(~mask, lowest)):

            def padded(q, k, v, where=where, given=given):
                return attend(q, spread(k, 2, where, 607, filler), spread(v, 2, where, 607, filler), given)

            assert same(with_gradients(padded, q, k, v), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_queries_may_be_split_into_calls(portable, dtype):
    q, k, v = torch.randn(3, 1, 2, 600, 32).to(dtype).requires_grad_().unbind()
    whole, mask = attend(q, k, v, is_causal=True), torch.ones(600, 600, dtype=torch.bool).tril()
    for mode in GRAD_MODES:
        with mode():
            for a, b in ((0, 1), (0, 257), (100, 333), (599, 600), (300, 600)):
                assert same(attend(q[:, :, a:b], k[:, :, :b], v[:, :, :b], mask[a:b, :b]), whole[:, :, a:b])
            assert same(attend(q[:, :, 400:401], k[:, :, :401], v[:, :, :401]), whole[:, :, 400:401])


def test_a_query_that_sees_nothing_gives_zeros(portable):
    q, k, v = torch.randn(3, 1, 1, 5, 8).unbind()
    results = with_gradients(lambda *given: attend(*given, torch.zeros(5, 5, dtype=torch.bool)), q, k, v)
    assert not any(each.any() for each in results)


def test_dropout_drops_its_share_and_has_first_and_second_derivatives(portable):
    weights = attend(torch.zeros(200, 8), torch.zeros(200, 8), torch.eye(200), dropout_p=0.25) * 200
    assert weights.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)

    def function(*given):
        torch.manual_seed(1)
        return attend(*given, dropout_p=0.3)

    inputs = [torch.randn(2, 3, 3, dtype=torch.float64, requires_grad=True) for _ in range(4)]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


def test_attention_takes_memory_linear_in_length():
    program = """
import resource, torch, samebits
with samebits.portable():
    for length in (64, 12_000):  # The scores would take 576 MB.
        x = torch.randn(1, 1, length, 8, requires_grad=True)
        torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    before, after = map(int, run_python("-c", program).stdout.split())
    assert after - before < 100_000


def decoding_agrees(model, mode):
    """One pass over 300 tokens, against a left-padded batch that is filled in two chunks and then decodes."""
    tokens, pads = torch.randint(100, (1, 300)), 37
    whole = model(tokens).logits[0].detach()
    batch = torch.cat([F.pad(tokens, (pads, 0)), torch.randint(100, (1, 300 + pads))])
    mask = torch.ones_like(batch)
    mask[0, :pads] = 0
    positions, cache, pieces = (mask.cumsum(1) - 1).clamp(min=0), None, []
    with mode():
        for a, b in ((0, 150), (150, 334), (334, 335), (335, 336), (336, 337)):
            out = model(batch[:, a:b], attention_mask=mask[:, :b], position_ids=positions[:, a:b], cache=cache)
            cache = out.cache
            pieces.append(out.logits[0].detach())
        return same(torch.cat(pieces)[pads:], whole)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_left_padded_and_cached_decoding_equals_one_pass(name):
    import programs

    model = getattr(programs, f"{name}_model")().eval()
    assert not decoding_agrees(model, torch.no_grad)
    with samebits.portable():
        for dtype in (torch.float32, torch.bfloat16):
            assert all(decoding_agrees(model.to(dtype), mode) for mode in GRAD_MODES)
